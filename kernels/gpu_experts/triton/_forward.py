"""Launches the kernels of one call."""

from typing import NamedTuple

import torch
from torch import Tensor

from moekit.kernels.formats import FP8, Activation, find_activation
from moekit.kernels.gpu_experts._weights import DEPTH_STEP, STRIP_ROWS, Matrix, Weights
from moekit.kernels.gpu_experts.triton import _constants, _products, _rows, _tiles
from moekit.kernels.gpu_experts.triton._constants import Layout, layout_of
from moekit.kernels.gpu_moe.triton.launch import launch


class _Sort(NamedTuple):
    """A sort that shares a launch with the preparation of rows."""

    ids: Tensor | None = None
    tiles: Tensor | None = None
    slots: int = 0
    experts: int = 0
    BM: int = 0


_NO_SORT = _Sort()


def _tensors(matrix: Matrix) -> tuple[Tensor | None, ...]:
    data = matrix.data.view(torch.uint8) if matrix.format == FP8 else matrix.data
    tables = _constants.tables(matrix.format, matrix.table, data.device)
    return data, matrix.scales, matrix.bias, tables


def _prepare(rows: Tensor, layout: Layout, run: int | None, sort: _Sort = _NO_SORT) -> Tensor:
    count, width = rows.shape
    prepared, all_steps = rows.new_empty(count, layout.width), layout.width // DEPTH_STEP
    steps, group = _tiles.power_of_2(all_steps, 16, 64), 1 if count < 1024 else 4
    rotation = _constants.rotation(rows.device, layout.width, steps) if layout.is_rotated else ()
    launch(
        _rows.prepare_kernel,
        sort.experts + -(-count // group) * -(-all_steps // steps),
        (rows, prepared, *(rotation or (None, None)), sort.ids, sort.tiles),
        (count, sort.slots, sort.experts),
        (layout, width, steps, run, group, sort.BM, 512 if sort.slots <= 512 else 2048),
        warps=4,
        # Staging the blocks of a long row would take more than 99 KB.
        stages=3 if group > 1 and steps <= 32 else 1,
    )
    return prepared


def _by_slot(weights: Weights, x: Tensor, ids: Tensor, routing: Tensor, out: Tensor) -> None:
    up, down = layout_of(weights.gate_up), layout_of(weights.down)
    (tokens, top_k), slots = ids.shape, ids.numel()
    rows = _prepare(x, up, None) if up.is_rotated else x
    hidden = x.new_empty(slots, up.rows)
    arrivals = x.new_empty(tokens, down.strips, dtype=torch.int32)
    warps, bk, stages = _tiles.for_slot(up, slots, x.dtype)
    form = find_activation(weights.activation)
    launch(
        _products.slot_up_kernel,
        slots * up.strips,
        (rows, *_tensors(weights.gate_up), ids, hidden, arrivals),
        (weights.num_experts,),
        (down, up, form, top_k, rows.shape[1], warps, bk, _tiles.MMA_RUN),
        warps,
        stages,
    )
    rows = _prepare(hidden, down, None) if down.is_rotated else hidden
    shares = x.new_empty(tokens, down.strips, top_k, STRIP_ROWS, dtype=torch.float32)
    warps, bk, stages = _tiles.for_slot(down, slots, x.dtype)
    launch(
        _products.slot_down_kernel,
        slots * down.strips,
        (rows, *_tensors(weights.down), ids, routing, shares, arrivals, out),
        (weights.num_experts,),
        (down, top_k, 1 << (top_k - 1).bit_length(), rows.shape[1], warps, bk, _tiles.MMA_RUN),
        warps,
        stages,
    )


def _multiply(
    rows: Tensor, matrix: Matrix, tiles: Tensor, slots: int, run: int,
    form: Activation | None = None, top_k: int = 1, following: Layout | None = None,
) -> Tensor:  # fmt: skip
    layout, bm = layout_of(matrix), tiles.shape[1] - 1
    width = layout.rows if following is None else following.width
    outputs = rows.new_empty(slots, width)
    warps, bk, stages = _tiles.for_tile(layout, bm, rows.dtype)
    launch(
        _products.tile_kernel,
        len(tiles) * -(-width * layout.parts // (STRIP_ROWS * warps)),
        (rows, *_tensors(matrix), tiles, outputs),
        (),
        (layout, form, top_k, following, warps, bm, bk, run),
        warps,
        stages,
    )
    return outputs


def _by_tile(weights: Weights, x: Tensor, ids: Tensor, routing: Tensor, out: Tensor) -> None:
    up, down = layout_of(weights.gate_up), layout_of(weights.down)
    (tokens, top_k), slots, experts = ids.shape, ids.numel(), weights.num_experts
    bm = _tiles.tile_rows(x, slots, experts, up)
    run, form = _tiles.run(bm, x.device), find_activation(weights.activation)
    tiles = ids.new_empty(min(slots, slots // bm + experts), bm + 1, dtype=torch.int32)
    rows = _prepare(x, up, run, _Sort(ids, tiles, slots, experts, bm))
    rows = _multiply(rows, weights.gate_up, tiles, slots, run, form, top_k, down)
    if down.is_rotated:
        rows = _prepare(rows, down, run)
    rows = _multiply(rows, weights.down, tiles, slots, run)
    block = 256 if tokens <= 64 else 1024
    launch(
        _rows.combine_kernel,
        tokens * -(-down.rows // block),
        (rows, ids, routing, out),
        (experts,),
        (down.rows, top_k, block),
        warps=block // 256,
        stages=1,
    )


def forward(weights: Weights, x: Tensor, ids: Tensor, routing: Tensor, out: Tensor) -> None:
    skips_sort = _tiles.skips_sort(len(x), ids.numel(), weights.num_experts)
    (_by_slot if skips_sort else _by_tile)(weights, x, ids, routing, out)
