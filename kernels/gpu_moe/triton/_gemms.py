"""Launches the Triton kernels. `_backends.Gemms` describes each function."""

from typing import Any

import torch
import triton
from torch import Tensor

from moekit.kernels.formats import find_activation
from moekit.kernels.gpu_moe._routing import Routing
from moekit.kernels.gpu_moe.triton import _kernels as kernels
from moekit.kernels.gpu_moe.triton._tiles import Tiles, choose
from moekit.kernels.gpu_moe.triton.launch import launch


def _tiles(kernel: str, like: Tensor, routing: Routing) -> Tiles:
    if like.is_cpu and not triton.knobs.runtime.interpret:
        raise ValueError("the triton back end needs CUDA tensors, or TRITON_INTERPRET=1")
    return choose(kernel, like, routing.slots / routing.num_experts)


def _launch_rows(
    kernel: Any, routing: Routing, tiles: Tiles, tensors: tuple[Any, ...], sizes: tuple[Any, ...]
) -> None:
    """The second tensor is the weights, and the second size the width of the result."""
    slots, experts = routing.slots, routing.num_experts
    # Each expert may end in a tile that is not full.
    m_tiles = slots // tiles.BM + min(experts, slots)
    launch(
        kernel,
        m_tiles * -(-sizes[1] // tiles.BN),
        (*tensors, routing.table),
        (slots, experts, *tensors[1].stride()),
        (*sizes, 1 << (experts - 1).bit_length(), *tiles[:3]),
        *tiles[3:],
    )


def _addressable(weights: Tensor) -> Tensor:
    """The kernels address one expert's matrix in int32."""
    _, rows, columns = weights.shape
    if rows * weights.stride(1) + columns * weights.stride(2) < 2**31:
        return weights
    if rows * (columns + 1) >= 2**31:
        raise ValueError("the triton back end needs fewer than 2**31 weights in an expert's matrix")
    return weights.contiguous()


def up(
    x: Tensor, gate_up: Tensor, bias: Tensor | None, routing: Routing, activation: str, keep: bool
) -> tuple[Tensor, Tensor]:
    gate_up, width = _addressable(gate_up), gate_up.shape[1] // 2
    hidden = x.new_empty(routing.slots, width)
    pre = x.new_empty(routing.slots if keep else 0, 2 * width)
    bias = None if bias is None else bias.contiguous()
    tensors = x.contiguous(), gate_up, bias, hidden, pre if keep else None
    sizes = x.shape[1], width, find_activation(activation)
    _launch_rows(kernels.up_kernel, routing, _tiles("up", x, routing), tensors, sizes)
    return hidden, pre


def project(
    inputs: Tensor, weights: Tensor, bias: Tensor | None, routing: Routing, transpose: bool
) -> Tensor:
    weights = _addressable(weights if transpose else weights.mT)
    _, width, depth = weights.shape
    result = inputs.new_empty(routing.slots, width)
    tiles = _tiles("project", inputs, routing)
    tensors = inputs, weights, None if bias is None else bias.contiguous(), result
    _launch_rows(kernels.project_kernel, routing, tiles, tensors, (depth, width))
    return result


def activation_grad(
    dy: Tensor, down: Tensor, pre: Tensor, weights: Tensor, routing: Routing, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    down, tiles = _addressable(down), _tiles("activation_grad", dy, routing)
    _, hidden_size, width = down.shape
    d_pre, weighted = torch.empty_like(pre), pre.new_empty(routing.slots, width)
    partial_dots = pre.new_zeros(*weights.shape, -(-width // tiles.BN), dtype=torch.float32)
    tensors = dy, down, pre, weights.contiguous(), d_pre, weighted, partial_dots
    sizes = hidden_size, width, find_activation(activation)
    _launch_rows(kernels.activation_grad_kernel, routing, tiles, tensors, sizes)
    return d_pre, weighted, partial_dots.sum(-1).to(weights.dtype)


def weight_grad(by_token: Tensor, by_row: Tensor, routing: Routing, transpose: bool) -> Tensor:
    height, width = sizes = by_token.shape[1], by_row.shape[1]
    tiles = _tiles("weight_grad", by_row, routing)
    result = by_row.new_empty(routing.num_experts, *(sizes[::-1] if transpose else sizes))
    launch(
        kernels.weight_grad_kernel,
        routing.num_experts * -(-height // tiles.BM) * -(-width // tiles.BN),
        (by_token.contiguous(), by_row, result, routing.table),
        (routing.slots,),
        (height, width, transpose, *tiles[:3]),
        *tiles[3:],
    )
    return result
