"""Runs a described decoder on tokens, a chunk at a time."""

import bisect
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moekit.kernels._native import decoder as _native
from moekit.kernels.base.cpu import CpuPool, find_isa
from moekit.kernels.cpu_attention import KvCache
from moekit.kernels.cpu_moe import CpuExperts
from moekit.kernels.decoder.description import Block, FeedForward, Head, LatentAttention, Linear

# A chunk's activations take about this much memory. Larger chunks give each expert more tokens.
_CHUNK_BYTES = 256 << 20
_CHUNK_TOKENS = 64, 2048


class Tokens(NamedTuple):
    """Where the tokens stand, in the order of their sequences and then of their positions.

    Attributes:
        sequences, positions: Each token's place in the caches.
        cos, sin: Contiguous float32 `[tokens, at least half the rotary size]`.
        mask: Contiguous bool `[batch, the caches' length]`, which is false for keys to skip.
    """

    sequences: Sequence[int]
    positions: Sequence[int]
    cos: Tensor
    sin: Tensor
    mask: Tensor | None = None


def _floats_per_token(block: Block) -> int:
    op = block.op
    floats = sum(sum(part.shape) for part in vars(op).values() if isinstance(part, Linear))
    if isinstance(op, LatentAttention):
        return floats + 2 * op.softmax.heads * op.cache_shape.key_dim
    if isinstance(op, FeedForward) and isinstance(op.experts, CpuExperts):
        return floats + op.router.top_k * op.experts.intermediate_size
    return floats


def _floats(name: str, tensor: Tensor, *shape: int) -> int:
    """Returns the address."""
    if not (tensor.dtype is torch.float32 and tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError(f"{name} must be a contiguous float32 tensor on the CPU")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    return tensor.data_ptr()


class Decoder:
    """Blocks, and perhaps a head. Each chunk of tokens goes through all of them in one job."""

    def __init__(
        self, hidden: int, blocks: Sequence[Block], pool: CpuPool, head: Head | None = None
    ) -> None:
        self.hidden, self.blocks, self.pool, self.head = hidden, blocks, pool, head or Head()
        self._isa = find_isa().name
        natives = [block.native(hidden) for block in blocks]
        self._native = _native.Decoder(hidden, natives, *self.head.native(hidden))
        attentions = [b.op for b in blocks if not isinstance(b.op, FeedForward)]
        self.cache_shapes = [op.cache_shape for op in attentions]
        self._angles = max((op.rotary.size // 2 for op in attentions), default=0)
        fitting = _CHUNK_BYTES // (4 * max(map(_floats_per_token, blocks), default=hidden))
        self.chunk_tokens = min(max(fitting, _CHUNK_TOKENS[0]), _CHUNK_TOKENS[1])

    def with_head(self, head: Head) -> "Decoder":
        return Decoder(self.hidden, self.blocks, self.pool, head)

    def run(
        self,
        x: Tensor,
        y: Tensor,
        tokens: Tokens | None = None,
        caches: Sequence[KvCache] = (),
        outputs: Sequence[int] = (),
    ) -> Tensor:
        """Has each block read `x` and add to `y`, which are float32 `[tokens, hidden]`.

        Several blocks need `y` to be `x`. Attention blocks need `tokens`, and a cache each that is
        long enough for them. Returns the head's logits for the ascending tokens in `outputs`; a
        head leaves `y` in no useful state. Raises OverflowError if a cache's dtype was too narrow.
        """
        count, vocabulary = x.shape[0], self.head.linear.shape[0]
        x_at, y_at = (_floats(name, t, count, self.hidden) for name, t in (("x", x), ("y", y)))
        if outputs and not 0 <= outputs[0] <= outputs[-1] < count:
            raise ValueError(f"outputs must be from 0 to {count - 1}")
        logits = torch.empty(len(outputs), vocabulary, dtype=torch.float32, device="cpu")
        sequences, positions, mask, cos, sin, angles = self._check(tokens, caches, count)
        natives = [cache.native for cache in caches]
        chunks = -(-count // self.chunk_tokens)
        for chunk in range(chunks):
            begin, end = count * chunk // chunks, count * (chunk + 1) // chunks
            first = bisect.bisect_left(outputs, begin)
            wanted = array(
                "i", [i - begin for i in outputs[first : bisect.bisect_left(outputs, end)]]
            )
            fits = self._native.run(
                self.pool.native,
                self._isa,
                *(address + 4 * begin * self.hidden for address in (x_at, y_at)),
                end - begin,
                *(places.buffer_info()[0] + 4 * begin for places in (sequences, positions)),
                *mask,
                *(address + 4 * begin * angles for address in (cos, sin)),
                angles,
                natives,
                wanted.buffer_info()[0],
                len(wanted),
                logits.data_ptr() + 4 * first * vocabulary,
            )
            if not fits:
                raise OverflowError("a key or a value is too large for its cache's dtype")
        return logits

    def _check(
        self, tokens: Tokens | None, caches: Sequence[KvCache], count: int
    ) -> tuple["array[int]", "array[int]", tuple[int, int], int, int, int]:
        """Returns what native code takes of `tokens`."""
        if [cache.shape for cache in caches] != self.cache_shapes:
            raise ValueError("each attention block needs a cache of its shape")
        if not caches or not count:
            return array("i"), array("i"), (0, 0), 0, 0, 0
        if tokens is None or not len(tokens.sequences) == len(tokens.positions) == count:
            raise ValueError("attention needs a sequence and a position for each token")
        sequences, positions = array("i", tokens.sequences), array("i", tokens.positions)
        batch, length = max(sequences) + 1, max(positions) + 1
        if min(*sequences, *positions) < 0 or any(
            c.batch < batch or c.length < length for c in caches
        ):
            raise ValueError("a token lies outside its cache")
        mask = tokens.mask
        if mask is not None:
            is_plain = mask.dtype is torch.bool and mask.is_cpu and mask.is_contiguous()
            if not is_plain or mask.dim() != 2 or mask.shape[0] < batch or mask.shape[1] < length:
                raise ValueError("mask must be a contiguous bool tensor that covers the tokens")
        angles = max(tokens.cos.shape[-1], self._angles)
        cos, sin = (
            _floats("cos", tokens.cos, count, angles),
            _floats("sin", tokens.sin, count, angles),
        )
        mask_at = (0, 0) if mask is None else (mask.data_ptr(), mask.shape[1])
        return sequences, positions, mask_at, cos, sin, angles
