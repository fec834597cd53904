"""The grouped GEMMs of cuda/hopper_*.cu. `_passes.Gemms` describes each."""

import torch
from torch import Tensor

from moekit.kernels.gpu_moe._library import ACTIVATIONS, DTYPES, address, call, dense
from moekit.kernels.gpu_moe._routing import Routing

_TILE_COLUMNS = 256  # kTileN in cuda/hopper_tiles.cuh


def up(
    x: Tensor, gate_up: Tensor, bias: Tensor | None, routing: Routing, activation: str, keep: bool
) -> tuple[Tensor, Tensor]:
    x, gate_up, bias = dense(x), dense(gate_up), None if bias is None else dense(bias)
    experts, width, hidden_size = gate_up.shape
    slots = routing.slots
    hidden, pre = x.new_empty(slots, width // 2), x.new_empty(slots if keep else 0, width)
    call(
        "up",
        x.get_device(),
        *(x.data_ptr(), gate_up.data_ptr(), address(bias), routing.table.data_ptr()),
        *(hidden.data_ptr(), pre.data_ptr() if keep else None),
        *(DTYPES[x.dtype], ACTIVATIONS[activation], slots, experts, hidden_size, width // 2),
    )
    return hidden, pre


def project(
    inputs: Tensor, weights: Tensor, bias: Tensor | None, routing: Routing, transpose: bool
) -> Tensor:
    weights, bias = dense(weights), None if bias is None else dense(bias)
    slots, depth = inputs.shape
    width = weights.shape[1 if transpose else 2]
    result = inputs.new_empty(slots, width)
    call(
        "project",
        inputs.get_device(),
        *(inputs.data_ptr(), weights.data_ptr(), address(bias), routing.table.data_ptr()),
        *(result.data_ptr(), DTYPES[inputs.dtype], transpose),
        *(slots, routing.num_experts, depth, width),
    )
    return result


def activation_grad(
    dy: Tensor, down: Tensor, pre: Tensor, weights: Tensor, routing: Routing, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    dy, down, pre, weights = dense(dy), dense(down), dense(pre), weights.contiguous()
    experts, hidden_size, width = down.shape
    slots = routing.slots
    d_pre, weighted = torch.empty_like(pre), pre.new_empty(slots, width)
    partial_dots = pre.new_empty(-(-width // _TILE_COLUMNS), slots, dtype=torch.float32)
    d_weights = torch.empty_like(weights)
    call(
        "activation_grad",
        dy.get_device(),
        *(dy.data_ptr(), down.data_ptr(), pre.data_ptr(), weights.data_ptr()),
        *(routing.table.data_ptr(), d_pre.data_ptr(), weighted.data_ptr()),
        *(partial_dots.data_ptr(), d_weights.data_ptr()),
        *(DTYPES[dy.dtype], DTYPES[weights.dtype], ACTIVATIONS[activation]),
        *(slots, experts, hidden_size, width),
    )
    return d_pre, weighted, d_weights


def weight_grad(by_token: Tensor, by_row: Tensor, routing: Routing, transpose: bool) -> Tensor:
    by_token = dense(by_token)
    sizes = by_token.shape[1], by_row.shape[1]
    result = by_row.new_empty(routing.num_experts, *(sizes[::-1] if transpose else sizes))
    call(
        "weight_grad",
        by_row.get_device(),
        *(by_token.data_ptr(), by_row.data_ptr(), routing.table.data_ptr(), result.data_ptr()),
        *(DTYPES[by_row.dtype], transpose, routing.slots, routing.num_experts, *sizes),
    )
    return result
