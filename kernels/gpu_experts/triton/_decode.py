"""Turns packed bytes into the left operand of `tl.dot`, without moving data between threads.

A warp takes 32 rows. Lane `4 * g + c` reads 16 bytes at a time from shared memory, and an mma
instruction wants from it some columns of rows `g` and `g + 8`. So the operand's rows and columns
are put in whatever order leaves each value in the lane that read it: `operand_order` does the same
to the tokens' columns, and `natural_rows` undoes the order of rows. Only speed depends on the
layouts that Triton picks.

Decoded weights are pairs of 16-bit floats in words. float32 tokens get the integers through fp16.
For int8 tokens, the weights of int8 and int4 are decoded to bytes instead.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code=assignment

import triton
import triton.language as tl

from moekit.kernels.gpu_experts.triton._ptx import doubled, fma2, halves, load4, prmt

# An int8 token is followed by two floats, its scale and the sum of its integers, and by padding.
FACTOR_BYTES = tl.constexpr(64)


@triton.jit
def operand_order(values, OWNED: tl.constexpr, RUN: tl.constexpr):
    """Reorders columns. A lane decodes `OWNED` in a row, and mma takes `RUN` at a time from it."""
    BLOCK: tl.constexpr = 4 * max(OWNED, RUN)
    tl.static_assert(values.shape[-1] % BLOCK == 0, "columns would change rows")
    if OWNED > RUN:
        blocks = values.reshape(values.numel // BLOCK, 4, OWNED // RUN, RUN)
    else:
        blocks = values.reshape(values.numel // BLOCK, RUN // OWNED, 4, OWNED)
    return blocks.permute(0, 2, 1, 3).reshape(values.shape)


@triton.jit
def nibble_order(values):
    """Puts each eight columns in the order of a word's nibbles, which `_decode_bytes` keeps."""
    return values.reshape(values.numel // 8, 2, 4).permute(0, 2, 1).reshape(values.shape)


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
    EXPONENT: tl.constexpr = 0x43 if tl.bfloat16 == HALF else 0x64
    return prmt(EXPONENT, four, 0x0604), prmt(EXPONENT, four, 0x0705)


@triton.jit
def _add(pair, addend, HALF: tl.constexpr):
    return fma2(pair, 0x3F803F80 if tl.bfloat16 == HALF else 0x3C003C00, addend, HALF)


@triton.jit
def _subtract(pair, ZERO: tl.constexpr, HALF: tl.constexpr):
    """Takes from `_small_integers` what it added, and `ZERO`."""
    MINUS: tl.constexpr = 0xC300 if tl.bfloat16 == HALF else 0xE400
    return _add(pair, (MINUS + ZERO) * 0x10001, HALF)


@triton.jit
def _centred_bytes(four, SELECTOR: tl.constexpr, HALF: tl.constexpr):
    """Two bytes, less 128. bf16 holds only seven bits, so the eighth changes what is subtracted."""
    if tl.bfloat16 == HALF:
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
    EXPONENTS: tl.constexpr = 0x43004300 if tl.bfloat16 == HALF else 0x64006400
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
    if tl.float32 == DTYPE:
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
    """`pairs` are [step, warp, g, c, 4 rows, columns], and follow each other along a row."""
    STEPS: tl.constexpr = pairs[0].shape[0]
    WARPS: tl.constexpr = pairs[0].shape[1]
    OWNED: tl.constexpr = pairs[0].shape[5] * len(pairs)
    values = tl.join(pairs[0], pairs[1]) if len(pairs) > 1 else tl.expand_dims(pairs[0], 6)
    if len(pairs) == 4:
        values = tl.join(values, tl.join(pairs[2], pairs[3]))
    else:
        values = tl.expand_dims(values, 7)
    values = values.permute(1, 4, 2, 0, 3, 7, 6, 5).reshape(WARPS, 32, STEPS * 4 * OWNED)
    return operand_order(values, OWNED, RUN)


@triton.jit
def _load(starts, TYPE: tl.constexpr, index):
    """Loads an aligned vector along the last axis. Flat, the vectors go to the lanes in order."""
    pointers = starts.to(tl.pointer_type(TYPE)) + index
    VECTOR: tl.constexpr = pointers.shape[4]
    flat = tl.multiple_of(pointers.reshape(pointers.numel), VECTOR * TYPE.primitive_bitwidth // 8)
    return tl.load(tl.max_contiguous(flat, VECTOR)).reshape(pointers.shape)


@triton.jit
def _swap_lanes(values):
    """Exchanges c with the low two bits of g."""
    blocks = values.reshape(values.shape[0], values.shape[1], 2, 4, 4, 4)
    return blocks.permute(0, 1, 2, 4, 3, 5).reshape(values.shape)


@triton.jit
def _load_lines(starts, index):
    """As `_load`, but each eight lanes copy two runs of 64 bytes to shared memory.

    In the order of the dot they would copy four runs of 32, and the L2 cache serves those at half
    the speed. Whole lines would make the reads from shared memory collide four ways, not two.
    """
    return _swap_lanes(_load(starts, tl.uint32, _swap_lanes(index)))


@triton.jit
def _axis(SIZE: tl.constexpr, AXIS: tl.constexpr):
    """Counts along one of five axes."""
    count = tl.arange(0, SIZE)
    for axis in tl.static_range(5):
        if axis != AXIS:
            count = tl.expand_dims(count, axis)
    return count


@triton.jit
def _load_head(strips, step, line, row, MATRIX: tl.constexpr):
    """What the head of a strip holds for these lines, but for a rotated format's scales."""
    FORMAT: tl.constexpr = MATRIX.format
    SCALE: tl.constexpr = tl.bfloat16 if MATRIX.has_bf16_scales else tl.float16
    at, extras = step * 32 + row, strips + 2 * MATRIX.depth
    if FORMAT == "int8":
        head = ()
    elif FORMAT == "int4":
        head = (_load(strips, tl.uint32, 32 + line),)
    elif FORMAT == "group4_k":
        unit = step // 8 * 64 + row
        head = (_load(strips, tl.uint16, at), _load(extras, tl.float16, unit))
        head += (_load(extras, tl.float16, unit + 32),)
    elif FORMAT == "group4_offset":
        head = _load(strips, SCALE, at), _load(extras, SCALE, at)
    elif FORMAT == "group4_zero":
        head = _load(strips, SCALE, at), _load(extras, tl.uint16, step // 2 * 32 + row)
    else:
        head = (_load(strips, SCALE, at),)
    return head


@triton.jit
def load_tables(constants, MATRIX: tl.constexpr, BK: tl.constexpr):
    """What `_decode` needs of `_constants.tables`.

    Triton decodes in the layout of the dot only if every input is a literal or a loaded tensor.
    So even shifts and an address are loaded.
    """
    if constants is None:
        tables = ()
    elif MATRIX.format == "int4":
        address = constants.to(tl.pointer_type(tl.int64)) + 4 + _axis(1, 0)
        tables = tl.load(constants + _axis(8, 2)), tl.load(address)
    elif MATRIX.format == "group4_zero":
        tables = (tl.load(constants + _axis(BK // 32, 0) % 2 * 2),)
    else:
        tables = [tl.load(constants + 12 + index + _axis(1, 0)) for index in (0, 1, 2, 3)]
    return tables


@triton.jit
def _int4_table(head, tables):
    return load4(tables[1] + (head[0] >> tables[0] & 15) * 16)


@triton.jit
def _bytes(word):
    """Adds an axis for a word's four bytes."""
    even = tl.join(word.to(tl.int8), (word >> 16).to(tl.int8))
    odd = tl.join((word >> 8).to(tl.int8), (word >> 24).to(tl.int8))
    return tl.join(even, odd).reshape(word.shape[0], word.shape[1], 8, 4, 4, 4)


@triton.jit
def _decode_bytes(codes, head, tables, MATRIX: tl.constexpr):
    """As `_decode`, for int8 tokens. int4's levels are each 32 too large."""
    if MATRIX.format == "int8":
        words = (codes ^ 0x80808080,)
    else:
        words = _look_up(codes, _int4_table(head, tables), False)
    return [_bytes(word) for word in words]


@triton.jit
def _decode(codes, head, tables, MATRIX: tl.constexpr, DTYPE: tl.constexpr):
    """The pairs of weights in each word of `codes`."""
    FORMAT: tl.constexpr = MATRIX.format
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    scale, offset = None, None
    if FORMAT == "int8":
        pairs = _centred_bytes(codes, 0x0504, HALF), _centred_bytes(codes, 0x0706, HALF)
    elif FORMAT == "int4":
        pairs = _levels(codes, _int4_table(head, tables), 32, HALF)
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
            zero = head[1].to(tl.uint32) >> tables[0] & 255
            # bf16 cannot hold 128 + 255, so the two are subtracted in turn.
            minus = doubled((-zero.to(tl.float32)).to(HALF))
            pairs = [_add(pair, minus, HALF) for pair in _nibbles(codes, 0, HALF)]
        elif len(tables) == 0:
            pairs = _nibbles(codes, 8, HALF)
        else:
            pairs = _levels(codes, tables, 16 if FORMAT == "group4" else 128, HALF)
    if tl.float32 != DTYPE and scale is not None:
        scale = doubled(scale.to(DTYPE))
        offset = None if offset is None else doubled(offset.to(DTYPE))
    return [_columns(pair, scale, offset, DTYPE) for pair in pairs]


@triton.jit
def strip_operand(
    strips, first, tables, MATRIX: tl.constexpr, DTYPE: tl.constexpr, BK: tl.constexpr,
    STRIDE: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """[warp, 32, BK]: each warp's strip, from its column `first`. See formats/layout.h.

    Columns past the end repeat the last.
    """
    STEP: tl.constexpr = 4 * MATRIX.owned
    strips = strips[None, :, None, None, None]
    step = (first // STEP)[None, :, None, None, None] + _axis(BK // STEP, 0)
    if MATRIX.depth % STRIDE != 0:
        step = tl.minimum(step, MATRIX.depth // STEP - 1)
    line, row = 4 * step + _axis(4, 3), 4 * _axis(8, 2) + _axis(4, 4)
    lines = strips + MATRIX.lines_offset
    if MATRIX.format == "bf16":
        words = [_load(lines, tl.uint32, (2 * line + i) * 32 + row) for i in (0, 1)]
        pairs = [halves(pair, tl.bfloat16).to(DTYPE) for pair in words]
    else:
        codes = _load_lines(lines, line * 32 + row)
        head = _load_head(strips, step, line, row, MATRIX)
        if tl.int8 == DTYPE:
            pairs = _decode_bytes(codes, head, tables, MATRIX)
        else:
            pairs = _decode(codes, head, tables, MATRIX, DTYPE)
    return _operand(pairs, RUN)


@triton.jit
def _e4m3(four, SELECTOR: tl.constexpr, DTYPE: tl.constexpr):
    """Two bytes over 256. Shifted into place they are right but for the exponent's bias."""
    extended = prmt(four, 0, SELECTOR)
    if tl.bfloat16 == DTYPE:
        pair = fma2(extended << 4 & 0x87F087F0, 0x77807780, 0, DTYPE)
    else:
        pair = extended << 7 & 0xBF80BF80
    return _columns(pair, None, None, DTYPE)


@triton.jit
def fp8_operand(
    matrix, strips, first, MATRIX: tl.constexpr, DTYPE: tl.constexpr, STRIDE: tl.constexpr,
    RUN: tl.constexpr,
):  # fmt: skip
    """[warp, 32, 128], over 256: the rows that these strips would have in the other formats."""
    WARPS: tl.constexpr = strips.shape[0]
    # The axes are [4 rows, warp, g, c in each half of the columns, 4 words].
    within = 4 * _axis(8, 2) + _axis(4, 0)
    part, index = origin(strips[None, :, None, None, None], within, MATRIX)
    row = part * MATRIX.rows + tl.minimum(index, MATRIX.rows - 1)
    block = first[None, :, None, None, None] // 128
    if MATRIX.depth % STRIDE != 0:
        block = tl.minimum(block, MATRIX.depth // 128 - 1)
    word = 4 * _axis(8, 3) + _axis(4, 4)
    codes = _load(matrix, tl.uint32, row * (MATRIX.depth // 4) + word + block * 32)
    values = tl.join(_e4m3(codes, 0x9180, DTYPE), _e4m3(codes, 0xB3A2, DTYPE))
    values = values.permute(1, 0, 2, 3, 4, 6, 5).reshape(WARPS, 32, 128)
    return operand_order(values, 16, RUN)


@triton.jit
def token_operand(
    row, first, WIDTH: tl.constexpr, OWNED: tl.constexpr, BK: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """[warp, BK, 8]: eight copies of the row, from each warp's column `first`."""
    WARPS: tl.constexpr = first.shape[0]
    VECTOR: tl.constexpr = min(OWNED, 8)
    LOADS: tl.constexpr = BK // (4 * VECTOR)
    start = VECTOR * _axis(LOADS, 0)
    start = start // OWNED * (4 * OWNED) + start % OWNED + first[None, :, None, None, None]
    columns = start + OWNED * _axis(4, 3) + _axis(VECTOR, 4)
    flat = tl.max_contiguous(tl.multiple_of(columns.reshape(columns.numel), VECTOR), VECTOR)
    values = tl.load(row + flat, flat < WIDTH, 0.0).reshape(columns.shape)
    values = values.broadcast_to(LOADS, WARPS, 8, 4, VECTOR)
    values = values.reshape(LOADS, WARPS, 8, 4, VECTOR // RUN, RUN)
    return values.permute(1, 0, 4, 3, 5, 2).reshape(WARPS, BK, 8)


@triton.jit
def row_stride(rows, WIDTH: tl.constexpr):
    return WIDTH + FACTOR_BYTES if rows.dtype.element_ty == tl.int8 else WIDTH
