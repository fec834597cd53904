"""The kernels around the products: the sort, the rotation of rows, and the weighted sum.

gpu_moe's sort and sum need nvcc, and without it take a dozen of torch's kernels each.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from moekit.kernels.gpu_experts.triton._decode import operand_order


@triton.jit
def _first_tile(rows_before, expert, BM: tl.constexpr):
    """Both bounds leave every earlier expert room, and neither needs those experts' counts."""
    return tl.minimum(rows_before, rows_before // BM + expert)


@triton.jit
def sort_slots(ids, tiles, expert, slots, num_experts, BM: tl.constexpr, BLOCK: tl.constexpr):
    """Writes one expert's tiles: `BM` slots and then the expert, with -1 where there is none."""
    lane = tl.arange(0, BLOCK)
    lower = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, slots, BLOCK):
        chosen = tl.load(ids + first + lane, first + lane < slots, -1)
        lower += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    before, count = tl.sum(lower), 0
    start = _first_tile(before, expert, BM)
    tiles += start * (BM + 1)
    for first in range(0, slots, BLOCK):
        is_mine = tl.load(ids + first + lane, first + lane < slots, -1) == expert
        row = count + tl.cumsum(is_mine.to(tl.int32), 0) - 1
        tl.store(tiles + row + row // BM, first + lane, is_mine)
        count += tl.sum(is_mine.to(tl.int32))
    end = _first_tile(tl.where(expert == num_experts - 1, slots, before + count), expert + 1, BM)
    for first in range(0, (end - start) * BM, BLOCK):
        row = first + lane
        inside = row < (end - start) * BM
        tl.store(tiles + row + row // BM, -1, inside & (row >= count))
        owner = tl.where(row < count, expert, -1)
        tl.store(tiles + row + row // BM + BM, owner, inside & (row % BM == 0))


@triton.jit
def _hadamard64(DTYPE: tl.constexpr):
    bits = tl.arange(0, 64)[:, None] & tl.arange(0, 64)[None, :]
    odd = 0x6996 >> ((bits ^ bits >> 4) & 15) & 1
    return tl.where(odd == 1, -1.0, 1.0).to(DTYPE)


@triton.jit
def _prepare(
    source, target, signs, mixer, block, MATRIX: tl.constexpr, WIDTH: tl.constexpr,
    STEPS: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Writes `STEPS` steps of 64 of one row. formats/codebook.h describes the rotation."""
    DTYPE: tl.constexpr = source.dtype.element_ty
    step, within = tl.arange(0, STEPS), tl.arange(0, 64)[None, :]
    columns = (block * STEPS + step)[:, None] * 64 + within
    if MATRIX.is_rotated:
        SIDE: tl.constexpr = (MATRIX.width // 64 + STEPS - 1) // STEPS * STEPS
        values = tl.zeros((STEPS, 64), tl.float32)
        for first in range(0, SIDE, STEPS):
            at = (first + step)[:, None] * 64 + within
            signed = tl.load(source + at, at < WIDTH, 0.0) * tl.load(signs + at % 512).to(DTYPE)
            mixed = tl.dot(signed, _hadamard64(DTYPE), input_precision="ieee")
            mix = tl.load(mixer + (block * STEPS + step)[:, None] * SIDE + first + step[None, :])
            values = tl.dot(mix, mixed, values, input_precision="tf32x3")
    else:
        values = tl.load(source + columns, columns < WIDTH, 0.0)
    if RUN is not None:
        values = operand_order(values, MATRIX.owned, RUN)
    tl.store(target + columns, values, columns < MATRIX.width)


@triton.jit(do_not_specialize=["count", "slots", "sorters"])
def prepare_kernel(
    rows, prepared, signs, mixer, ids, tiles, count, slots, sorters,
    MATRIX: tl.constexpr, WIDTH: tl.constexpr, STEPS: tl.constexpr, RUN: tl.constexpr,
    ROWS: tl.constexpr, BM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Pads, rotates and, given `RUN`, reorders rows. The first `sorters` each sort one expert."""
    program = tl.program_id(0) - sorters
    if ids is not None:  # noqa: SIM102 - The first test is made as Triton compiles.
        if program < 0:
            sort_slots(ids, tiles, tl.program_id(0), slots, sorters, BM, BLOCK)
            return
    BLOCKS: tl.constexpr = (MATRIX.width // 64 + STEPS - 1) // STEPS
    first = program // BLOCKS * ROWS
    for index in range(ROWS):
        row = tl.minimum(first + index, count - 1).to(tl.int64)
        source, target = rows + row * WIDTH, prepared + row * MATRIX.width
        _prepare(source, target, signs, mixer, program % BLOCKS, MATRIX, WIDTH, STEPS, RUN)


@triton.jit
def combine_kernel(
    rows, ids, weights, out, num_experts, WIDTH: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
        slot = token * TOP_K + choice
        expert, weight = tl.load(ids + slot), tl.load(weights + slot).to(tl.float32)
        # A skipped slot's row was never written. Loading it anyway saves waiting for the id.
        row = tl.load(rows + slot * WIDTH + columns, columns < WIDTH).to(tl.float32)
        total += tl.where((expert >= 0) & (expert < num_experts), weight * row, 0.0)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)
