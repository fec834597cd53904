"""The two kernels that multiply by the weights: one for sorted tokens, and one for a few.

A slot is one (token, choice) pair. Results are kept in the order of slots, so nothing is unsorted.
`FORM` is the activation for gate and up, and None for down.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from moekit.kernels.gpu_experts.triton._decode import (
    fp8_operand,
    natural_rows,
    operand_order,
    origin,
    strip_operand,
    token_operand,
)
from moekit.kernels.gpu_experts.triton._ptx import prefetch
from moekit.kernels.gpu_moe.triton.activation import activate


@triton.jit
def _weights(
    data, tables, experts, strips, first, MATRIX: tl.constexpr, DTYPE: tl.constexpr,
    BK: tl.constexpr, RUN: tl.constexpr, IS_STAGED: tl.constexpr,
):  # fmt: skip
    """Each warp has its own entry of `experts`, `strips` and `first`."""
    matrices = data + experts * MATRIX.expert_bytes
    if MATRIX.format == "fp8":
        operand = fp8_operand(matrices, strips, first, MATRIX, DTYPE, RUN, IS_STAGED)
    else:
        starts = matrices + strips * MATRIX.strip_bytes
        operand = strip_operand(starts, first, tables, MATRIX, DTYPE, BK, RUN, IS_STAGED)
    return operand


@triton.jit
def _block_scales(scales, experts, strips, first, MATRIX: tl.constexpr):
    """[warp, the operand's 32 rows]: what `fp8_operand` is to be multiplied by."""
    ACROSS: tl.constexpr = MATRIX.depth // 128
    DOWN: tl.constexpr = (MATRIX.rows + 127) // 128
    block = (experts * MATRIX.parts * DOWN + strips // (4 * MATRIX.parts)) * ACROSS
    pointers = scales + block + tl.minimum(first // 128, ACROSS - 1)
    scale = tl.load(pointers)[:, None]
    if MATRIX.parts == 2:
        is_up = tl.arange(0, 32)[None, :] % 8 >= 4
        scale = tl.where(is_up, tl.load(pointers + DOWN * ACROSS)[:, None], scale)
    return scale * 256.0


@triton.jit
def _affine(data, bias, experts, strips, MATRIX: tl.constexpr):
    """[warp, 32]: each row's scale and bias."""
    row = tl.arange(0, 32)[None, :]
    scale, shift = 1.0, 0.0
    if MATRIX.is_rotated:
        starts = data + experts * MATRIX.expert_bytes + strips * MATRIX.strip_bytes
        scale = tl.load(starts.to(tl.pointer_type(tl.float32))[:, None] + row)
    if bias is not None:
        part, index = origin(strips[:, None], row, MATRIX)
        at = (experts[:, None] * MATRIX.parts + part) * MATRIX.rows + index
        shift = tl.load(bias + at, index < MATRIX.rows, 0.0)
    return scale, shift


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


@triton.jit
def tile_kernel(
    inputs, data, scales, bias, tables, tiles, outputs,
    MATRIX: tl.constexpr, FORM: tl.constexpr, SLOTS_PER_ROW: tl.constexpr, NEXT: tl.constexpr,
    WARPS: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr, RUN: tl.constexpr,
    FLAT: tl.constexpr,
):  # fmt: skip
    """Multiplies a tile of `_rows.sort_slots` by `WARPS` strips.

    `inputs` are padded and in `operand_order`. So are `outputs`, if they are for a matrix `NEXT`.
    """
    DTYPE: tl.constexpr = inputs.dtype.element_ty
    BN: tl.constexpr = WARPS * 32 // MATRIX.parts
    WIDTH: tl.constexpr = MATRIX.rows if NEXT is None else NEXT.width
    ACROSS: tl.constexpr = (WIDTH + BN - 1) // BN
    tile, n = tiles + tl.program_id(0) // ACROSS * (BM + 1), tl.program_id(0) % ACROSS
    expert, slots = tl.load(tile + BM), tl.load(tile + tl.arange(0, BM))
    if expert < 0:
        return
    experts = tl.full((WARPS,), expert, tl.int64)
    strips = tl.minimum(n * WARPS + tl.arange(0, WARPS), MATRIX.strips - 1)
    k = tl.arange(0, BK)[None, :]
    rows = inputs + (slots // SLOTS_PER_ROW).to(tl.int64)[:, None] * MATRIX.width + k
    sums = tl.zeros((WARPS * 32, BM) if FLAT else (WARPS, 32, BM), tl.float32)
    for column in range(0, MATRIX.depth, BK):
        first = tl.full((WARPS,), column, tl.int32)
        inside = slots[:, None] >= 0
        if MATRIX.width % BK != 0:
            inside &= k < MATRIX.width - column
        b = tl.load(rows + column, inside, 0.0).T
        a = _weights(data, tables, experts, strips, first, MATRIX, DTYPE, BK, RUN, True)
        if FLAT:
            a = _flat(a)
        else:
            b = b[None, :, :].broadcast_to(WARPS, BK, BM)
        if MATRIX.format == "fp8":
            scale = _block_scales(scales, experts, strips, first, MATRIX)
            scale = scale.broadcast_to(WARPS, 32)[:, :, None]
            sums += tl.dot(a, b, input_precision="ieee") * (_flat(scale) if FLAT else scale)
        else:
            sums = tl.dot(a, b, sums, input_precision="ieee")
    if FLAT:
        sums = sums.reshape(2, WARPS, 16, BM).permute(1, 0, 2, 3).reshape(WARPS, 32, BM)
    scale, shift = _affine(data, bias, experts, strips, MATRIX)
    values = _activated(natural_rows(sums) * scale + shift, MATRIX, FORM)
    columns = n * BN + tl.arange(0, BN)[None, :]
    if NEXT is not None:
        values = tl.where(columns < MATRIX.rows, values, 0.0)
        if not NEXT.is_rotated:
            values = operand_order(values, NEXT.owned, RUN)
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
    inputs, data, scales, tables, experts, strips, start, MATRIX: tl.constexpr,
    WIDTH: tl.constexpr, SPLITS: tl.constexpr, BK: tl.constexpr, RUN: tl.constexpr,
    UNROLL: tl.constexpr,
):  # fmt: skip
    """[warp, 32]: each warp's row times its strip, in every `SPLITS`th block from `start`."""
    DTYPE: tl.constexpr = inputs.dtype.element_ty
    WARPS: tl.constexpr = strips.shape[0]
    sums = tl.zeros((WARPS, 32, 8), tl.float32)
    for column in range(0, MATRIX.depth, SPLITS * BK):
        first = start + column
        b = token_operand(inputs, first, WIDTH, MATRIX.owned, BK, RUN)
        if MATRIX.format == "fp8":
            scale = _block_scales(scales, experts, strips, first, MATRIX)
        a = _weights(data, tables, experts, strips, first, MATRIX, DTYPE, BK, RUN, UNROLL)
        if MATRIX.format == "fp8":
            sums += tl.dot(a, b, input_precision="ieee") * scale[:, :, None]
        else:
            sums = tl.dot(a, b, sums, input_precision="ieee")
    return natural_rows(tl.sum(sums, 2, keep_dims=True) / 8).reshape(WARPS, 32)


@triton.jit
def slot_up_kernel(
    inputs, data, scales, bias, tables, ids, hidden, later, num_experts,
    LATER: tl.constexpr, GRAIN: tl.constexpr, MATRIX: tl.constexpr, FORM: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr,
    WARPS: tl.constexpr, BK: tl.constexpr, RUN: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """Takes one strip for one slot. The warps share out its columns."""
    slot, strip = tl.program_id(0) // MATRIX.strips, tl.program_id(0) % MATRIX.strips
    expert = tl.load(ids + slot).to(tl.int64)
    if (expert < 0) | (expert >= num_experts):
        return
    scale, shift = _affine(
        data, bias, tl.full((1,), expert, tl.int64), tl.full((1,), strip, tl.int32), MATRIX
    )
    sums = _slot_sums(
        inputs + tl.full((WARPS,), slot // TOP_K * WIDTH, tl.int32), data, scales, tables,
        tl.full((WARPS,), expert, tl.int64), tl.full((WARPS,), strip, tl.int32),
        tl.arange(0, WARPS) * BK, MATRIX, WIDTH, WARPS, BK, RUN, UNROLL,
    )  # fmt: skip
    if GRAIN:
        SHARE: tl.constexpr = (LATER + GRAIN * MATRIX.strips - 1) // (GRAIN * MATRIX.strips)
        for first in tl.static_range(0, SHARE, WARPS * 32):
            at = strip * SHARE + tl.minimum(first + tl.arange(0, WARPS * 32), SHARE - 1)
            prefetch(later + expert * LATER + tl.minimum(at * GRAIN, LATER - 1))
    values = _activated((tl.sum(sums, 0, keep_dims=True) * scale + shift)[None], MATRIX, FORM)
    columns = strip * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    tl.store(hidden + slot * MATRIX.rows + columns, values, columns < MATRIX.rows)


@triton.jit
def slot_down_kernel(
    inputs, data, scales, bias, tables, ids, weights, out, num_experts,
    MATRIX: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr,
    WARPS: tl.constexpr, BK: tl.constexpr, RUN: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """Takes one strip for one token, with `SPLITS` warps to a choice, and sums the choices."""
    token, strip = tl.program_id(0) // MATRIX.strips, tl.program_id(0) % MATRIX.strips
    warp, strips = tl.arange(0, WARPS), tl.full((WARPS,), strip, tl.int32)
    total = tl.zeros((WARPS, 32), tl.float32)
    for first_choice in range(0, TOP_K, WARPS // SPLITS):
        choice = first_choice + warp // SPLITS
        slots = token * TOP_K + choice
        experts = tl.load(ids + slots, choice < TOP_K, -1).to(tl.int64)
        share = tl.load(weights + slots, choice < TOP_K, 0.0).to(tl.float32)
        is_routed = (experts >= 0) & (experts < num_experts)
        experts = tl.where(is_routed, experts, 0)
        scale, shift = _affine(data, bias, experts, strips, MATRIX)
        # A warp that starts past the end reads only the last columns of expert 0.
        start = tl.where(is_routed, warp % SPLITS, tl.cdiv(MATRIX.depth, BK)) * BK
        sums = _slot_sums(
            inputs + slots * WIDTH, data, scales, tables, experts, strips, start, MATRIX, WIDTH,
            SPLITS, BK, RUN, UNROLL,
        )  # fmt: skip
        total += tl.where(is_routed[:, None], (sums * scale + shift / SPLITS) * share[:, None], 0.0)
    columns = strip * 32 + tl.arange(0, 32)
    tl.store(out + token * MATRIX.rows + columns, tl.sum(total, 0), columns < MATRIX.rows)
