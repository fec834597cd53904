"""NumPy references. They take arrays or torch tensors, with the kernels' arguments."""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from moekit.golden.arrays import Array, to_dtype, to_float64, to_numpy
from moekit.golden.compare import Tolerance


class Gathered(NamedTuple):
    k: Array
    v: Array
    lengths: Array
    positions: Array


def slot_blocks(topk: Any, num_blocks: Any, *, front: int, near: int) -> Array:
    """Returns `[B, S, n]`: the block in each slot, or -1 if the slot is empty."""
    visible = to_numpy(num_blocks).astype(np.int64)[..., None]
    first = np.broadcast_to(np.arange(front), (*visible.shape[:2], front))
    last = visible + np.arange(-near, 0)
    blocks = np.concatenate([first, to_numpy(topk), np.where(last < front, -1, last)], axis=-1)
    return np.where((blocks >= 0) & (blocks < visible), blocks, -1)


def locate(
    blocks: Array, block_table: Any, seq_lens: Any, *, pages: int, page_size: int, block_len: int
) -> tuple[Array, Array]:
    """Returns each selected row's token position and cache row, `[B, S, n * block_len]` each.

    Both are -1 for a hole.
    """
    batch, queries, slots = blocks.shape
    positions = blocks[..., None] * block_len + np.arange(block_len)
    positions = positions.reshape(batch, queries, slots * block_len)
    # Whatever lies beyond the table lands in one more column of padding.
    table = np.pad(to_numpy(block_table).astype(np.int64), ((0, 0), (0, 1)), constant_values=-1)
    entries = np.clip(positions // page_size, 0, table.shape[1] - 1)
    page = table[np.arange(batch)[:, None, None], entries]
    real = (positions >= 0) & (positions < to_numpy(seq_lens)[:, None, None])
    real &= (page >= 0) & (page < pages)
    rows = page * page_size + positions % page_size
    return np.where(real, positions, -1), np.where(real, rows, -1)


def _by_head(cache: Any, heads: int) -> Array:
    array = to_numpy(cache)
    return array.reshape(array.shape[0], heads, array.shape[1] // heads)


def select_kv(
    topk: Any,
    num_blocks: Any,
    kv_cache: Any,
    rope_cache: Any,
    block_table: Any,
    seq_lens: Any,
    *,
    page_size: int,
    block_len: int,
    front: int,
    near: int,
    num_kv_heads: int = 1,
) -> Gathered:
    """Copies the selected rows, ordered by sequence, query, head, slot and row."""
    latent, rope = _by_head(kv_cache, num_kv_heads), _by_head(rope_cache, num_kv_heads)
    blocks = slot_blocks(topk, num_blocks, front=front, near=near)
    sizes = {"pages": len(latent) // page_size, "page_size": page_size, "block_len": block_len}
    positions, rows = locate(blocks, block_table, seq_lens, **sizes)
    lengths = (rows >= 0).sum(axis=-1, dtype=np.int32)

    positions, rows, head = (
        array.ravel()
        for array in np.broadcast_arrays(
            positions[:, :, None], rows[:, :, None], np.arange(num_kv_heads)[:, None]
        )
    )
    real, rank = rows >= 0, latent.shape[2]
    k = np.zeros((len(rows), rank + rope.shape[2]), latent.dtype)
    k[real, :rank] = latent[rows[real], head[real]]
    k[real, rank:] = rope[rows[real], head[real]]
    return Gathered(k, k[:, :rank].copy(), lengths, positions.astype(np.int32))


def selected_attention(
    q: Any,
    topk: Any,
    num_blocks: Any,
    kv_cache: Any,
    rope_cache: Any,
    block_table: Any,
    seq_lens: Any,
    *,
    page_size: int,
    block_len: int,
    front: int,
    near: int,
    scale: float | None = None,
    num_kv_heads: int = 1,
) -> Array:
    """Attends, in float64, to each distinct selected token that is not later than the query."""
    latent, rope = _by_head(kv_cache, num_kv_heads), _by_head(rope_cache, num_kv_heads)
    blocks = slot_blocks(topk, num_blocks, front=front, near=near)
    sizes = {"pages": len(latent) // page_size, "page_size": page_size, "block_len": block_len}
    positions, rows = locate(blocks, block_table, seq_lens, **sizes)
    batch, queries, heads, width = q.shape
    scaled = to_float64(q) * (width**-0.5 if scale is None else scale)
    scaled = scaled.reshape(batch, queries, num_kv_heads, heads // num_kv_heads, width)
    own_positions = to_numpy(seq_lens)[:, None] + np.arange(-queries, 0)

    out = np.zeros((batch, queries, heads, latent.shape[2]))
    for query in np.ndindex(batch, queries):
        tokens, first = np.unique(positions[query], return_index=True)
        seen = rows[query][first[(tokens >= 0) & (tokens <= own_positions[query])]]
        if len(seen):
            keys = to_float64(np.concatenate([latent[seen], rope[seen]], axis=-1))
            scores = scaled[query] @ keys.transpose(1, 2, 0)
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            weights /= weights.sum(axis=-1, keepdims=True)
            values = keys[..., : latent.shape[2]].transpose(1, 0, 2)
            out[query] = (weights @ values).reshape(out.shape[2:])
    return out


def attention_tolerance(dtype: Any, *, rank: int = 512, rounded_score: float = 0.0) -> Tolerance:
    """The limits for a kernel that rounds the softmax weights and the result to `dtype`.

    A rounding errs by at most eps / 2, and by eps / sqrt(12) RMS at the bottom of a binade. The row
    limit is twice the RMS of the two roundings together. A row of under 64 elements can cancel to
    nearly nothing, so it gets the element limit and is sized by the whole tensor.

    Code that also rounds its scores to `dtype` passes their size as `rounded_score`: a score's
    absolute error becomes its weight's relative one.
    """
    row = 2 * math.sqrt((2 + rounded_score**2) / 12) * float(ml_dtypes.finfo(to_dtype(dtype)).eps)
    return Tolerance(row, 4 * row) if rank >= 64 else Tolerance(4 * row, 4 * row, floor=1.0)


def choose_blocks(scores: Any, num_blocks: Any, count: int, *, front: int, near: int) -> Array:
    """Returns the best `count` blocks that are visible and not forced, padded with -1."""
    values, visible = to_float64(scores), to_numpy(num_blocks)
    values = np.where(np.isnan(values), -np.inf, values)
    topk = np.full((*visible.shape, count), -1, np.int32)
    for query in np.ndindex(visible.shape):
        candidates = values[query][front : max(int(visible[query]) - near, 0)]
        best = front + np.argsort(-candidates, kind="stable")[:count]
        topk[query][: len(best)] = best
    return topk
