"""Launches the kernels of one call.

The first is never `early`, so the others may read the caller's tensors before they wait.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moekit.kernels.formats import FP8, Activation, find_activation
from moekit.kernels.gpu_experts._weights import DEPTH_STEP, STRIP_ROWS, Matrix, Weights
from moekit.kernels.gpu_experts.triton import _constants, _products, _rows, _tiles
from moekit.kernels.gpu_experts.triton._constants import Layout, layout_of
from moekit.kernels.gpu_experts.triton._decode import FACTOR_BYTES
from moekit.kernels.gpu_moe.triton.launch import launch


class _Sort(NamedTuple):
    """A sort that shares a launch with the preparation of rows."""

    ids: Tensor | None = None
    tiles: Tensor | None = None
    slots: int = 0
    experts: int = 0


_NO_SORT = _Sort()


def _tensors(matrix: Matrix) -> tuple[Tensor | None, ...]:
    data = matrix.data.view(torch.uint8) if matrix.format == FP8 else matrix.data
    tables = _constants.tables(matrix.format, matrix.table, data.device)
    return data, matrix.scales, matrix.bias, tables


def _prepare(
    rows: Tensor, layout: Layout, bm: int, sort: _Sort = _NO_SORT, *, early: bool = False
) -> Tensor:
    """For tiles of `bm` rows. With 1, for the slots' kernels, which reorder floats themselves."""
    (count, width), dtype = rows.shape, _tiles.operand_type(layout, rows.dtype)
    stride = layout.width + (FACTOR_BYTES.value if dtype == torch.int8 else 0)
    prepared = rows.new_empty(count, stride, dtype=dtype)
    all_steps, group = layout.width // DEPTH_STEP, _tiles.rows_a_program(count)
    steps = _tiles.power_of_2(all_steps, 16, _tiles.MAX_ROTATED // DEPTH_STEP)
    rotation = _constants.rotation(rows.device, layout.width, steps) if layout.is_rotated else ()
    is_ordered = bm > 1 or dtype == torch.int8
    order = (layout.owned, _tiles.run(bm, dtype, rows.device)) if is_ordered else (None, None)
    launch(
        _rows.prepare_kernel,
        sort.experts + -(-count // group) * -(-all_steps // steps),
        (rows, prepared, *(rotation or (None, None)), sort.ids, sort.tiles),
        (count, sort.slots, sort.experts, bm.bit_length() - 1),
        (width, layout.width, steps, *order, group, 512 if sort.slots <= 512 else 2048),
        warps=4,
        # Staging the blocks of a long row would take more than 99 KB.
        stages=3 if group > 1 and steps <= 32 else 1,
        early=early,
    )
    return prepared


def _by_slot(weights: Weights, x: Tensor, ids: Tensor, routing: Tensor, out: Tensor) -> None:
    up, down = layout_of(weights.gate_up), layout_of(weights.down)
    (tokens, top_k), slots = ids.shape, ids.numel()
    rows, width = (_prepare(x, up, 1), up.width) if up.is_rotated else (x, x.shape[1])
    hidden = x.new_empty(slots, up.rows)
    arrivals = x.new_empty(tokens, down.strips, dtype=torch.int32)
    warps, bk, stages = _tiles.for_slot(up, slots, rows.dtype)
    form, run = find_activation(weights.activation), _tiles.run(1, rows.dtype, x.device)
    launch(
        _products.slot_up_kernel,
        slots * up.strips,
        (rows, *_tensors(weights.gate_up), ids, hidden, arrivals),
        (weights.num_experts, arrivals.numel()),
        (up, form, top_k, width, warps, bk, run),
        warps,
        stages,
        early=up.is_rotated,
    )
    rows, width = hidden, up.rows
    if down.is_rotated:
        rows, width = _prepare(hidden, down, 1, early=True), down.width
    shares = x.new_empty(tokens, down.strips, top_k, STRIP_ROWS, dtype=torch.float32)
    warps, bk, stages = _tiles.for_slot(down, slots, rows.dtype)
    run = _tiles.run(1, rows.dtype, x.device)
    launch(
        _products.slot_down_kernel,
        slots * down.strips,
        (rows, *_tensors(weights.down), ids, routing, shares, arrivals, out),
        (weights.num_experts,),
        (down, top_k, 1 << (top_k - 1).bit_length(), width, warps, bk, run),
        warps,
        stages,
        early=True,
    )


def _multiply(
    rows: Tensor, matrix: Matrix, tiles: Tensor, outputs: Tensor,
    form: Activation | None = None, top_k: int = 1, owned: int | None = None,
) -> None:  # fmt: skip
    layout, bm, width = layout_of(matrix), tiles.shape[1] - 1, outputs.shape[1]
    warps, bk, stages = _tiles.for_tile(layout, bm, rows.dtype)
    run, next_run = (_tiles.run(bm, t.dtype, t.device) for t in (rows, outputs))
    launch(
        _products.tile_kernel,
        len(tiles) * -(-width * layout.parts // (STRIP_ROWS * warps)),
        (rows, *_tensors(matrix), tiles, outputs),
        (top_k,),
        (layout, form, width, owned, next_run, warps, bm, bk, run),
        warps,
        stages,
        early=True,
    )


def _by_tile(weights: Weights, x: Tensor, ids: Tensor, routing: Tensor, out: Tensor) -> None:
    up, down = layout_of(weights.gate_up), layout_of(weights.down)
    (tokens, top_k), slots, experts = ids.shape, ids.numel(), weights.num_experts
    bm, form = _tiles.tile_rows(x, slots, experts, up), find_activation(weights.activation)
    tiles = ids.new_empty(min(slots, slots // bm + experts), bm + 1, dtype=torch.int32)
    rows = _prepare(x, up, bm, _Sort(ids, tiles, slots, experts))
    hidden, owned = x.new_empty(slots, down.width), None if down.is_rotated else down.owned
    _multiply(rows, weights.gate_up, tiles, hidden, form, top_k, owned)
    if down.is_rotated:
        hidden = _prepare(hidden, down, bm, early=True)
    rows = x.new_empty(slots, down.rows)
    _multiply(hidden, weights.down, tiles, rows)
    block = 256 if tokens <= 64 else 1024
    launch(
        _rows.combine_kernel,
        tokens * -(-down.rows // block),
        (rows, ids, routing, out),
        (experts,),
        (down.rows, top_k, block),
        warps=block // 256,
        stages=1,
        early=True,
    )


def forward(weights: Weights, x: Tensor, ids: Tensor, routing: Tensor, out: Tensor) -> None:
    skips_sort = _tiles.skips_sort(len(x), ids.numel(), weights.num_experts)
    (_by_slot if skips_sort else _by_tile)(weights, x, ids, routing, out)
