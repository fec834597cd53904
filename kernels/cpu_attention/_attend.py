"""Attention as a call of its own. A model's step runs the same op inside its job."""

import math

import torch
from torch import Tensor

from moekit.kernels._native import cpu_attention as _native
from moekit.kernels.base.cpu import CpuPool, find_isa, pool_or_default
from moekit.kernels.base.torch.checks import address, check_cpu_tensor, check_integer, check_shape
from moekit.kernels.cpu_attention._cache import KvCache

_INDICES = (torch.int32, torch.int64)


def attend(
    q: Tensor,
    cache: KvCache,
    positions: Tensor,
    sequences: Tensor | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    pool: CpuPool | None = None,
    isa: str | None = None,
) -> Tensor:
    """Causal softmax attention. Returns float32 `[queries, heads, value_dim]`, with no gradient.

    Args:
        q: `[queries, heads, key_dim]`, ordered by sequence and then by position.
        positions: Each query's position. It sees that one and those before it.
        sequences: Each query's sequence; by default the first.
        scale: By default `key_dim ** -0.5`.
        window: How many positions a query sees, its own included; by default all.
        sinks: A logit for each head, which joins the softmax and has no value.
        mask: Bool `[batch, cache.length]`, false for the keys to skip. A query that sees no key
            gives zeros.
    """
    if not isinstance(cache, KvCache):
        raise TypeError(f"cache must be a KvCache, got {type(cache).__name__}")
    kv_heads, key_dim, value_dim, _ = cache.shape
    check_cpu_tensor("q", q)
    if q.ndim != 3 or q.shape[1] % kv_heads or q.shape[2] != key_dim:
        raise ValueError(
            f"q must be [queries, a multiple of {kv_heads} heads, {key_dim}], got {list(q.shape)}"
        )
    if q.requires_grad and torch.is_grad_enabled():
        raise ValueError("attend has no gradient: detach q or use torch.no_grad()")
    count, heads = q.shape[:2]
    scale = key_dim**-0.5 if scale is None else scale
    if not math.isfinite(scale):
        raise ValueError(f"scale must be finite, got {scale}")
    window = 0 if window is None else check_integer("window", window, 1)
    sequences, positions = _checked_places(cache, count, sequences, positions, window)
    if sinks is not None:
        check_cpu_tensor("sinks", sinks)
        check_shape("sinks", sinks, (heads,))
        sinks = sinks.float().contiguous()
    if mask is not None:
        check_cpu_tensor("mask", mask, (torch.bool,))
        check_shape("mask", mask, (cache.batch, cache.length))
        mask = mask.contiguous()
    q = q.float().contiguous()
    out = q.new_empty((count, heads, value_dim))
    runner = pool_or_default(pool).native, find_isa(isa)
    if out.numel():
        _native.attend(
            *(*runner, cache.native, heads, scale, window),
            0 if sinks is None else address("sinks", sinks),
            *(count, address("sequences", sequences), address("positions", positions)),
            0 if mask is None else address("mask", mask),
            *(cache.length, address("q", q), out.data_ptr()),
        )
    return out


def _checked_places(
    cache: KvCache, count: int, sequences: Tensor | None, positions: Tensor, window: int
) -> tuple[Tensor, Tensor]:
    if sequences is None:
        sequences = torch.zeros(count, dtype=torch.int32, device="cpu")
    for name, tensor in (("sequences", sequences), ("positions", positions)):
        check_cpu_tensor(name, tensor, _INDICES)
        check_shape(name, tensor, (count,))
    places = list(zip(sequences.tolist(), positions.tolist(), strict=True))
    if places != sorted(places):
        raise ValueError("the queries must be ordered by sequence, and then by position")
    for sequence, position in places:
        if not 0 <= sequence < cache.batch:
            raise ValueError(f"sequence {sequence} is not in a batch of {cache.batch}")
        earliest = max(position + 1 - window, 0) if window else 0
        if not cache.start <= earliest <= position < cache.length:
            raise ValueError(
                f"the query at position {position} needs keys that the cache lacks: it holds "
                f"positions {cache.start} to {cache.length}"
            )
    return sequences.int().contiguous(), positions.int().contiguous()
