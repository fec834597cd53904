"""The two kernels that multiply by the weights: one for sorted tokens, and one for a few.

A slot is one (token, choice) pair. Results are kept in the order of slots, so nothing is unsorted.
`FORM` is the activation for gate and up, and None for down.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from moekit.kernels.gpu_experts.triton._decode import (
    fp8_operand,
    load_tables,
    natural_rows,
    operand_order,
    origin,
    row_stride,
    strip_operand,
    token_operand,
)
from moekit.kernels.gpu_experts.triton._ptx import finished, start_next, wait_for_previous
from moekit.kernels.gpu_moe.triton.activation import activate


@triton.jit
def _weights(
    matrix, tables, strips, first, MATRIX: tl.constexpr, DTYPE: tl.constexpr, BK: tl.constexpr,
    STRIDE: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Each warp has its own entry of `strips` and of `first`, which advances by `STRIDE`."""
    if MATRIX.format == "fp8":
        operand = fp8_operand(matrix, strips, first, MATRIX, DTYPE, STRIDE, RUN)
    else:
        starts = matrix + strips * MATRIX.strip_bytes
        operand = strip_operand(starts, first, tables, MATRIX, DTYPE, BK, STRIDE, RUN)
    return operand


@triton.jit
def _block_scales(scales, expert, strips, first, MATRIX: tl.constexpr):
    """[warp, the operand's 32 rows]: what `fp8_operand` is to be multiplied by."""
    ACROSS: tl.constexpr = MATRIX.depth // 128
    DOWN: tl.constexpr = (MATRIX.rows + 127) // 128
    block = (expert * MATRIX.parts * DOWN + strips // (4 * MATRIX.parts)) * ACROSS
    pointers = scales + block + tl.minimum(first // 128, ACROSS - 1)
    scale = tl.load(pointers)[:, None]
    if MATRIX.parts == 2:
        is_up = tl.arange(0, 32)[None, :] % 8 >= 4
        scale = tl.where(is_up, tl.load(pointers + DOWN * ACROSS)[:, None], scale)
    return scale * 256.0


@triton.jit
def _affine(matrix, bias, expert, strips, MATRIX: tl.constexpr):
    """[warp, 32]: each row's scale and bias."""
    row = tl.arange(0, 32)[None, :]
    scale, shift = 1.0, 0.0
    if MATRIX.is_rotated:
        starts = matrix + strips * MATRIX.strip_bytes
        scale = tl.load(starts.to(tl.pointer_type(tl.float32))[:, None] + row)
    if bias is not None:
        part, index = origin(strips[:, None], row, MATRIX)
        at = (expert * MATRIX.parts + part) * MATRIX.rows + index
        shift = tl.load(bias + at, index < MATRIX.rows, 0.0)
    return scale, shift


@triton.jit
def _scaled(sums, rows, inside, MATRIX: tl.constexpr):
    """Sums of integers as floats. `rows` point to their int8 tokens, which their factors follow."""
    factors = (rows + MATRIX.width).to(tl.pointer_type(tl.float32))
    sums = sums.to(tl.float32)
    if MATRIX.format == "int4":
        sums -= 32 * tl.load(factors + 1, inside, 0.0)
    return sums * tl.load(factors, inside, 0.0)


@triton.jit
def _activated(sums, MATRIX: tl.constexpr, FORM: tl.constexpr):
    """[token, warp, 32] becomes [token, column]."""
    M: tl.constexpr = sums.shape[0]
    WARPS: tl.constexpr = sums.shape[1]
    if MATRIX.parts == 2:
        gate, up = sums.reshape(M, WARPS, 2, 16).permute(0, 1, 3, 2).split()
        sums, _, _ = activate(gate, up, FORM)
    elif FORM is not None:
        sums = tl.where(sums < 0, 0.0, sums * sums)
    return sums.reshape(M, WARPS * 32 // MATRIX.parts)


@triton.jit(do_not_specialize=["slots_per_row"])
def tile_kernel(
    inputs, data, scales, bias, constants, tiles, outputs, slots_per_row,
    MATRIX: tl.constexpr, FORM: tl.constexpr, WIDTH: tl.constexpr, OWNED: tl.constexpr,
    NEXT_RUN: tl.constexpr, WARPS: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr,
    RUN: tl.constexpr,
):  # fmt: skip
    """Multiplies a tile of `_rows.sort_slots` by `WARPS` strips.

    `inputs` are padded and in `operand_order`. `outputs` are padded to `WIDTH`, and given `OWNED`
    they are in that order too, for a product whose `RUN` is `NEXT_RUN`.
    """
    DTYPE: tl.constexpr = inputs.dtype.element_ty
    BN: tl.constexpr = WARPS * 32 // MATRIX.parts
    ACROSS: tl.constexpr = (WIDTH + BN - 1) // BN
    tile, n = tiles + tl.program_id(0) // ACROSS * (BM + 1), tl.program_id(0) % ACROSS
    start_next()
    tables = load_tables(constants, MATRIX, BK)
    wait_for_previous()
    expert, slots = tl.load(tile + BM), tl.load(tile + tl.arange(0, BM))
    if expert < 0:
        return
    expert = expert.to(tl.int64)
    matrix = data + expert * MATRIX.expert_bytes
    strips = tl.minimum(n * WARPS + tl.arange(0, WARPS), MATRIX.strips - 1)
    k = tl.arange(0, BK)[None, :]
    rows = inputs + (slots // slots_per_row).to(tl.int64) * row_stride(inputs, MATRIX.width)
    sums = tl.zeros((WARPS * 32, BM), tl.int32 if tl.int8 == DTYPE else tl.float32)
    for column in range(0, MATRIX.depth, BK):
        first = tl.full((WARPS,), column, tl.int32)
        inside = slots[:, None] >= 0
        if MATRIX.width % BK != 0:
            inside &= k < MATRIX.width - column
        b = tl.load(rows[:, None] + k + column, inside, 0.0).T
        a = _flat(_weights(matrix, tables, strips, first, MATRIX, DTYPE, BK, BK, RUN))
        if MATRIX.format == "fp8":
            scale = _block_scales(scales, expert, strips, first, MATRIX)
            scale = scale.broadcast_to(WARPS, 32)[:, :, None]
            sums += tl.dot(a, b, input_precision="ieee") * _flat(scale)
        else:
            sums = finished(tl.dot(a, b, sums, input_precision="ieee", out_dtype=sums.dtype))
    if tl.int8 == DTYPE:
        sums = _scaled(sums, rows[None, :], slots[None, :] >= 0, MATRIX)
    sums = sums.reshape(2, WARPS, 16, BM).permute(1, 0, 2, 3).reshape(WARPS, 32, BM)
    scale, shift = _affine(matrix, bias, expert, strips, MATRIX)
    values = _activated(natural_rows(sums) * scale + shift, MATRIX, FORM)
    columns = n * BN + tl.arange(0, BN)[None, :]
    if MATRIX.rows < WIDTH:
        values = tl.where(columns < MATRIX.rows, values, 0.0)
    if OWNED is not None:
        values = operand_order(values, OWNED, NEXT_RUN)
    targets = outputs + slots.to(tl.int64)[:, None] * WIDTH + columns
    tl.store(targets, values, (slots[:, None] >= 0) & (columns < WIDTH))


@triton.jit
def _flat(values):
    """A dot of two dimensions deals its rows to the warps 16 at a time."""
    WARPS: tl.constexpr = values.shape[0]
    N: tl.constexpr = values.shape[2]
    return values.reshape(WARPS, 2, 16, N).permute(1, 0, 2, 3).reshape(WARPS * 32, N)


@triton.jit
def _slot_sums(
    row, data, scales, bias, constants, expert, strip, MATRIX: tl.constexpr, WIDTH: tl.constexpr,
    WARPS: tl.constexpr, BK: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """[1, 32]: one row times one strip. The warps share out the columns.

    It waits for the kernel before, which may still be writing the row.
    """
    DTYPE: tl.constexpr = row.dtype.element_ty
    matrix, strips = data + expert * MATRIX.expert_bytes, tl.full((WARPS,), strip, tl.int32)
    row_scale, shift = _affine(matrix, bias, expert, tl.full((1,), strip, tl.int32), MATRIX)
    tables = load_tables(constants, MATRIX, BK)
    sums = tl.zeros((WARPS, 32, 8), tl.int32 if tl.int8 == DTYPE else tl.float32)
    # int8 tokens are already in `operand_order`.
    OWNED: tl.constexpr = RUN if tl.int8 == DTYPE else MATRIX.owned
    wait_for_previous()
    for column in range(0, MATRIX.depth, WARPS * BK):
        first = column + tl.arange(0, WARPS) * BK
        b = token_operand(row, first, WIDTH, OWNED, BK, RUN)
        a = _weights(matrix, tables, strips, first, MATRIX, DTYPE, BK, WARPS * BK, RUN)
        if MATRIX.format == "fp8":
            scale = _block_scales(scales, expert, strips, first, MATRIX)
            sums += tl.dot(a, b, input_precision="ieee") * scale[:, :, None]
        else:
            sums = tl.dot(a, b, sums, input_precision="ieee", out_dtype=sums.dtype)
    sums = tl.sum(natural_rows(tl.sum(sums.to(tl.float32), 2, keep_dims=True) / 8), 1)
    if tl.int8 == DTYPE:
        sums = _scaled(sums, row, True, MATRIX)
    return sums * row_scale + shift


@triton.jit(do_not_specialize=["num_experts", "counters"])
def slot_up_kernel(
    inputs, data, scales, bias, constants, ids, hidden, arrivals, num_experts, counters,
    MATRIX: tl.constexpr, FORM: tl.constexpr,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr,
    WARPS: tl.constexpr, BK: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Takes one strip for one slot. It also zeroes the `counters` of `arrivals`, for down."""
    slot, strip = tl.program_id(0) // MATRIX.strips, tl.program_id(0) % MATRIX.strips
    start_next()
    expert = tl.load(ids + slot).to(tl.int64)
    if (expert >= 0) & (expert < num_experts):
        row = inputs + slot // TOP_K * row_stride(inputs, WIDTH)
        sums = _slot_sums(
            row, data, scales, bias, constants, expert, strip, MATRIX, WIDTH, WARPS, BK, RUN
        )
        values = _activated(sums[None], MATRIX, FORM)
        columns = strip * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
        tl.store(hidden + slot * MATRIX.rows + columns, values, columns < MATRIX.rows)
    else:
        wait_for_previous()
    for first in range(tl.program_id(0) * 32, counters, tl.num_programs(0) * 32):
        at = first + tl.arange(0, 32)
        tl.store(arrivals + at, 0, at < counters)


@triton.jit(do_not_specialize=["num_experts"])
def slot_down_kernel(
    inputs, data, scales, bias, constants, ids, weights, shares, arrivals, out, num_experts,
    MATRIX: tl.constexpr, TOP_K: tl.constexpr, CHOICES: tl.constexpr, WIDTH: tl.constexpr,
    WARPS: tl.constexpr, BK: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Takes one strip for one slot. The last of a token's slots to finish it sums their shares."""
    slot, strip = tl.program_id(0) // MATRIX.strips, tl.program_id(0) % MATRIX.strips
    start_next()
    expert = tl.load(ids + slot).to(tl.int64)
    weight, share = tl.load(weights + slot).to(tl.float32), tl.zeros((1, 32), tl.float32)
    if (expert >= 0) & (expert < num_experts):
        row = inputs + slot * row_stride(inputs, WIDTH)
        share = weight * _slot_sums(
            row, data, scales, bias, constants, expert, strip, MATRIX, WIDTH, WARPS, BK, RUN
        )
    else:
        wait_for_previous()
    token, within = slot // TOP_K, tl.arange(0, 32)[None, :]
    place = token * MATRIX.strips + strip
    shares += place * TOP_K * 32 + within
    tl.store(shares + slot % TOP_K * 32, share)
    # One thread counts the arrival, so it must wait for the others' stores.
    tl.debug_barrier()
    if tl.atomic_add(arrivals + place, 1, sem="acq_rel") == TOP_K - 1:
        choice, columns = tl.arange(0, CHOICES)[:, None], strip * 32 + within
        terms = tl.load(shares + choice * 32, choice < TOP_K, 0.0, cache_modifier=".cg")
        total = tl.sum(terms, 0, keep_dims=True)
        tl.store(out + token * MATRIX.rows + columns, total, columns < MATRIX.rows)
