"""The kernels around the products: the sort, the rotation of rows, and the weighted sum.

gpu_moe's sort and sum need nvcc, and without it take a dozen of torch's kernels each.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from moekit.kernels.gpu_experts.triton._decode import nibble_order, operand_order, row_stride
from moekit.kernels.gpu_experts.triton._ptx import start_next, wait_for_previous


@triton.jit
def _first_tile(rows_before, expert, shift):
    """Both bounds leave every earlier expert room, and neither needs those experts' counts."""
    return tl.minimum(rows_before, (rows_before >> shift) + expert)


@triton.jit
def sort_slots(ids, tiles, expert, slots, num_experts, shift, BLOCK: tl.constexpr):
    """Writes one expert's tiles: `2**shift` slots and then the expert, with -1 for none."""
    lane, size = tl.arange(0, BLOCK), 1 << shift
    lower = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, slots, BLOCK):
        chosen = tl.load(ids + first + lane, first + lane < slots, -1)
        lower += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    before, count = tl.sum(lower), 0
    start = _first_tile(before, expert, shift)
    tiles += start * (size + 1)
    for first in range(0, slots, BLOCK):
        is_mine = tl.load(ids + first + lane, first + lane < slots, -1) == expert
        row = count + tl.cumsum(is_mine.to(tl.int32), 0) - 1
        tl.store(tiles + row + (row >> shift), first + lane, is_mine)
        count += tl.sum(is_mine.to(tl.int32))
    end = _first_tile(tl.where(expert == num_experts - 1, slots, before + count), expert + 1, shift)
    for first in range(0, (end - start) * size, BLOCK):
        row = first + lane
        places, inside = tiles + row + (row >> shift), row < (end - start) * size
        tl.store(places, -1, inside & (row >= count))
        tl.store(places + size, tl.where(row < count, expert, -1), inside & (row & size - 1 == 0))


@triton.jit
def _hadamard64(DTYPE: tl.constexpr):
    """As a Kronecker product, it takes a thread few instructions to make its share."""
    is_odd = 0x96 >> (tl.arange(0, 8)[:, None] & tl.arange(0, 8)[None, :]) & 1
    eight = tl.where(is_odd == 1, -1.0, 1.0)
    return (eight[:, None, :, None] * eight[None, :, None, :]).to(DTYPE).reshape(64, 64)


@triton.jit
def _rounded(values, factors, OWNED: tl.constexpr):
    """A whole row as int8. Its scale and the sum of its integers go to `factors`."""
    # Compared as bits, a NaN is the largest. The floor keeps the reciprocal finite.
    bits = tl.maximum(tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF), 0x08000000)
    scale = bits.to(tl.float32, bitcast=True) / 127
    # Adding 1.5 * 2**23 leaves the nearest integer in the low bits.
    integers = (values * (1 / scale) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    tl.store(factors, scale)
    tl.store(factors + 1, tl.sum(integers.to(tl.int32)))
    return nibble_order(integers) if OWNED == 8 else integers


@triton.jit
def _prepare(
    source, target, signs, mixer, block, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    STEPS: tl.constexpr, OWNED: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Writes `STEPS` steps of 64 of one row. formats/codebook.h describes the rotation."""
    DTYPE: tl.constexpr = source.dtype.element_ty
    IS_ROUNDED: tl.constexpr = target.dtype.element_ty == tl.int8
    step, within = tl.arange(0, STEPS), tl.arange(0, 64)[None, :]
    columns = (block * STEPS + step)[:, None] * 64 + within
    if signs is not None:
        SIDE: tl.constexpr = (PADDED // 64 + STEPS - 1) // STEPS * STEPS
        values = tl.zeros((STEPS, 64), tl.float32)
        PRECISION: tl.constexpr = "tf32" if IS_ROUNDED else "tf32x3"
        for first in range(0, SIDE, STEPS):
            at = (first + step)[:, None] * 64 + within
            signed = tl.load(source + at, at < WIDTH, 0.0) * tl.load(signs + at % 512).to(DTYPE)
            mixed = tl.dot(signed, _hadamard64(DTYPE), input_precision="ieee")
            mix = tl.load(mixer + (block * STEPS + step)[:, None] * SIDE + first + step[None, :])
            values = tl.dot(mix, mixed, values, input_precision=PRECISION)
    else:
        values = tl.load(source + columns, columns < WIDTH, 0.0)
    if IS_ROUNDED:
        values = _rounded(values, (target + PADDED).to(tl.pointer_type(tl.float32)), OWNED)
    if RUN is not None:
        values = operand_order(values, OWNED, RUN)
    tl.store(target + columns, values, columns < PADDED)


@triton.jit(do_not_specialize=["count", "slots", "sorters", "shift"])
def prepare_kernel(
    rows, prepared, signs, mixer, ids, tiles, count, slots, sorters, shift,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, STEPS: tl.constexpr, OWNED: tl.constexpr,
    RUN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Pads rows. It also rotates them given `signs`, and reorders them given `RUN`.

    The first `sorters` programs each sort one expert instead.
    """
    program = tl.program_id(0) - sorters
    start_next()
    wait_for_previous()
    if ids is not None:  # noqa: SIM102 - The first test is made as Triton compiles.
        if program < 0:
            sort_slots(ids, tiles, tl.program_id(0), slots, sorters, shift, BLOCK)
            return
    BLOCKS: tl.constexpr = (PADDED // 64 + STEPS - 1) // STEPS
    first = program // BLOCKS * ROWS
    for index in range(ROWS):
        row = tl.minimum(first + index, count - 1).to(tl.int64)
        source, target = rows + row * WIDTH, prepared + row * row_stride(prepared, PADDED)
        _prepare(source, target, signs, mixer, program % BLOCKS, WIDTH, PADDED, STEPS, OWNED, RUN)


@triton.jit(do_not_specialize=["num_experts"])
def combine_kernel(
    rows, ids, weights, out, num_experts, WIDTH: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    wait_for_previous()
    for choice in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
        slot = token * TOP_K + choice
        expert, weight = tl.load(ids + slot), tl.load(weights + slot).to(tl.float32)
        # A skipped slot's row was never written. Loading it anyway saves waiting for the id.
        row = tl.load(rows + slot * WIDTH + columns, columns < WIDTH).to(tl.float32)
        total += tl.where((expert >= 0) & (expert < num_experts), weight * row, 0.0)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)
