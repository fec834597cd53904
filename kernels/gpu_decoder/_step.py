"""Runs a described decoder's blocks and head, without a sync."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moekit.kernels.decoder.description import Attention, Block, FeedForward, GroupedAttention, Head
from moekit.kernels.formats.gating import activate
from moekit.kernels.gpu_decoder import _attention
from moekit.kernels.gpu_decoder._attention import Prompt, Slots
from moekit.kernels.gpu_decoder._torch_ops import Angles, TorchOps


def run_block(
    ops: TorchOps,
    op: Attention | FeedForward,
    x: Tensor,
    angles: Sequence[Tensor],
    cache: Prompt | Slots,
    index: int,
) -> list[Tensor]:
    """Returns the terms of the result for `[tokens, hidden]`. `index` counts attention blocks."""
    if isinstance(op, FeedForward):
        return _feed_forward(ops, op, x)
    if isinstance(op, GroupedAttention):
        return [_attention.grouped(ops, op, x, Angles(*angles), cache, index)]
    return [_attention.latent(ops, op, x, Angles(*angles), cache, index)]


def _feed_forward(ops: TorchOps, op: FeedForward, x: Tensor) -> list[Tensor]:
    linears = op.router.logits, op.gate, op.up, op.shared_gate
    present = [linear for linear in linears if linear.weight is not None]
    projected, terms = ops.project(x, present, in_float32=op.router.logits), []
    if op.experts is not None:
        terms.append(op.experts(x, *ops.route(op.router, projected.pop(0))))
    if projected:
        gate, up, *shared_gate = projected
        (y,) = ops.project(activate(gate, up, op.activation), (op.down,))
        terms.append(y.mul_(shared_gate[0].sigmoid()) if shared_gate else y)
    return terms


class GpuDecoder:
    """Blocks and a head, whose weights are tensors on one device. They are read in place."""

    def __init__(self, hidden: int, blocks: Sequence[Block], head: Head, ops: TorchOps) -> None:
        for block in blocks:
            block.check(hidden)
        head.check(hidden)
        self.hidden, self.blocks, self.head, self.ops = hidden, blocks, head, ops
        attentions = [block.op for block in blocks if not isinstance(block.op, FeedForward)]
        self.windows = [op.softmax.window for op in attentions]
        self._angles = max((op.rotary.size // 2 for op in attentions), default=0)
        # The heads and the size of each block's keys, and of its values.
        self.cache_shapes = [
            ((1, value), (1, key - value)) if is_latent else ((heads, key), (heads, value))
            for heads, key, value, is_latent in (op.cache_shape for op in attentions)
        ]

    def hidden_states(self, x: Tensor, cos: Tensor, sin: Tensor, cache: Prompt | Slots) -> Tensor:
        """Runs the blocks and the head's norm.

        `x` is `[batch, tokens, hidden]`, and the angles are `[batch or 1, tokens, at least half the
        rotary size]`.
        """
        self._check(x, cos, sin, cache)
        ops, (batch, tokens, hidden) = self.ops, x.shape
        angles = [
            t.float().expand(batch, tokens, -1).flatten(0, 1).contiguous() for t in (cos, sin)
        ]
        stream = x.new_empty(x.shape, dtype=torch.float32).copy_(x).view(-1, hidden)
        terms: list[Tensor] = []
        multiplier, index = 1.0, 0
        for block in self.blocks:
            normed = ops.add_norm(stream, terms, multiplier, block.norm)
            terms = run_block(ops, block.op, normed, angles, cache, index)
            multiplier = block.multiplier
            index += not isinstance(block.op, FeedForward)
        return ops.add_norm(stream, terms, multiplier, self.head.norm).view(x.shape)

    def logits(self, hidden_states: Tensor) -> Tensor:
        (logits,) = self.ops.project(hidden_states.flatten(0, 1).contiguous(), (self.head.linear,))
        logits = logits.view(*hidden_states.shape[:2], -1)
        return logits if self.head.scale == 1 else logits.mul_(self.head.scale)

    def _check(self, x: Tensor, cos: Tensor, sin: Tensor, cache: Prompt | Slots) -> None:
        """The kernels take addresses, and trust these sizes."""
        if x.dim() != 3 or (len(x), x.shape[2]) != (cache.batch, self.hidden):
            raise ValueError(f"x must be [{cache.batch}, tokens, {self.hidden}], got {[*x.shape]}")
        if cos.shape != sin.shape or cos.shape[-1] < self._angles:
            raise ValueError(f"each token needs at least {self._angles} cosines and sines")
        if isinstance(cache, Slots):
            batch, capacity = cache.mask.shape
            wanted = [(batch, h, capacity, size) for pair in self.cache_shapes for h, size in pair]
            if x.shape[1] != 1 or [t.shape for pair in cache.buffers for t in pair] != wanted:
                raise ValueError(
                    "the cache does not have the shape that the model's attention needs"
                )
