"""Attention as a gather followed by torch, in float32. It is the CPU's path."""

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
                out[chunk] = _attend_chunk(q[chunk], part, own_positions[chunk], scale, gather)
    return out


def _attend_chunk(
    q: Tensor, selection: Selection, own_positions: Tensor, scale: float, gather: Gather
) -> Tensor:
    batch, queries, heads, width = q.shape
    k, v = q.new_empty((selection.rows, width)), q.new_empty((selection.rows, selection.rank))
    positions = selection.topk.new_empty(selection.rows)
    gather(selection, (k, v, torch.empty_like(selection.num_blocks), positions))

    by_head = (batch, queries, selection.kv_heads, -1)
    ordered, order = positions.view(by_head).sort()
    is_first = ordered.diff(prepend=torch.full_like(ordered[..., :1], -1)) > 0
    seen = is_first & (ordered <= own_positions[..., None, None])
    hidden = ~torch.empty_like(seen).scatter_(-1, order, seen)

    # A later token may hold anything, and a weight of zero does not silence a NaN.
    keys = k.view(*by_head, width).float().masked_fill_(hidden[..., None], 0.0)
    scores = (q.float() * scale).reshape(*by_head, width) @ keys.mT
    weights = scores.masked_fill_(hidden[..., None, :], -torch.inf).softmax(-1)
    weights.masked_fill_(hidden.all(-1)[..., None, None], 0.0)
    return (weights @ keys[..., : selection.rank]).view(batch, queries, heads, -1)
