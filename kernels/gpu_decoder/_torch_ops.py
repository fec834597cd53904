"""The step's operations in torch, for any device, type and size. Tokens are rows of a matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.kernels.decoder.description import (
    GroupedAttention,
    Linear,
    Norm,
    Rotary,
    Router,
    Softmax,
)

Pair = tuple[Tensor, Tensor]
# Attention that forms its scores keeps about this many at once.
_SCORES = 1 << 26


class Angles(NamedTuple):
    """Contiguous float32 `[tokens, at least half the rotary size]`."""

    cos: Tensor
    sin: Tensor


def weight_of(linear: Linear) -> Tensor:
    assert isinstance(linear.weight, Tensor)
    return linear.weight


def normalize(x: Tensor, norm: Norm) -> Tensor:
    """In float32, over each run of `norm.size` values."""
    if norm.weight is None:
        return x.float()
    weight = norm.weight.float() + norm.weight_offset if norm.weight_offset else norm.weight.float()
    rows = x.float().reshape(-1, norm.size)
    return F.rms_norm(rows, (norm.size,), weight, norm.epsilon).view(x.shape)


def rotate(x: Tensor, rotary: Rotary, angles: Angles) -> Tensor:
    """`x` is `[tokens, heads, size]`. Interleaved pairs come out as halves, as in transformers."""
    size, half = rotary.size, rotary.size // 2
    cos, sin = (values[:, None, :half] for values in angles)
    is_pairs = rotary.is_interleaved
    a, b = (x[..., 0:size:2], x[..., 1:size:2]) if is_pairs else (x[..., :half], x[..., half:size])
    return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., size:]], dim=-1)


def store(buffer: Tensor, heads: Tensor, length: Tensor | None) -> None:
    """Fills `[batch, heads, capacity, size]`, or position `length` of it, from rows of heads."""
    heads = heads.unflatten(0, (len(buffer), -1)).transpose(1, 2)
    if length is None:
        buffer.copy_(heads)
    else:
        buffer.index_copy_(2, length, heads.to(buffer.dtype))


def float_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in float32, for two matrices or two stacks of them."""
    if a.is_cuda and a.dtype is b.dtype is not torch.float32:
        return (torch.mm if a.dim() == 2 else torch.bmm)(a, b, out_dtype=torch.float32)
    return a.float() @ b.float()


def seen_by_next(softmax: Softmax, length: Tensor, mask: Tensor) -> Tensor:
    """`[batch, 1, capacity]`: the keys that the token at `length` sees."""
    distance = length - torch.arange(mask.shape[1], device=mask.device)
    return (mask & (distance >= 0) & (distance < (softmax.window or mask.shape[1])))[:, None]


def probabilities(softmax: Softmax, dots: Tensor, seen: Tensor) -> Tensor:
    """`dots` is `[batch, heads, queries, keys]`, and `seen` lacks the heads."""
    scores = (dots * softmax.scale).masked_fill_(~seen[:, None], torch.finfo(dots.dtype).min)
    if softmax.sinks is None:
        return scores.softmax(-1)
    sinks = softmax.sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]


def attend_by_scores(softmax: Softmax, q: Tensor, cache: Pair, seen: Tensor) -> Tensor:
    """`q` and the result are `[batch, queries, heads, size]`."""
    (batch, _, heads, size), (keys, values) = q.shape, (t.flatten(0, 1) for t in cache)
    count, results = keys.shape[1], []
    chunk = max(_SCORES // (batch * heads * count), 1)
    for some, their_keys in zip(q.split(chunk, 1), seen.split(chunk, 1), strict=True):
        dots = float_product(some.transpose(1, 2).reshape(len(keys), -1, size), keys.mT)
        weights = probabilities(softmax, dots.view(batch, heads, -1, count), their_keys)
        sums = weights.to(q.dtype).reshape(dots.shape) @ values
        results.append(sums.view(batch, heads, -1, values.shape[-1]).transpose(1, 2))
    return torch.cat(results, dim=1)


class TorchOps:
    """`dtype` is that of the activations. The residual stream and the norms are in float32."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def add_norm(
        self, stream: Tensor, addends: Sequence[Tensor], multiplier: float, norm: Norm
    ) -> Tensor:
        """Adds up to two scaled branches to the stream, in place, and returns its norm."""
        for addend in addends:
            stream.add_(addend, alpha=multiplier)
        return normalize(stream, norm).to(self.dtype)

    def project(
        self, x: Tensor, linears: Sequence[Linear], in_float32: Linear | None = None
    ) -> list[Tensor]:
        """`in_float32` names one of the layers, whose result is then not rounded."""
        results = []
        for linear in linears:
            if linear is in_float32:
                y = float_product(x, weight_of(linear).T)
                results.append(y if linear.bias is None else y.add_(linear.bias))
            elif (weight := weight_of(linear)).dtype is x.dtype:
                results.append(F.linear(x, weight, linear.bias))
            else:
                bias = None if linear.bias is None else linear.bias.to(x.dtype)
                results.append(F.linear(x, weight.to(x.dtype), bias))
        return results

    def place_heads(
        self,
        op: GroupedAttention,
        projections: Sequence[Tensor],
        angles: Angles,
        cache: Pair,
        length: Tensor | None,
    ) -> Tensor:
        """Stores keys and values with `store`, and returns queries `[tokens, heads, size]`."""
        size = cache[0].shape[-1]
        q = projections[0].unflatten(1, (op.softmax.heads, -1))[..., :size]
        k, v = (projection.unflatten(1, (-1, size)) for projection in projections[1:])
        q, k = normalize(q, op.q_norm), normalize(k, op.k_norm)
        if op.clip:
            q, k, v = (values.clamp(-op.clip, op.clip) for values in (q, k, v))
        store(cache[0], rotate(k, op.rotary, angles), length)
        store(cache[1], v, length)
        return rotate(q, op.rotary, angles).to(self.dtype)

    def attend(
        self, softmax: Softmax, q: Tensor, cache: Pair, length: Tensor, mask: Tensor
    ) -> Tensor:
        """For each sequence's token at `length`. `q` and the result are `[batch, heads, size]`."""
        seen = seen_by_next(softmax, length, mask)
        return attend_by_scores(softmax, q[:, None], cache, seen)[:, 0]

    def route(self, router: Router, logits: Tensor) -> Pair:
        """Returns int64 ids and float32 weights."""
        scores = logits.sigmoid() if router.uses_sigmoid else logits.softmax(-1)
        bias = router.selection_bias
        # Softmax keeps the order of the logits, which tell apart even those whose scores are zero.
        ranked = scores if router.uses_sigmoid else logits
        ranked = ranked if bias is None else ranked + bias
        if router.kept_groups < router.groups:
            groups = (scores if bias is None else scores + bias).unflatten(1, (router.groups, -1))
            totals = groups.topk(2).values.sum(-1)
            kept = totals.topk(router.kept_groups).indices
            penalty = torch.full_like(totals, -torch.inf).scatter_(1, kept, 0)
            ranked = (ranked.view_as(groups) + penalty[..., None]).flatten(1)
        ids = ranked.topk(router.top_k).indices
        weights = scores.gather(1, ids)
        if router.normalizes:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return ids, weights if router.scale == 1 else weights * router.scale
