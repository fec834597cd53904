"""Runs a decoder on a rectangular batch and on transformers' cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit.kernels.cpu_attention import KvCache
from moekit.kernels.decoder import Decoder, Tokens
from moekit.kernels.models.native import _cache


class Batch(NamedTuple):
    """`x` is `[batch, tokens, hidden]`. `mask` is `[batch, past + tokens]`, false for padding."""

    x: Tensor
    cos: Tensor
    sin: Tensor
    mask: Tensor | None


def computed_rows(mask: Tensor | None, tokens: int) -> Tensor | None:
    """The flat indices of the tokens that are not padding, or None for all.

    A sequence's last token always counts, since `generate` reads its logits even if it is masked.
    """
    if mask is None or tokens == 1:
        return None
    computed = mask[:, -tokens:].clone()
    computed[:, -1] = True
    return None if computed.all() else computed.flatten().nonzero()[:, 0]


def flat_rows(tensor: Tensor, rows: Tensor | None) -> Tensor:
    tensor = tensor.flatten(0, 1) if rows is None else tensor.flatten(0, 1)[rows]
    # Between two tokens the caches are cold, and even a conversion that does nothing takes time.
    return (tensor if tensor.dtype is torch.float32 else tensor.float()).contiguous()


def spread_rows(values: Tensor, rows: Tensor | None, batch: int, tokens: int) -> Tensor:
    """Undoes `flat_rows`, with zeros for the padding."""
    if rows is not None:
        values = values.new_zeros(batch * tokens, values.shape[1]).index_copy_(0, rows, values)
    return values.view(batch, tokens, -1)


def run_batch(
    decoder: Decoder,
    batch: Batch,
    layers: Sequence[Any] | None,
    stored: torch.dtype,
    *,
    is_residual: bool,
    kept_logits: int = 0,
) -> Tensor:
    """Returns the logits of each sequence's last `kept_logits` tokens, or with 0 the hidden states.

    `layers` has a cache layer for each attention block; None stands for a call without a cache.
    """
    try:
        return _run(decoder, batch, layers, stored, is_residual, kept_logits)
    except OverflowError:
        # bfloat16 has float32's range, so it takes what float16 cannot.
        for layer in layers or ():
            if isinstance(layer, _cache.PagedLayer):
                layer.release()
        return _run(decoder, batch, layers, torch.bfloat16, is_residual, kept_logits)


def _run(
    decoder: Decoder,
    batch: Batch,
    layers: Sequence[Any] | None,
    stored: torch.dtype,
    is_residual: bool,
    kept: int,
) -> Tensor:
    (sequences, tokens, _), dtype = batch.x.shape, batch.x.dtype
    if layers is None:
        caches = [KvCache(sequences, *shape, stored) for shape in decoder.cache_shapes]
    else:
        pairs = zip(layers, decoder.cache_shapes, strict=True)
        caches = [_cache.page(layer, shape, sequences, dtype, stored) for layer, shape in pairs]
    past = caches[0].length

    rows = computed_rows(batch.mask, tokens)
    indices: Sequence[int] = range(sequences * tokens) if rows is None else rows.tolist()
    cos, sin = (
        flat_rows(t if len(t) == sequences else t.expand(sequences, -1, -1), rows)
        for t in (batch.cos, batch.sin)
    )
    places = [i // tokens for i in indices], [past + i % tokens for i in indices]
    outputs = [n for n, i in enumerate(indices) if i % tokens >= tokens - kept]
    x = flat_rows(batch.x, rows)
    y = x.clone() if is_residual else torch.zeros_like(x)
    try:
        for cache in caches:
            cache.resize(past + tokens)
        logits = decoder.run(
            y if is_residual else x, y, Tokens(*places, cos, sin, batch.mask), caches, outputs
        )
    except BaseException:
        for cache in caches:
            cache.resize(past)
        raise
    for layer in layers or ():
        _cache.finish_step(layer)

    if not kept:
        return spread_rows(y, rows, sequences, tokens).to(dtype)
    if rows is not None:
        rows = rows[outputs]
        rows = rows // tokens * kept + rows % tokens - (tokens - kept)
    logits = spread_rows(logits, rows, sequences, kept)
    return logits if dtype is torch.float32 else logits.to(dtype)
