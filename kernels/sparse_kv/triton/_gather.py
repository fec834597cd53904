"""select_kv on a GPU: one launch that reads each row once and writes it to both results."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.sparse_kv._selection import Selection
from moekit.kernels.sparse_kv.triton._rows import cache_rows, slot_blocks

_MAX_COLUMNS = tl.constexpr(512)
_PROGRAM_ELEMENTS = 2048  # Of the latent part.


@triton.jit(do_not_specialize=["all_queries", "queries", "max_pages", "pages"])
def _gather(
    topk, num_blocks, kv_cache, rope_cache, block_table, seq_lens, k, v, lengths, positions,
    latent_stride, rope_stride, all_queries, queries, max_pages, pages,
    PAGE_SIZE: tl.constexpr, BLOCK_LEN: tl.constexpr, KV_HEADS: tl.constexpr,
    FRONT: tl.constexpr, CHOSEN: tl.constexpr, NEAR: tl.constexpr,
    RANK: tl.constexpr, ROPE: tl.constexpr, RANK_COLUMNS: tl.constexpr, ROPE_COLUMNS: tl.constexpr,
    RUN: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    head_rows: tl.constexpr = (FRONT + CHOSEN + NEAR) * BLOCK_LEN
    head_programs: tl.constexpr = (head_rows + ROWS - 1) // ROWS
    program = tl.program_id(0)
    # The first programs count a query's rows each, which needs neither atomics nor zeroing.
    counts = program < all_queries
    query_head = (program - all_queries) // head_programs
    query = tl.where(counts, program, query_head // KV_HEADS)
    page_list = block_table + (query // queries).to(tl.int64) * max_pages
    end = tl.load(seq_lens + query // queries)
    query = query.to(tl.int64)
    if counts:
        real_rows = tl.zeros([256], tl.int32)
        for start in range(0, head_rows // RUN, 256):
            run = (start + tl.arange(0, 256)) * RUN
            blocks = slot_blocks(topk, num_blocks, query, run // BLOCK_LEN, FRONT, CHOSEN, NEAR)
            tokens = blocks * BLOCK_LEN + run % BLOCK_LEN
            found = cache_rows(page_list, tokens, end, max_pages, pages, PAGE_SIZE)
            real_rows += tl.where(found >= 0, tl.minimum(end - tokens, RUN), 0).to(tl.int32)
        tl.store(lengths + query, tl.sum(real_rows))
    else:
        # The page can be looked up only once the block is known, so the table is read ahead.
        ahead = tl.arange(0, 32) * 32
        tl.load(page_list + ahead, mask=ahead < max_pages, volatile=True)

        first = (program - all_queries) % head_programs * ROWS
        row = first + tl.arange(0, ROWS)[:, None]
        leader = first if RUN % ROWS == 0 else row  # One look-up serves all rows of a run.
        block = slot_blocks(topk, num_blocks, query, leader // BLOCK_LEN, FRONT, CHOSEN, NEAR)
        position = block * BLOCK_LEN + leader % BLOCK_LEN
        source = cache_rows(page_list, position, end, max_pages, pages, PAGE_SIZE).to(tl.int64)
        position += row - leader
        real, wanted = (source >= 0) & (position < end), row < head_rows
        source += row - leader

        head, target = query_head % KV_HEADS, query_head.to(tl.int64) * head_rows + row
        latent = kv_cache + source * latent_stride + head * RANK
        rope = rope_cache + source * rope_stride + head * ROPE
        key, value = k + target * (RANK + ROPE), v + target * RANK
        for left in tl.static_range(0, max(RANK, ROPE), _MAX_COLUMNS):
            column = left + tl.arange(0, RANK_COLUMNS)[None, :]
            rope_column = left + tl.arange(0, ROPE_COLUMNS)[None, :]
            in_latent, in_rope = column < RANK, rope_column < ROPE
            latents = tl.load(latent + column, real & in_latent, 0.0)
            ropes = tl.load(rope + rope_column, real & in_rope, 0.0)
            tl.store(value + column, latents, wanted & in_latent)
            tl.store(key + column, latents, wanted & in_latent)
            tl.store(key + RANK + rope_column, ropes, wanted & in_rope)
        if positions is not None:
            tl.store(positions + target, tl.where(real, position, -1).to(tl.int32), mask=wanted)


def _columns(width: int) -> int:
    return min(1 << max(width - 1, 0).bit_length(), _MAX_COLUMNS.value)


def gather(
    selection: Selection,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    positions: Tensor | None = None,
) -> None:
    if selection.rows == 0:
        lengths.zero_()
        return
    rank_columns, rope_columns = _columns(selection.rank), _columns(selection.rope)
    rows = _PROGRAM_ELEMENTS // max(rank_columns, rope_columns, 32)
    all_queries = selection.batch * selection.queries
    programs = all_queries * (1 + selection.kv_heads * -(-selection.rows_per_head // rows))
    _gather[(programs,)](
        *selection.tensors(), k, v, lengths, positions,
        selection.kv_cache.stride(0), selection.rope_cache.stride(0),
        all_queries, selection.queries, selection.max_pages, selection.pages,
        selection.page_size, selection.block_len, selection.kv_heads,
        selection.front, selection.chosen, selection.near,
        selection.rank, selection.rope, rank_columns, rope_columns,
        selection.run_rows, rows,
    )  # fmt: skip
