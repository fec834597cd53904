"""Attention blocks, for a prompt or for one token whose cache stays at a fixed address."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.kernels.decoder.description import GroupedAttention, LatentAttention, Softmax
from moekit.kernels.gpu_decoder import _torch_ops
from moekit.kernels.gpu_decoder._torch_ops import Angles, Pair, TorchOps

_FLASH_HEAD_SIZE = 256


class Prompt(NamedTuple):
    """Sequences of any equal length. Keys and values are `[batch, heads, tokens, size]`.

    Attributes:
        append: Takes the new keys and values and the attention block's number. It returns them
            behind as many of the earlier ones as they can see. None stands for no cache.
        mask: Bool `[batch, earlier and new tokens]`, which is false for padding.
    """

    batch: int
    append: Callable[[Tensor, Tensor, int], Pair] | None = None
    mask: Tensor | None = None


class Slots(NamedTuple):
    """A cache with room for one more token of each sequence. A graph can replay a step on it.

    Attributes:
        buffers: Each block's contiguous keys and values, `[batch, heads, capacity, size]`.
            Latent attention keeps the latent as its keys, and the rotary part as its values.
            Unused positions must hold finite values.
        length: Int64 `[1]` on the device. It is the new token's position, below the capacity.
        mask: Contiguous bool `[batch, capacity]`, which is false for padding.
    """

    buffers: Sequence[Pair]
    length: Tensor
    mask: Tensor

    @property
    def batch(self) -> int:
        return len(self.mask)


def grouped(
    ops: TorchOps,
    op: GroupedAttention,
    x: Tensor,
    angles: Angles,
    cache: Prompt | Slots,
    index: int,
) -> Tensor:
    projections, (kv_heads, size, _, _) = ops.project(x, (op.q, op.k, op.v)), op.cache_shape
    if isinstance(cache, Slots):
        q = ops.place_heads(op, projections, angles, cache.buffers[index], cache.length)
        y = ops.attend(op.softmax, q, cache.buffers[index], cache.length, cache.mask)
    else:
        shape = cache.batch, kv_heads, len(x) // cache.batch, size
        pair = x.new_empty(shape), x.new_empty(shape)
        q = ops.place_heads(op, projections, angles, pair, None)
        y = _attend(op.softmax, q, cache.append(*pair, index) if cache.append else pair, cache.mask)
    if projections[0].numel() > y.numel():
        y = y * projections[0].view(len(x), -1, 2, size)[:, :, 1].sigmoid()
    return ops.project(y.flatten(1), (op.o,))[0]


def latent(
    ops: TorchOps, op: LatentAttention, x: Tensor, angles: Angles, cache: Prompt | Slots, index: int
) -> Tensor:
    heads, rank, size = op.softmax.heads, op.kv_norm.size, op.rotary.size
    q, kv = ops.project(x, (op.q_a, op.kv_a))
    if op.q_norm.size:
        (q,) = ops.project(_torch_ops.normalize(q, op.q_norm).to(x.dtype), (op.q_b,))
    q = q.view(len(x), heads, -1)
    plain = q.shape[-1] - size
    rotary = torch.cat([q[..., plain:], kv[:, None, rank:]], dim=1)
    rotary = _torch_ops.rotate(rotary, op.rotary, angles).to(x.dtype)
    q_rotary, k_rotary = rotary[:, :heads], rotary[:, heads:]
    latents = _torch_ops.normalize(kv[:, None, :rank], op.kv_norm).to(x.dtype)
    expand = _torch_ops.weight_of(op.kv_b).to(x.dtype).unflatten(0, (heads, -1))

    if isinstance(cache, Slots):
        # For one token it is cheaper to move the query to the latent than to expand every key.
        for buffer, new in zip(cache.buffers[index], (latents, k_rotary), strict=True):
            _torch_ops.store(buffer, new, cache.length)
        latents, k_rotary = (buffer[:, 0] for buffer in cache.buffers[index])
        absorbed = (q[..., :plain].transpose(0, 1) @ expand[:, :plain]).transpose(0, 1)
        dots = _torch_ops.float_product(absorbed, latents.mT)
        dots += _torch_ops.float_product(q_rotary, k_rotary.mT)
        seen = _torch_ops.seen_by_next(op.softmax, cache.length, cache.mask)
        weights = _torch_ops.probabilities(op.softmax, dots[:, :, None], seen)[:, :, 0]
        sums = weights.to(x.dtype) @ latents
        y = (sums.transpose(0, 1) @ expand[:, plain:].mT).transpose(0, 1)
    else:
        latents, k_rotary = (
            t.contiguous().view(cache.batch, 1, -1, t.shape[-1]) for t in (latents, k_rotary)
        )
        if cache.append:
            latents, k_rotary = cache.append(latents, k_rotary, index)
        expanded = F.linear(latents[:, 0], expand.flatten(0, 1)).unflatten(2, (heads, -1))
        expanded = expanded.transpose(1, 2)
        keys = torch.cat([expanded[..., :plain], k_rotary.expand(-1, heads, -1, -1)], dim=-1)
        q = torch.cat([q[..., :plain], q_rotary], dim=-1)
        y = _attend(op.softmax, q, (keys, expanded[..., plain:]), cache.mask)
    return ops.project(y.flatten(1), (op.o,))[0]


def _attend(softmax: Softmax, q: Tensor, cache: Pair, mask: Tensor | None) -> Tensor:
    """`q` and the result are `[batch * tokens, heads, size]`, for the cache's last tokens."""
    batch, kv_heads, keys, size = cache[0].shape
    q, value_size = q.unflatten(0, (batch, -1)), cache[1].shape[-1]
    fits = size % 8 == 0 and value_size <= size <= _FLASH_HEAD_SIZE
    if mask is None and fits and _has_flash(q.device, q.dtype):
        return _flash(softmax, q, *cache).flatten(0, 1)

    tokens = q.shape[1]
    seen = torch.ones(1, tokens, keys, dtype=torch.bool, device=q.device).tril_(keys - tokens)
    if softmax.window:
        seen.triu_(keys - tokens - softmax.window + 1)
    if mask is not None:
        seen = seen & mask[:, None, -keys:]
    if softmax.sinks is not None:
        return _torch_ops.attend_by_scores(softmax, q, cache, seen).flatten(0, 1)
    # The kernel that takes a mask does not share key heads.
    k, v = (t.repeat_interleave(softmax.heads // kv_heads, dim=1) for t in cache)
    y = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, seen[:, None], scale=softmax.scale)
    return y.transpose(1, 2).flatten(0, 1)


@functools.cache
def _has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        device.type == "cuda"
        and dtype is not torch.float32
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def _flash(softmax: Softmax, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Unlike the public function, this op has a window, earlier keys, and the sum for sinks."""
    size, value_size = keys.shape[-1], values.shape[-1]
    if value_size < size:
        values = F.pad(values, (0, size - value_size))
    y, log_total, *_ = torch.ops.aten._flash_attention_forward.default(
        q, keys.transpose(1, 2), values.transpose(1, 2), None, None, q.shape[1], keys.shape[2], 0.0,
        True, False, scale=softmax.scale, window_size_left=softmax.window - 1, window_size_right=0,
    )  # fmt: skip
    if softmax.sinks is not None:
        y.mul_((log_total.mT - softmax.sinks).sigmoid()[..., None])
    result: Tensor = y if value_size == size else y[..., :value_size]
    return result
