"""The portable grouped GEMMs. They take any sizes, and weights with any strides.

The row counts are known only on the GPU, so a grid has as many tiles as the worst routing needs
and the spare ones return at once.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def _capped(value, CAP: tl.constexpr):
    """Returns `CAP * tanh(value / CAP)` and its slope. Near 0 only the series is accurate."""
    z = value / CAP
    z2 = z * z
    series = z * (1.0 + z2 * (z2 * (2.0 / 15 - z2 * (17.0 / 315)) - 1.0 / 3))
    tangent = tl.where(z2 < 0.04, series, 2.0 * tl.sigmoid(2.0 * z) - 1.0)
    return CAP * tangent, 1.0 - tangent * tangent


@triton.jit
def _activate(
    gate, up, CURVE: tl.constexpr, SCALE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr, GATE_LIMIT: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr,
):  # fmt: skip
    """Returns a gated `formats.Activation`, and its derivatives by the gate and by up."""
    if GATE_LIMIT > 0:
        gate_clamped = gate > GATE_LIMIT
        gate = tl.where(gate_clamped, GATE_LIMIT, gate)
    if LIMIT > 0:
        up_clamped = tl.abs(up) > LIMIT
        up = tl.where(up_clamped, tl.where(up < 0, -LIMIT, LIMIT), up)
    if UP_CAP > 0:
        up, up_slope = _capped(up, UP_CAP)
    if UP_OFFSET != 0:
        up += UP_OFFSET
    z = SCALE * gate
    if CUBIC != 0:
        z *= 1.0 + CUBIC * gate * gate
    if CURVE == "kNormalCdf":
        curve = 0.5 + 0.5 * tl.erf(z * 0.70710678)
        slope = SCALE * 0.39894228 * tl.exp(-0.5 * z * z)
    else:
        curve = tl.sigmoid(z)
        slope = SCALE * curve * (1.0 - curve)
    if CUBIC != 0:
        slope *= 1.0 + 3 * CUBIC * gate * gate
    if GATE_CAP > 0:
        gate, gate_slope = _capped(gate, GATE_CAP)
        by_gate = (gate_slope * curve + gate * slope) * up
    else:
        by_gate = (curve + gate * slope) * up
    by_up = gate * curve
    value = by_up * up
    if UP_CAP > 0:
        by_up *= up_slope
    if GATE_LIMIT > 0:
        by_gate = tl.where(gate_clamped, 0.0, by_gate)
    if LIMIT > 0:
        by_up = tl.where(up_clamped, 0.0, by_up)
    return value, by_gate, by_up


@triton.jit
def _find_tile(
    offsets, experts, N: tl.constexpr, BINS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
):
    """Returns this program's expert, its first row, the expert's end and the index along N."""
    n_tiles: tl.constexpr = (N + BN - 1) // BN
    bins = tl.arange(0, BINS)
    starts = tl.load(offsets + bins, bins < experts, 0)
    ends = tl.load(offsets + bins + 1, bins < experts, 0)
    heights = (ends - starts + BM - 1) // BM
    bounds = tl.cumsum(heights, 0) * n_tiles
    expert = tl.sum((bounds <= tl.program_id(0)).to(tl.int32))
    mine = bins == expert
    height = tl.maximum(tl.sum(tl.where(mine, heights, 0)), 1)
    index = tl.program_id(0) - tl.sum(tl.where(mine, bounds - heights * n_tiles, 0))
    first = tl.sum(tl.where(mine, starts, 0)) + index % height * BM
    return expert.to(tl.int64), first, tl.sum(tl.where(mine, ends, 0)), index // height


@triton.jit
def _product(left, right, stride, DEPTH: tl.constexpr, BK: tl.constexpr):
    """Multiplies the rows that start at pointers `left` by the columns that start at `right`."""
    steps = tl.arange(0, BK)
    left = left[:, None] + steps[None, :]
    right = right[None, :] + steps[:, None] * stride
    sums = tl.zeros((left.shape[0], right.shape[1]), tl.float32)
    for depth in range(0, DEPTH, BK):
        if DEPTH % BK == 0:
            a, b = tl.load(left), tl.load(right)
        else:
            inside = steps < DEPTH - depth
            a, b = tl.load(left, inside[None, :], 0.0), tl.load(right, inside[:, None], 0.0)
        sums = tl.dot(a, b, sums, input_precision="ieee")
        left += BK
        right += BK * stride
    return sums


@triton.jit
def _wrapped(columns, N: tl.constexpr, BN: tl.constexpr):
    """Columns past the edge repeat real ones, so that the main loop needs no mask."""
    if N % BN != 0:
        columns = columns % N
    return columns


@triton.jit
def up_kernel(
    x, gate_up, bias, tokens, offsets, hidden, pre, experts, stride_e, stride_n, stride_k,
    H: tl.constexpr, N: tl.constexpr, CURVE: tl.constexpr, SCALE: tl.constexpr,
    CUBIC: tl.constexpr, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr,
    GATE_LIMIT: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr,
    BINS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    expert, first, end, n = _find_tile(offsets, experts, N, BINS, BM, BN)
    if expert >= experts:
        return
    rows = (first + tl.arange(0, BM)).to(tl.int64)
    columns = n * BN + tl.arange(0, BN)
    sources = _wrapped(columns, N, BN)
    steps = tl.arange(0, BK)
    left = x + tl.load(tokens + rows, rows < end, 0).to(tl.int64)[:, None] * H + steps[None, :]
    right = gate_up + expert * stride_e + sources[None, :] * stride_n + steps[:, None] * stride_k
    gate, up = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for depth in range(0, H, BK):
        if H % BK == 0:
            a, b, c = tl.load(left), tl.load(right), tl.load(right + N * stride_n)
        else:
            inside = steps < H - depth
            a, b = tl.load(left, inside[None, :], 0.0), tl.load(right, inside[:, None], 0.0)
            c = tl.load(right + N * stride_n, inside[:, None], 0.0)
        gate = tl.dot(a, b, gate, input_precision="ieee")
        up = tl.dot(a, c, up, input_precision="ieee")
        left += BK
        right += BK * stride_k
    if bias is not None:
        gate += tl.load(bias + expert * 2 * N + sources)[None, :]
        up += tl.load(bias + expert * 2 * N + N + sources)[None, :]
    real = (rows < end)[:, None] & (columns < N)[None, :]
    if pre is not None:
        tl.store(pre + rows[:, None] * 2 * N + columns[None, :], gate, real)
        tl.store(pre + rows[:, None] * 2 * N + N + columns[None, :], up, real)
    value, _, _ = _activate(
        gate, up, CURVE, SCALE, CUBIC, LIMIT, UP_OFFSET, GATE_LIMIT, GATE_CAP, UP_CAP
    )
    tl.store(hidden + rows[:, None] * N + columns[None, :], value, real)


@triton.jit
def project_kernel(
    inputs, weights, bias, offsets, result, experts, stride_e, stride_n, stride_k,
    DEPTH: tl.constexpr, N: tl.constexpr,
    BINS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    expert, first, end, n = _find_tile(offsets, experts, N, BINS, BM, BN)
    if expert >= experts:
        return
    rows = (first + tl.arange(0, BM)).to(tl.int64)
    columns = n * BN + tl.arange(0, BN)
    sources = _wrapped(columns, N, BN)
    left = inputs + tl.minimum(rows, end - 1) * DEPTH
    sums = _product(left, weights + expert * stride_e + sources * stride_n, stride_k, DEPTH, BK)
    if bias is not None:
        sums += tl.load(bias + expert * N + sources)[None, :]
    real = (rows < end)[:, None] & (columns < N)[None, :]
    tl.store(result + rows[:, None] * N + columns[None, :], sums, real)


@triton.jit
def activation_grad_kernel(
    dy, down, pre, weights, order, tokens, offsets, d_pre, weighted, partial_dots,
    experts, stride_e, stride_k, stride_n,
    H: tl.constexpr, N: tl.constexpr, CURVE: tl.constexpr, SCALE: tl.constexpr,
    CUBIC: tl.constexpr, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr,
    GATE_LIMIT: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr,
    BINS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    expert, first, end, n = _find_tile(offsets, experts, N, BINS, BM, BN)
    if expert >= experts:
        return
    rows = (first + tl.arange(0, BM)).to(tl.int64)
    columns = n * BN + tl.arange(0, BN)
    left = dy + tl.load(tokens + rows, rows < end, 0).to(tl.int64) * H
    right = down + expert * stride_e + _wrapped(columns, N, BN) * stride_n
    d_hidden = _product(left, right, stride_k, H, BK)

    real = (rows < end)[:, None] & (columns < N)[None, :]
    at = rows[:, None] * 2 * N + columns[None, :]
    gate = tl.load(pre + at, real, 0.0).to(tl.float32)
    up = tl.load(pre + at + N, real, 0.0).to(tl.float32)
    value, by_gate, by_up = _activate(
        gate, up, CURVE, SCALE, CUBIC, LIMIT, UP_OFFSET, GATE_LIMIT, GATE_CAP, UP_CAP
    )
    slots = tl.load(order + rows, rows < end, 0).to(tl.int64)
    scale = tl.load(weights + slots).to(tl.float32)[:, None]
    tl.store(partial_dots + slots * tl.cdiv(N, BN) + n, tl.sum(d_hidden * value, 1), rows < end)
    tl.store(weighted + rows[:, None] * N + columns[None, :], scale * value, real)
    tl.store(d_pre + at, scale * d_hidden * by_gate, real)
    tl.store(d_pre + at + N, scale * d_hidden * by_up, real)


@triton.jit
def weight_grad_kernel(
    by_token, by_row, tokens, offsets, result,
    M: tl.constexpr, N: tl.constexpr, TRANSPOSE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    m_tiles: tl.constexpr = (M + BM - 1) // BM
    n_tiles: tl.constexpr = (N + BN - 1) // BN
    tile = tl.program_id(0)
    expert = (tile // (m_tiles * n_tiles)).to(tl.int64)
    ms = tile // n_tiles % m_tiles * BM + tl.arange(0, BM)
    ns = tile % n_tiles * BN + tl.arange(0, BN)
    start, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    sums = tl.zeros((BM, BN), tl.float32)
    for first in range(start, end, BK):
        rows = (first + tl.arange(0, BK)).to(tl.int64)
        real = rows < end
        sources = tl.load(tokens + rows, real, 0).to(tl.int64)
        a = tl.load(
            by_token + sources[None, :] * M + ms[:, None], real[None, :] & (ms < M)[:, None], 0.0
        )
        b = tl.load(
            by_row + rows[:, None] * N + ns[None, :], real[:, None] & (ns < N)[None, :], 0.0
        )
        sums = tl.dot(a, b, sums, input_precision="ieee")
    at = ns[None, :] * M + ms[:, None] if TRANSPOSE else ms[:, None] * N + ns[None, :]
    tl.store(result + expert * M * N + at, sums, (ms < M)[:, None] & (ns < N)[None, :])
