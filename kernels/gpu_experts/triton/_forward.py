"""Chooses the kernels and their tile sizes for a call, by rule and without a search."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit.kernels.formats import FP8, find_activation
from moekit.kernels.gpu_experts._weights import DEPTH_STEP, Matrix, Weights
from moekit.kernels.gpu_experts.triton import _constants, _products, _rows
from moekit.kernels.gpu_experts.triton._constants import Layout, layout_of
from moekit.kernels.gpu_moe.triton.launch import launch

TUNE: dict[str, Any] = {}


@functools.cache
def _has_wgmma(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def _power_of_2(number: float, lowest: int, highest: int) -> int:
    """The first that is at least `number`, within these bounds."""
    while lowest < min(number, highest):
        lowest *= 2
    return lowest


def _tensors(matrix: Matrix) -> tuple[Tensor | None, ...]:
    data = matrix.data.view(torch.uint8) if matrix.format == FP8 else matrix.data
    tables = _constants.tables(matrix.format, matrix.table, data.device)
    return data, matrix.scales, matrix.bias, tables


class _Sort(NamedTuple):
    ids: Tensor | None = None
    tiles: Tensor | None = None
    experts: int = 0
    BM: int = 0


def _prepare(rows: Tensor, layout: Layout, run: int | None, sort: _Sort = _Sort()) -> Tensor:
    prepared = rows.new_empty(len(rows), layout.width)
    all_steps = layout.width // DEPTH_STEP
    steps = _power_of_2(all_steps, 16, 64)
    rotation = _constants.rotation(rows.device, layout.width, steps) if layout.is_rotated else ()
    slots = 0 if sort.ids is None else sort.ids.numel()
    launch(
        _rows.prepare_kernel,
        sort.experts + len(rows) * -(-all_steps // steps),
        (rows, prepared, *(rotation or (None, None)), sort.ids, sort.tiles),
        (slots, sort.experts),
        (layout, rows.shape[1], steps, run, sort.BM, 512 if slots <= 512 else 2048),
        TUNE.get("prepare_warps", 4), 1,
    )
    return prepared


def _by_slot(weights: Weights, x: Tensor, ids: Tensor, shares: Tensor, out: Tensor) -> None:
    up, down = layout_of(weights.gate_up), layout_of(weights.down)
    (tokens, top_k), experts = ids.shape, weights.num_experts
    inputs = _prepare(x, up, None) if up.is_rotated else x
    hidden = x.new_empty(tokens * top_k, up.rows)
    warps, bk, unroll, stages = TUNE.get("slot_up", (8, 128 if up.owned != 8 else 256, False, 1))
    if x.dtype == torch.float32:
        warps, unroll, bk = 2, False, 128 if up.format == FP8 else 32
    launch(
        _products.slot_up_kernel,
        tokens * top_k * up.strips,
        (inputs, *_tensors(weights.gate_up), ids, hidden, _tensors(weights.down)[0]),
        (experts,),
        (down.expert_bytes, TUNE.get("grain", 0), up, find_activation(weights.activation), top_k, inputs.shape[1], warps, bk, 4, unroll),
        warps, stages,
    )
    inputs = _prepare(hidden, down, None) if down.is_rotated else hidden
    warps, bk, unroll, stages = TUNE.get("slot_down", (16, 128, False, 1))
    if x.dtype == torch.float32:
        warps, unroll, bk = 2, False, 128 if up.format == FP8 else 32
    splits = warps // _power_of_2(top_k, 1, warps)
    launch(
        _products.slot_down_kernel,
        tokens * down.strips,
        (inputs, *_tensors(weights.down), ids, shares, out),
        (experts,),
        (down, top_k, inputs.shape[1], splits, warps, bk, 4, unroll),
        warps, stages,
    )


def _by_tile(weights: Weights, x: Tensor, ids: Tensor, shares: Tensor, out: Tensor) -> None:
    up, down = layout_of(weights.gate_up), layout_of(weights.down)
    (tokens, top_k), experts, slots = ids.shape, weights.num_experts, ids.numel()
    is_single = x.dtype == torch.float32
    bm = TUNE.get("BM") or _power_of_2(min(tokens, 2 * slots / experts), 8, 16 if is_single else 64)
    flat = TUNE.get("flat", True)
    warps, bk, stages = TUNE.get("tile", (4, 128, 3))
    if is_single:
        bk, stages = 128 if up.format == FP8 else 32, 1
    run = 2 if flat and warps >= 4 and bm >= 16 and _has_wgmma(x.device) else 4
    count = min(slots, slots // bm + experts)
    tiles = ids.new_empty(count, bm + 1, dtype=torch.int32)

    def multiply(inputs: Tensor, matrix: Matrix, layout: Layout, width: int, *rest: Any) -> Tensor:
        outputs = x.new_empty(slots, width)
        launch(
            _products.tile_kernel,
            count * -(-width * layout.parts // (32 * warps)),
            (inputs, *_tensors(matrix), tiles, outputs),
            (),
            (layout, *rest, warps, bm, bk, run, flat),
            warps, stages,
        )
        return outputs

    rows = _prepare(x, up, run, _Sort(ids, tiles, experts, bm))
    form = find_activation(weights.activation)
    rows = multiply(rows, weights.gate_up, up, down.width, form, top_k, down)
    if down.is_rotated:
        rows = _prepare(rows, down, run)
    rows = multiply(rows, weights.down, down, down.rows, None, 1, None)
    block = 256 if tokens <= 64 else 1024
    launch(
        _rows.combine_kernel,
        tokens * -(-down.rows // block),
        (rows, ids, shares, out),
        (experts,),
        (down.rows, top_k, block),
        block // 256, 1,
    )


def forward(weights: Weights, x: Tensor, ids: Tensor, shares: Tensor, out: Tensor) -> None:
    # Without a sort, an expert is read again for each of its slots.
    is_few = len(x) == 1 or ids.numel() <= min(32, weights.num_experts // 4)
    (_by_slot if TUNE.get("few", is_few) else _by_tile)(weights, x, ids, shares, out)
