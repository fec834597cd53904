"""The grouped GEMMs of hopper_*.cu. `_backends.Gemms` describes each."""

import torch
from torch import Tensor

from moekit.kernels.base.cuda.library import address
from moekit.kernels.formats import DTYPE_CODES
from moekit.kernels.gpu_moe._routing import Routing
from moekit.kernels.gpu_moe.cuda import _library
from moekit.kernels.gpu_moe.cuda._library import LIBRARY, activation_fields, capability, dense

TILE_COLUMNS = 256  # kTileN in hopper_tiles.cuh


def declines(gate_up: Tensor, down: Tensor, ids: Tensor, keep: bool, is_named: bool) -> str | None:
    if down.is_cuda and capability(down.get_device()) not in (0, 90):
        return "needs a GPU of compute capability 9.0"
    return _library.declines(gate_up, down, is_named)


def up(
    x: Tensor, gate_up: Tensor, bias: Tensor | None, routing: Routing, activation: str, keep: bool
) -> tuple[Tensor, Tensor]:
    x, gate_up, bias = dense(x), dense(gate_up), None if bias is None else dense(bias)
    experts, width, hidden_size = gate_up.shape
    slots = routing.slots
    hidden, pre = x.new_empty(slots, width // 2), x.new_empty(slots, width) if keep else None
    LIBRARY.call(
        "up", x.get_device(), x=x.data_ptr(), gate_up=gate_up.data_ptr(), bias=address(bias),
        hidden=hidden.data_ptr(), pre=address(pre), table=routing.table.data_ptr(),
        dtype=DTYPE_CODES[x.dtype], **activation_fields(activation), slots=slots,
        experts=experts, hidden_size=hidden_size, width=width // 2,
    )  # fmt: skip
    # The empty tensor is made after the launch, so that the GPU does not wait for it.
    return hidden, x.new_empty(0, width) if pre is None else pre


def project(
    inputs: Tensor, weights: Tensor, bias: Tensor | None, routing: Routing, transpose: bool
) -> Tensor:
    weights, bias = dense(weights), None if bias is None else dense(bias)
    slots, depth = inputs.shape
    width = weights.shape[1 if transpose else 2]
    result = inputs.new_empty(slots, width)
    LIBRARY.call(
        "project", inputs.get_device(), inputs=inputs.data_ptr(), weights=weights.data_ptr(),
        bias=address(bias), result=result.data_ptr(), table=routing.table.data_ptr(),
        dtype=DTYPE_CODES[inputs.dtype], transpose=transpose, slots=slots,
        experts=routing.num_experts, depth=depth, width=width,
    )  # fmt: skip
    return result


def activation_grad(
    dy: Tensor, down: Tensor, pre: Tensor, weights: Tensor, routing: Routing, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    dy, down, pre, weights = dense(dy), dense(down), dense(pre), weights.contiguous()
    experts, hidden_size, width = down.shape
    slots = routing.slots
    d_pre, weighted = torch.empty_like(pre), pre.new_empty(slots, width)
    partial_dots = pre.new_empty(-(-width // TILE_COLUMNS), slots, dtype=torch.float32)
    d_weights = torch.empty_like(weights)
    LIBRARY.call(
        "activation_grad", dy.get_device(), dy=dy.data_ptr(), down=down.data_ptr(),
        weights=weights.data_ptr(), d_weights=d_weights.data_ptr(), pre=pre.data_ptr(),
        d_pre=d_pre.data_ptr(), weighted=weighted.data_ptr(), partial_dots=partial_dots.data_ptr(),
        table=routing.table.data_ptr(),
        dtype=DTYPE_CODES[dy.dtype], weights_dtype=DTYPE_CODES[weights.dtype], slots=slots,
        **activation_fields(activation), experts=experts, hidden_size=hidden_size,
        width=width,
    )  # fmt: skip
    return d_pre, weighted, d_weights


def weight_grad(by_token: Tensor, by_row: Tensor, routing: Routing, transpose: bool) -> Tensor:
    by_token = dense(by_token)
    sizes = by_token.shape[1], by_row.shape[1]
    result = by_row.new_empty(routing.num_experts, *(sizes[::-1] if transpose else sizes))
    LIBRARY.call(
        "weight_grad", by_row.get_device(), by_token=by_token.data_ptr(), by_row=by_row.data_ptr(),
        result=result.data_ptr(), table=routing.table.data_ptr(), dtype=DTYPE_CODES[by_row.dtype],
        transpose=transpose, slots=routing.slots, experts=routing.num_experts,
        token_width=sizes[0], row_width=sizes[1],
    )  # fmt: skip
    return result
