"""The steps between and after a peer's two matrix products, each as one pass over memory.

vLLM has a fused CUDA kernel for each. Several torch ops in their place would slow a peer unfairly.
"""

import triton
import triton.language as tl
from torch import Tensor

from moekit.bench.peers.gpu_engine import BLOCK, FP8_MAX

_MANY_SLOTS = 2048


def activate(
    pre: Tensor, out: Tensor, slots: int, scales: Tensor | None = None, rows: Tensor | None = None
) -> None:
    """Writes silu(gate) * up of each slot's row, which is `rows[slot]` or else the slot itself.

    With `scales`, which is [groups, rows in a group, blocks] in any layout, it rounds to fp8.
    """
    width, tile = out.shape[-1], 16 if slots >= _MANY_SLOTS else 4
    layout = (1, 0, 0, 0) if scales is None else (scales.shape[1], *scales.stride())
    grid = triton.cdiv(slots, tile) * triton.cdiv(width, BLOCK)
    _activate[(grid,)](pre, out, scales, rows, slots, width, *layout, tile, BLOCK, FP8_MAX)


def combine(terms: Tensor, weights: Tensor, out: Tensor, rows: Tensor | None = None) -> Tensor:
    """Writes each token's weighted sum of its slots' rows."""
    (tokens, top_k), width = weights.shape, out.shape[1]
    tile = 1024 if tokens * top_k >= _MANY_SLOTS else 256
    grid = tokens * triton.cdiv(width, tile)
    _combine[(grid,)](terms, weights, out, rows, width, terms.shape[-1], top_k, tile)
    return out


@triton.jit(do_not_specialize=["slots", "group_rows", "group_stride", "row_stride", "block_stride"])
def _activate(  # type: ignore[no-untyped-def]
    pre,
    out,
    scales,
    rows,
    slots,
    width,
    group_rows,
    group_stride,
    row_stride,
    block_stride,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    LARGEST: tl.constexpr,
):
    blocks = tl.cdiv(width, BLOCK)
    block = tl.program_id(0) % blocks
    slot = tl.program_id(0) // blocks * TILE + tl.arange(0, TILE)
    row = slot if rows is None else tl.load(rows + slot, slot < slots, 0)
    column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (slot < slots)[:, None] & (column < width)
    start = row.to(tl.int64)[:, None] * width
    gate = tl.load(pre + 2 * start + column, inside, 0).to(tl.float32)
    up = tl.load(pre + 2 * start + width + column, inside, 0).to(tl.float32)
    value = gate * tl.sigmoid(gate) * up
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(value), 1), 1e-10) / LARGEST
        place = row // group_rows * group_stride + row % group_rows * row_stride
        tl.store(scales + place + block * block_stride, scale, slot < slots)
        value *= (1 / scale)[:, None]
    tl.store(out + start + column, value.to(out.dtype.element_ty), inside)


@triton.jit
def _combine(  # type: ignore[no-untyped-def]
    terms, weights, out, rows, width, stride, TOP_K: tl.constexpr, TILE: tl.constexpr
):
    tiles = tl.cdiv(width, TILE)
    token = (tl.program_id(0) // tiles).to(tl.int64)
    column = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for k in tl.static_range(TOP_K):
        slot = token * TOP_K + k
        row = slot if rows is None else tl.load(rows + slot).to(tl.int64)
        term = tl.load(terms + row * stride + column, column < width, 0)
        total += term.to(tl.float32) * tl.load(weights + slot).to(tl.float32)
    tl.store(out + token * width + column, total.to(out.dtype.element_ty), column < width)
