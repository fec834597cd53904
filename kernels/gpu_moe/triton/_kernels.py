"""The portable grouped GEMMs. They take any sizes, and weights with any strides.

The row counts are known only on the GPU, so a grid has as many tiles as the worst routing needs
and the spare ones return at once.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from moekit.kernels.gpu_moe.triton.activation import activate


@triton.jit
def _arrays(table, slots):
    """The order, tokens and offsets of a `Routing`."""
    slots = tl.cast(slots, tl.int64)
    return table, table + 2 * slots, table + 3 * slots


@triton.jit
def _find_tile(
    offsets, experts, N: tl.constexpr, BINS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
):
    """Returns this program's expert, its rows, the expert's end, the index along N, its columns."""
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
    rows, n = (first + tl.arange(0, BM)).to(tl.int64), index // height
    return expert.to(tl.int64), rows, tl.sum(tl.where(mine, ends, 0)), n, n * BN + tl.arange(0, BN)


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


@triton.jit(do_not_specialize=["slots"])
def up_kernel(
    x, gate_up, bias, hidden, pre, table, slots, experts, stride_e, stride_n, stride_k,
    H: tl.constexpr, N: tl.constexpr, FORM: tl.constexpr,
    BINS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    _, tokens, offsets = _arrays(table, slots)
    expert, rows, end, _, columns = _find_tile(offsets, experts, N, BINS, BM, BN)
    if expert >= experts:
        return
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
    value, _, _ = activate(gate, up, FORM)
    tl.store(hidden + rows[:, None] * N + columns[None, :], value, real)


@triton.jit(do_not_specialize=["slots"])
def project_kernel(
    inputs, weights, bias, result, table, slots, experts, stride_e, stride_n, stride_k,
    DEPTH: tl.constexpr, N: tl.constexpr,
    BINS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    _, _, offsets = _arrays(table, slots)
    expert, rows, end, _, columns = _find_tile(offsets, experts, N, BINS, BM, BN)
    if expert >= experts:
        return
    sources = _wrapped(columns, N, BN)
    left = inputs + tl.minimum(rows, end - 1) * DEPTH
    sums = _product(left, weights + expert * stride_e + sources * stride_n, stride_k, DEPTH, BK)
    if bias is not None:
        sums += tl.load(bias + expert * N + sources)[None, :]
    real = (rows < end)[:, None] & (columns < N)[None, :]
    tl.store(result + rows[:, None] * N + columns[None, :], sums, real)


@triton.jit(do_not_specialize=["slots"])
def activation_grad_kernel(
    dy, down, pre, weights, d_pre, weighted, partial_dots, table,
    slots, experts, stride_e, stride_k, stride_n,
    H: tl.constexpr, N: tl.constexpr, FORM: tl.constexpr,
    BINS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    order, tokens, offsets = _arrays(table, slots)
    expert, rows, end, n, columns = _find_tile(offsets, experts, N, BINS, BM, BN)
    if expert >= experts:
        return
    left = dy + tl.load(tokens + rows, rows < end, 0).to(tl.int64) * H
    right = down + expert * stride_e + _wrapped(columns, N, BN) * stride_n
    d_hidden = _product(left, right, stride_k, H, BK)

    real = (rows < end)[:, None] & (columns < N)[None, :]
    at = rows[:, None] * 2 * N + columns[None, :]
    gate = tl.load(pre + at, real, 0.0).to(tl.float32)
    up = tl.load(pre + at + N, real, 0.0).to(tl.float32)
    value, by_gate, by_up = activate(gate, up, FORM)
    slot = tl.load(order + rows, rows < end, 0).to(tl.int64)
    scale = tl.load(weights + slot).to(tl.float32)[:, None]
    tl.store(partial_dots + slot * tl.cdiv(N, BN) + n, tl.sum(d_hidden * value, 1), rows < end)
    tl.store(weighted + rows[:, None] * N + columns[None, :], scale * value, real)
    tl.store(d_pre + at, scale * d_hidden * by_gate, real)
    tl.store(d_pre + at + N, scale * d_hidden * by_up, real)


@triton.jit(do_not_specialize=["slots"])
def weight_grad_kernel(
    by_token, by_row, result, table, slots,
    M: tl.constexpr, N: tl.constexpr, TRANSPOSE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    m_tiles: tl.constexpr = (M + BM - 1) // BM
    n_tiles: tl.constexpr = (N + BN - 1) // BN
    _, tokens, offsets = _arrays(table, slots)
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
