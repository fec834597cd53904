"""Attention as a gather followed by torch, in float32."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moekit.kernels.sparse_kv._selection import Selection

Gather = Callable[[Selection, Sequence[Tensor]], None]

# Queries are taken a few at a time, so that memory is bounded and their keys stay in the cache.
_CHUNK_ELEMENTS = 1 << 21


def attend(q: Tensor, selection: Selection, scale: float, gather: Gather) -> Tensor:
    out = q.new_empty((*q.shape[:3], selection.rank))
    per_query = selection.kv_heads * selection.rows_per_head * q.shape[3]
    step = max(1, _CHUNK_ELEMENTS // per_query)
    batch_step = max(1, step // selection.queries)
    # Made once, because touching fresh memory costs as much as the arithmetic.
    rows = min(selection.rows, step * selection.kv_heads * selection.rows_per_head)
    k, v = q.new_empty((rows, q.shape[3])), q.new_empty((rows, selection.rank))
    keys, positions = torch.empty_like(k, dtype=torch.float32), selection.topk.new_empty(rows)
    offsets = torch.arange(-selection.queries, 0, device=q.device)
    own_positions = selection.seq_lens[:, None] + offsets
    with torch.autocast(q.device.type, enabled=False):
        for first_sequence in range(0, selection.batch, batch_step):
            sequences = slice(first_sequence, first_sequence + batch_step)
            for first_query in range(0, selection.queries, step):
                chunk = (sequences, slice(first_query, first_query + step))
                part = dataclasses.replace(
                    selection,
                    topk=selection.topk[chunk],
                    num_blocks=selection.num_blocks[chunk],
                    block_table=selection.block_table[sequences],
                    seq_lens=selection.seq_lens[sequences],
                )
                used, lengths = slice(part.rows), torch.empty_like(part.num_blocks)
                gather(part, (k[used], v[used], lengths, positions[used]))
                hidden = _hidden(positions[used], own_positions[chunk], selection.kv_heads)
                scaled = q[chunk].float() * scale
                out[chunk] = _attend_rows(scaled, keys[used].copy_(k[used]), hidden, selection.rank)
    return out


def _hidden(positions: Tensor, own_positions: Tensor, kv_heads: int) -> Tensor:
    """Marks holes, repeats and later tokens, as `[B, S, kv_heads, rows]`."""
    ordered, order = positions.view(*own_positions.shape, kv_heads, -1).sort(stable=True)
    is_first = ordered.diff(prepend=torch.full_like(ordered[..., :1], -1)) > 0
    seen = is_first & (ordered <= own_positions[..., None, None])
    return ~torch.empty_like(seen).scatter_(-1, order, seen)


def _attend_rows(q: Tensor, keys: Tensor, hidden: Tensor, rank: int) -> Tensor:
    # A later token may hold anything, and a weight of zero does not silence a NaN.
    keys = keys.index_fill_(0, hidden.flatten().nonzero()[:, 0], 0.0).unflatten(0, hidden.shape)
    scores = q.unflatten(2, (hidden.shape[2], -1)) @ keys.mT
    weights = scores.masked_fill_(hidden[..., None, :], -torch.inf).softmax(-1)
    weights.masked_fill_(hidden.all(-1)[..., None, None], 0.0)
    return (weights @ keys[..., :rank]).flatten(2, 3)
