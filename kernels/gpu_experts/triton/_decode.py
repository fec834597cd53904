"""Turns packed bytes into the left operand of `tl.dot`, without moving data between threads.

A warp takes 32 rows. Lane `4 * g + c` loads 16 bytes at a time, and an mma instruction wants from
it some columns of rows `g` and `g + 8`. So the operand's rows and columns are put in whatever order
leaves each value in the lane that loaded it: `operand_order` does the same to the tokens' columns,
and `natural_rows` undoes the order of rows. Results never depend on the layouts that Triton picks.

Decoded weights are pairs of 16-bit floats in words. float32 tokens get the integers through fp16.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from moekit.kernels.gpu_experts.triton._ptx import fma2, halves, load4, prmt


@triton.jit
def operand_order(values, OWNED: tl.constexpr, RUN: tl.constexpr):
    """Reorders columns. A lane decodes `OWNED` in a row, and mma takes `RUN` at a time from it."""
    if OWNED > RUN:
        blocks = values.reshape(values.numel // (4 * OWNED), 4, OWNED // RUN, RUN)
        values = blocks.permute(0, 2, 1, 3).reshape(values.shape)
    return values


@triton.jit
def natural_rows(sums):
    """[warp, the operand's 32 rows, token] becomes [token, warp, row]."""
    WARPS: tl.constexpr = sums.shape[0]
    M: tl.constexpr = sums.shape[2]
    return sums.reshape(WARPS, 4, 8, M).permute(3, 0, 2, 1).reshape(M, WARPS, 32)


@triton.jit
def origin(strip, row, MATRIX: tl.constexpr):
    """Which part a strip's row belongs to, and its number there."""
    ROWS: tl.constexpr = 32 // MATRIX.parts
    return row // ROWS, strip * ROWS + row % ROWS


@triton.jit
def _small_integers(four, HALF: tl.constexpr):
    """Bytes 0 and 2, and bytes 1 and 3, each plus 128 in bf16 or 1024 in fp16."""
    EXPONENT: tl.constexpr = 0x43 if HALF == tl.bfloat16 else 0x64
    return prmt(EXPONENT, four, 0x0604), prmt(EXPONENT, four, 0x0705)


@triton.jit
def _doubled(value, HALF: tl.constexpr):
    """A word that has float32 `value`, rounded, in both halves."""
    bits = value.to(HALF).to(tl.uint16, bitcast=True)
    return prmt(bits, 0, 0x1010)


@triton.jit
def _add(pair, addend, HALF: tl.constexpr):
    return fma2(pair, 0x3F803F80 if HALF == tl.bfloat16 else 0x3C003C00, addend, HALF)


@triton.jit
def _subtract(pair, ZERO: tl.constexpr, HALF: tl.constexpr):
    """Takes from `_small_integers` what it added, and `ZERO`."""
    MINUS: tl.constexpr = 0xC300 if HALF == tl.bfloat16 else 0xE400
    return _add(pair, (MINUS + ZERO) * 0x10001, HALF)


@triton.jit
def _centred_bytes(four, SELECTOR: tl.constexpr, HALF: tl.constexpr):
    """Two bytes, less 128. bf16 holds only seven bits, so the eighth changes what is subtracted."""
    if HALF == tl.bfloat16:
        pair = prmt(0x43, four, SELECTOR)
        pair = _add(pair & 0xFF7FFF7F, pair & 0x00800080 ^ 0xC380C380, HALF)
    else:
        pair = _subtract(prmt(0x64, four, SELECTOR), 128, HALF)
    return pair


@triton.jit
def _look_up(codes, table, IS_WIDE: tl.constexpr):
    """The bytes for nibbles 0 to 3, and for 4 to 7, from a table of 16 bytes in four words."""
    if IS_WIDE:
        index, half = codes & 0x77777777, codes >> 1 & 0x44444444 | 0x32103210
        found = ()
        for shift in tl.static_range(0, 32, 16):
            low = prmt(table[0], table[1], index >> shift)
            high = prmt(table[2], table[3], index >> shift)
            found += (prmt(low, high, half >> shift),)
    else:
        # A nibble of 8 or more picks the sign of a byte, which is zero.
        found = ()
        for shift in tl.static_range(0, 32, 16):
            low = prmt(table[0], table[1], codes >> shift)
            found += (low + prmt(table[2], table[3], codes >> shift ^ 0x8888),)
    return found


@triton.jit
def _levels(codes, table, ZERO: tl.constexpr, HALF: tl.constexpr):
    """A word's eight weights as four pairs. Its nibbles are columns 0 4 1 5 2 6 3 7."""
    first, second = _look_up(codes, table, ZERO == 128)
    if ZERO == 128:
        k01, k45 = _centred_bytes(first, 0x0604, HALF), _centred_bytes(first, 0x0705, HALF)
        k23, k67 = _centred_bytes(second, 0x0604, HALF), _centred_bytes(second, 0x0705, HALF)
    else:
        k01, k45 = _small_integers(first, HALF)
        k23, k67 = _small_integers(second, HALF)
        k01, k23 = _subtract(k01, ZERO, HALF), _subtract(k23, ZERO, HALF)
        k45, k67 = _subtract(k45, ZERO, HALF), _subtract(k67, ZERO, HALF)
    return k01, k23, k45, k67


@triton.jit
def _nibbles(codes, ZERO: tl.constexpr, HALF: tl.constexpr):
    """As `_levels`, for weights that are `nibble - ZERO`."""
    EXPONENTS: tl.constexpr = 0x43004300 if HALF == tl.bfloat16 else 0x64006400
    codes = prmt(codes, 0, 0x3120)
    return (
        _subtract(codes & 0x000F000F | EXPONENTS, ZERO, HALF),
        _subtract(codes >> 8 & 0x000F000F | EXPONENTS, ZERO, HALF),
        _subtract(codes >> 4 & 0x000F000F | EXPONENTS, ZERO, HALF),
        _subtract(codes >> 12 & 0x000F000F | EXPONENTS, ZERO, HALF),
    )


@triton.jit
def _columns(pair, scale, offset, DTYPE: tl.constexpr):
    """Adds an axis for the two values, times `scale` plus `offset`, each of which may be None."""
    if DTYPE == tl.float32:
        values = halves(pair, tl.float16).to(DTYPE)
        if scale is not None:
            values *= tl.expand_dims(scale, 5)
        if offset is not None:
            values += tl.expand_dims(offset, 5)
    else:
        if scale is not None:
            pair = fma2(pair, scale, 0 if offset is None else offset, DTYPE)
        values = halves(pair, DTYPE)
    return values


@triton.jit
def _operand(pairs, RUN: tl.constexpr):
    """`pairs` are [4 rows, c, g, warp, step, 2 columns], and follow each other along a row."""
    WARPS: tl.constexpr = pairs[0].shape[3]
    STEPS: tl.constexpr = pairs[0].shape[4]
    OWNED: tl.constexpr = 2 * len(pairs)
    values = tl.join(pairs[0], pairs[1])
    if OWNED == 8:
        values = tl.join(values, tl.join(pairs[2], pairs[3]))
    else:
        values = tl.expand_dims(values, 7)
    values = values.permute(3, 0, 2, 4, 1, 7, 6, 5).reshape(WARPS, 32, STEPS * 4 * OWNED)
    return operand_order(values, OWNED, RUN)


@triton.jit
def _load(starts, TYPE: tl.constexpr, index):
    return tl.load(starts.to(tl.pointer_type(TYPE)) + index)


@triton.jit
def _axis(SIZE: tl.constexpr, AXIS: tl.constexpr):
    """Counts along one of five axes. Triton deals lanes, and then warps, to the first axes."""
    count = tl.arange(0, SIZE)
    for axis in tl.static_range(5):
        if axis != AXIS:
            count = tl.expand_dims(count, axis)
    return count


@triton.jit
def _issue_loads(IS_STAGED: tl.constexpr):
    """Without a barrier, ptxas moves each load down to its use, and few are in flight at once."""
    if not IS_STAGED:
        tl.debug_barrier()


@triton.jit
def _load_head(strips, step, line, row, MATRIX: tl.constexpr):
    """What the head of a strip holds for these lines, but for a rotated format's scales."""
    FORMAT: tl.constexpr = MATRIX.format
    SCALE: tl.constexpr = tl.bfloat16 if MATRIX.has_bf16_scales else tl.float16
    at, extras = step * 32 + row, strips + 2 * MATRIX.depth
    if FORMAT == "int8":
        head = ()
    elif FORMAT == "int4":
        # A vector load would put four lines' choices in one lane.
        head = (_load(strips, tl.uint32, tl.max_contiguous(32 + line, [1, 1, 1, 1, 1])),)
    elif FORMAT == "group4_k":
        units = extras.to(tl.pointer_type(tl.float16)) + (step // 8 * 64 + row)
        head = _load(strips, tl.uint16, at), tl.load(units), tl.load(units + 32)
    elif FORMAT == "group4_offset":
        head = _load(strips, SCALE, at), _load(extras, SCALE, at)
    elif FORMAT == "group4_zero":
        head = _load(strips, SCALE, at), _load(extras, tl.uint16, step // 2 * 32 + row)
    else:
        head = (_load(strips, SCALE, at),)
    return head


@triton.jit
def _decode(codes, head, step, tables, MATRIX: tl.constexpr, DTYPE: tl.constexpr):
    """The pairs of weights in each word of `codes`."""
    FORMAT: tl.constexpr = MATRIX.format
    HALF: tl.constexpr = tl.bfloat16 if DTYPE == tl.bfloat16 else tl.float16
    scale, offset = None, None
    if FORMAT == "int8":
        pairs = _centred_bytes(codes, 0x0504, HALF), _centred_bytes(codes, 0x0706, HALF)
    elif FORMAT == "int4":
        choice = head[0] >> (4 * _axis(8, 2)).to(tl.uint32) & 15
        pairs = _levels(codes, load4(tables + choice * 4), 32, HALF)
    elif FORMAT == "group4_k" or FORMAT == "group4_offset":
        if FORMAT == "group4_k":
            scale = head[1].to(tl.float32) * (head[0] & 255)
            offset = head[2].to(tl.float32) * (head[0] >> 8)
        else:
            scale, offset = head[0].to(tl.float32), head[1].to(tl.float32)
        # Centred, the terms are no larger than the weight, and nor are their rounding errors.
        pairs, offset = _nibbles(codes, 8, HALF), offset + 8 * scale
    else:
        scale = head[0].to(tl.float32)
        if FORMAT == "group4_zero":
            zero = head[1].to(tl.uint32) >> (step % 2 * 8).to(tl.uint32) & 255
            # bf16 cannot hold 128 + 255, so the two are subtracted in turn.
            minus = _doubled(-zero.to(tl.float32), HALF)
            pairs = [_add(pair, minus, HALF) for pair in _nibbles(codes, 0, HALF)]
        elif tables is None:
            pairs = _nibbles(codes, 8, HALF)
        else:
            pairs = _levels(codes, load4(tables), 16 if FORMAT == "group4" else 128, HALF)
    if DTYPE != tl.float32 and scale is not None:
        scale, offset = _doubled(scale, DTYPE), None if offset is None else _doubled(offset, DTYPE)
    return [_columns(pair, scale, offset, DTYPE) for pair in pairs]


@triton.jit
def strip_operand(
    strips, first, tables, MATRIX: tl.constexpr, DTYPE: tl.constexpr, BK: tl.constexpr,
    RUN: tl.constexpr, IS_STAGED: tl.constexpr,
):  # fmt: skip
    """[warp, 32, BK]: each warp's strip, from its column `first`. See formats/layout.h.

    Columns past the end repeat the last. Unless loads are staged in shared memory, each lane loads
    its own copy of the scales that it shares with others.
    """
    STEP: tl.constexpr = 4 * MATRIX.owned
    strips = strips[None, None, None, :, None]
    step = (first // STEP)[None, None, None, :, None] + _axis(BK // STEP, 4)
    if MATRIX.depth % BK != 0 or not IS_STAGED:
        step = tl.minimum(step, MATRIX.depth // STEP - 1)
    line, row = 4 * step + _axis(4, 1), 4 * _axis(8, 2) + _axis(4, 0)
    lines = strips + MATRIX.lines_offset
    if MATRIX.format == "bf16":
        words = [_load(lines, tl.uint32, (2 * line + i) * 32 + row) for i in (0, 1)]
        pairs = [halves(pair, tl.bfloat16).to(DTYPE) for pair in words]
    else:
        codes = _load(lines, tl.uint32, line * 32 + row)
        if not IS_STAGED:
            line, step = line + 0 * _axis(8, 2), step + 0 * _axis(4, 1)
        head = _load_head(strips, step, line, row, MATRIX)
        _issue_loads(IS_STAGED)
        pairs = _decode(codes, head, step, tables, MATRIX, DTYPE)
    return _operand(pairs, RUN)


@triton.jit
def _e4m3(four, SELECTOR: tl.constexpr, DTYPE: tl.constexpr):
    """Two bytes over 256. Shifted into place they are right but for the exponent's bias."""
    extended = prmt(four, 0, SELECTOR)
    if DTYPE == tl.bfloat16:
        pair = fma2(extended << 4 & 0x87F087F0, 0x77807780, 0, DTYPE)
    else:
        pair = extended << 7 & 0xBF80BF80
    return _columns(pair, None, None, DTYPE)


@triton.jit
def fp8_operand(
    matrices, strips, first, MATRIX: tl.constexpr, DTYPE: tl.constexpr, RUN: tl.constexpr,
    IS_STAGED: tl.constexpr,
):  # fmt: skip
    """[warp, 32, 128], over 256: the rows that these strips would have in the other formats."""
    WARPS: tl.constexpr = strips.shape[0]
    part, index = origin(strips[None, None, :, None, None], 4 * _axis(8, 1) + _axis(4, 4), MATRIX)
    row = part * MATRIX.rows + tl.minimum(index, MATRIX.rows - 1)
    block = tl.minimum(first // 128, MATRIX.depth // 128 - 1)[None, None, :, None, None]
    index = row * (MATRIX.depth // 4) + block * 32 + 16 * _axis(2, 3) + _axis(16, 0)
    codes = _load(matrices[None, None, :, None, None], tl.uint32, index)
    _issue_loads(IS_STAGED)
    values = tl.join(_e4m3(codes, 0x9180, DTYPE), _e4m3(codes, 0xB3A2, DTYPE))
    values = values.permute(2, 4, 1, 3, 0, 6, 5).reshape(WARPS, 32, 128)
    return operand_order(values, 16, RUN)


@triton.jit
def token_operand(
    rows, first, WIDTH: tl.constexpr, OWNED: tl.constexpr, BK: tl.constexpr, RUN: tl.constexpr
):
    """[warp, BK, 8]: eight copies of each warp's row, from its column `first`."""
    WARPS: tl.constexpr = rows.shape[0]
    VECTOR: tl.constexpr = min(OWNED, 8)
    LOADS: tl.constexpr = BK // (4 * VECTOR)
    start = VECTOR * _axis(LOADS, 4)
    start = start // OWNED * (4 * OWNED) + start % OWNED + first[None, None, None, :, None]
    start = tl.multiple_of(start, [VECTOR, VECTOR, VECTOR, VECTOR, VECTOR])
    columns = start + OWNED * _axis(4, 1) + 0 * _axis(8, 2) + _axis(VECTOR, 0)
    values = tl.load(rows[None, None, None, :, None] + columns, columns < WIDTH, 0.0)
    values = values.reshape(VECTOR // RUN, RUN, 4, 8, WARPS, LOADS)
    return values.permute(4, 5, 0, 2, 1, 3).reshape(WARPS, BK, 8)
