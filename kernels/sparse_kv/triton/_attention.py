"""Fused attention for any GPU, width and block size.

A first kernel lists each query's cache rows. The second follows that list through the cache, for a
tile of heads and a split of the list at a time.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.sparse_kv._selection import Selection
from moekit.kernels.sparse_kv.triton._merge import merge
from moekit.kernels.sparse_kv.triton._rows import cache_rows, slot_blocks

_LIST_ROWS = 128
_MIN_DOT = 16
_MAX_RANK, _MAX_ROPE = 1024, 256
_MAX_SUMS = 32 * 512  # Float32 values that a program keeps in registers.


class Config(NamedTuple):
    heads: int
    rows: int
    warps: int
    stages: int
    splits: int


@triton.jit(do_not_specialize=["queries", "max_pages", "pages"])
def _list_rows(
    topk, num_blocks, block_table, seq_lens, listed, queries, max_pages, pages,
    PAGE_SIZE: tl.constexpr, BLOCK_LEN: tl.constexpr,
    FRONT: tl.constexpr, CHOSEN: tl.constexpr, NEAR: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Writes each selected row's cache row, or -1 for a hole, a later token or a repeat."""
    head_rows: tl.constexpr = (FRONT + CHOSEN + NEAR) * BLOCK_LEN
    head_programs: tl.constexpr = (head_rows + ROWS - 1) // ROWS
    query = (tl.program_id(0) // head_programs).to(tl.int64)
    row = tl.program_id(0) % head_programs * ROWS + tl.arange(0, ROWS)
    slot = row // BLOCK_LEN
    end = tl.load(seq_lens + query // queries) - (queries - 1 - query % queries)
    block = slot_blocks(topk, num_blocks, query, slot, FRONT, CHOSEN, NEAR)
    position = block * BLOCK_LEN + row % BLOCK_LEN
    page_list = block_table + query // queries * max_pages
    source = cache_rows(page_list, position, end, max_pages, pages, PAGE_SIZE)
    for first in range(0, tl.max(slot), 32):
        other = first + tl.arange(0, 32)
        theirs = slot_blocks(topk, num_blocks, query, other, FRONT, CHOSEN, NEAR).to(tl.int32)
        same = (theirs[None, :] == block.to(tl.int32)[:, None]) & (other[None, :] < slot[:, None])
        source = tl.where(tl.max(same.to(tl.int32), axis=1) > 0, -1, source)
    tl.store(listed + query * head_rows + row, source, mask=row < head_rows)


@triton.jit
def _load_rows(starts, real, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    column = tl.arange(0, COLUMNS)[None, :]
    return tl.load(starts[:, None] + column, mask=real[:, None] & (column < WIDTH), other=0.0)


@triton.jit(do_not_specialize=["head_rows", "split_rows", "out_rows"])
def _attend(
    q, kv_cache, rope_cache, listed, out, log_sum,
    latent_stride, rope_stride, head_rows, split_rows, out_rows, scale_log2,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, RANK: tl.constexpr, ROPE: tl.constexpr,
    RANK_COLUMNS: tl.constexpr, ROPE_COLUMNS: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    head_tiles: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    query_head, split = (tl.program_id(0) // head_tiles).to(tl.int64), tl.program_id(1)
    head = tl.program_id(0) % head_tiles * HEADS + tl.arange(0, HEADS)
    out_row, wanted = query_head * GROUP + head, head < GROUP
    q_latent = _load_rows(q + out_row * (RANK + ROPE), wanted, RANK, RANK_COLUMNS)
    q_rope = _load_rows(q + out_row * (RANK + ROPE) + RANK, wanted, ROPE, ROPE_COLUMNS)
    listed += query_head // KV_HEADS * head_rows
    kv_cache += query_head % KV_HEADS * RANK
    rope_cache += query_head % KV_HEADS * ROPE

    exponent = tl.full([HEADS], -3e38, tl.float32)
    total = tl.zeros([HEADS], tl.float32)
    sums = tl.zeros([HEADS, RANK_COLUMNS], tl.float32)
    for first in range(split * split_rows, tl.minimum((split + 1) * split_rows, head_rows), ROWS):
        row = first + tl.arange(0, ROWS)
        source = tl.load(listed + row, mask=row < head_rows, other=-1).to(tl.int64)
        latent = _load_rows(kv_cache + source * latent_stride, source >= 0, RANK, RANK_COLUMNS)
        scores = tl.dot(q_latent, tl.trans(latent))
        if ROPE > 0:
            rope = _load_rows(rope_cache + source * rope_stride, source >= 0, ROPE, ROPE_COLUMNS)
            scores = tl.dot(q_rope, tl.trans(rope), scores)
        scores = tl.where(source[None, :] >= 0, scores * scale_log2, float("-inf"))
        raised = tl.maximum(exponent, tl.max(scores, axis=1))
        rescale, weights = tl.exp2(exponent - raised), tl.exp2(scores - raised[:, None])
        total = total * rescale + tl.sum(weights, axis=1)
        sums = tl.dot(weights.to(latent.dtype), latent, sums * rescale[:, None])
        exponent = raised

    divisor = tl.where(total == 0, 1.0, total)
    out_row += split.to(tl.int64) * out_rows
    column = tl.arange(0, RANK_COLUMNS)[None, :]
    result = (sums / divisor[:, None]).to(out.dtype.element_ty)
    tl.store(out + out_row[:, None] * RANK + column, result, mask=wanted[:, None] & (column < RANK))
    if log_sum is not None:
        logs = tl.where(total == 0, float("-inf"), exponent + tl.log2(divisor))
        tl.store(log_sum + out_row, logs, mask=wanted)


def _padded(size: int) -> int:
    return max(1 << max(size - 1, 0).bit_length(), _MIN_DOT)


@functools.cache
def _limits(device: torch.device) -> tuple[int, int]:
    """The number of multiprocessors, and the bytes of shared memory that a program may have."""
    if device.type == "cuda":
        limits = triton.runtime.driver.active.utils.get_device_properties(device.index)
        return limits["multiprocessor_count"], limits["max_shared_mem"]
    if not triton.knobs.runtime.interpret:
        raise ValueError("the triton back end needs a GPU, or TRITON_INTERPRET=1")
    return 8, 227 * 1024


def _configure(selection: Selection, group: int) -> Config:
    multiprocessors, shared_bytes = _limits(selection.device)
    rank, rope = _padded(selection.rank), _padded(selection.rope)
    heads = min(_padded(group), _MAX_SUMS // rank, 64)
    # With few sums, two programs of four warps share a multiprocessor and hide each other's waits.
    warps, rows, resident = (8, 64, 1) if heads * rank >= _MAX_SUMS else (4, 32, 2)
    # Room for the query, two tiles, and a tile's weights on their way between layouts.
    while rows > _MIN_DOT and (heads + 2 * rows) * (rank + rope) * 2 + 16384 > shared_bytes:
        rows //= 2
    units = selection.batch * selection.queries * selection.kv_heads * math.ceil(group / heads)
    splits = max(1, min(resident * multiprocessors // units, selection.rows_per_head // rows))
    return Config(heads, rows, warps, 2, splits)


def attend(q: Tensor, selection: Selection, scale: float, config: Config | None = None) -> Tensor:
    rank, rope, head_rows = selection.rank, selection.rope, selection.rows_per_head
    if rank > _MAX_RANK or rope > _MAX_ROPE:
        raise ValueError(
            f"fused attention takes rank up to {_MAX_RANK} and rope up to {_MAX_ROPE}, "
            f'got {rank} and {rope}; backend="torch" takes any'
        )
    batch, queries, heads, _ = q.shape
    group, out_rows = heads // selection.kv_heads, batch * queries * heads
    config = config or _configure(selection, group)
    split_rows = math.ceil(head_rows / config.splits / config.rows) * config.rows
    splits = math.ceil(head_rows / split_rows)

    listed = selection.topk.new_empty((batch * queries, head_rows))
    _list_rows[(batch * queries * math.ceil(head_rows / _LIST_ROWS),)](
        selection.topk, selection.num_blocks, selection.block_table, selection.seq_lens, listed,
        queries, selection.max_pages, selection.pages, selection.page_size, selection.block_len,
        selection.front, selection.chosen, selection.near, _LIST_ROWS,
    )  # fmt: skip
    out = partial = q.new_empty((batch, queries, heads, rank))
    log_sum = None
    if splits > 1:
        partial = q.new_empty((splits, out_rows, rank), dtype=torch.float32)
        log_sum = partial.new_empty((splits, out_rows))
    _attend[(batch * queries * selection.kv_heads * math.ceil(group / config.heads), splits)](
        q.contiguous(), selection.kv_cache, selection.rope_cache, listed, partial, log_sum,
        selection.kv_cache.stride(0), selection.rope_cache.stride(0),
        head_rows, split_rows, out_rows, scale * math.log2(math.e),
        selection.kv_heads, group, rank, rope, _padded(rank), _padded(rope),
        config.heads, config.rows, num_warps=config.warps, num_stages=config.stages,
    )  # fmt: skip
    if log_sum is not None:
        merge(partial, log_sum, out)
    return out
