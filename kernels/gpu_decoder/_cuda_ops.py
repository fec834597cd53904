"""The step's operations as CUDA kernels. Each leaves the sizes and types that it lacks to torch."""

import functools
import math
from array import array
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from moekit.kernels.base.cuda.library import Library, address, fields
from moekit.kernels.decoder.description import GroupedAttention, Linear, Norm, Router, Softmax
from moekit.kernels.formats import DTYPE_CODES
from moekit.kernels.gpu_decoder._torch_ops import Angles, Pair, TorchOps, weight_of

# The kernels' limits.
_MAX_TOKENS, _MAX_HIDDEN, _MAX_HEAD_SIZE, _MAX_EXPERTS, _MAX_TOP_K = 16, 8192, 128, 4096, 32
_MAX_SPLITS, _HEADS_PER_BLOCK = 32, 8

# fmt: off
LIBRARY = Library(
    Path(__file__).parent / "libgpu_decoder.so",
    probe=fields(ints="arch"),
    project=fields("x products", ints="dtype count tokens columns"),
    add_norm=fields("stream first second weight out", ints="dtype tokens hidden",
        floats="multiplier epsilon weight_offset"),
    place_heads=fields("q k v q_weight k_weight cos sin length queries keys values",
        ints="dtype batch tokens heads kv_heads size capacity q_stride q_norm_size k_norm_size "
            "rotary_size is_interleaved angles",
        floats="q_epsilon k_epsilon q_offset k_offset clip"),
    attend=fields("queries keys values sinks length mask partial out",
        ints="dtype batch heads kv_heads size capacity window splits", floats="scale"),
    route=fields("logits selection_bias ids weights",
        ints="tokens experts top_k uses_sigmoid normalizes groups kept_groups", floats="scale"),
)
# fmt: on


@functools.cache
def ops_for(device: torch.device, dtype: torch.dtype) -> TorchOps:
    """The fastest operations that run there."""
    if device.type != "cuda" or dtype is torch.float32:
        return TorchOps(dtype)
    if LIBRARY.declines(lambda: LIBRARY.query("probe", device.index)):
        return TorchOps(dtype)
    return CudaOps(dtype, device.index)


class CudaOps(TorchOps):
    def __init__(self, dtype: torch.dtype, device: int) -> None:
        super().__init__(dtype)
        self._device, self._code = device, DTYPE_CODES[dtype]
        self._multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count

    def _can_read(self, *tensors: Tensor | None) -> bool:
        return all(
            t is None or (t.dtype is self.dtype and t.is_contiguous() and t.data_ptr() % 16 == 0)
            for t in tensors
        )

    def add_norm(
        self, stream: Tensor, addends: Sequence[Tensor], multiplier: float, norm: Norm
    ) -> Tensor:
        tokens, hidden = stream.shape
        fits = norm.size == hidden <= _MAX_HIDDEN and hidden % 4 == 0
        if not (fits and self._can_read(norm.weight, *addends)):
            return super().add_norm(stream, addends, multiplier, norm)
        first, second = [*addends, None, None][:2]
        out = torch.empty_like(stream, dtype=self.dtype)
        LIBRARY.call(
            "add_norm", self._device, stream=stream.data_ptr(), first=address(first),
            second=address(second), weight=address(norm.weight), out=out.data_ptr(),
            dtype=self._code, tokens=tokens, hidden=hidden, multiplier=multiplier,
            epsilon=norm.epsilon, weight_offset=norm.weight_offset,
        )  # fmt: skip
        return out

    def project(
        self, x: Tensor, linears: Sequence[Linear], in_float32: Linear | None = None
    ) -> list[Tensor]:
        tokens, columns = x.shape
        if tokens > _MAX_TOKENS or columns % 8:
            return super().project(x, linears, in_float32)
        if not all(self._can_read(x, weight_of(linear), linear.bias) for linear in linears):
            return super().project(x, linears, in_float32)
        results, products = [], array("q")
        for linear in linears:
            rows, is_float32 = linear.shape[0], linear is in_float32
            out = x.new_empty(tokens, rows, dtype=torch.float32 if is_float32 else self.dtype)
            products.extend(
                [*map(address, (weight_of(linear), linear.bias, out)), rows, is_float32]
            )
            results.append(out)
        LIBRARY.call(
            "project", self._device, x=x.data_ptr(), products=products.buffer_info()[0],
            dtype=self._code, count=len(linears), tokens=tokens, columns=columns,
        )  # fmt: skip
        return results

    def place_heads(
        self,
        op: GroupedAttention,
        projections: Sequence[Tensor],
        angles: Angles,
        cache: Pair,
        length: Tensor | None,
    ) -> Tensor:
        q_norm, k_norm = op.q_norm, op.k_norm
        if not self._can_read(q_norm.weight, k_norm.weight, *cache):
            return super().place_heads(op, projections, angles, cache, length)
        (q, k, v), (batch, kv_heads, capacity, size) = projections, cache[0].shape
        (tokens, width), heads = q.shape, op.softmax.heads
        queries = q.new_empty(tokens, heads, size)
        LIBRARY.call(
            "place_heads", self._device, q=q.data_ptr(), k=k.data_ptr(), v=v.data_ptr(),
            q_weight=address(q_norm.weight), k_weight=address(k_norm.weight),
            cos=angles.cos.data_ptr(), sin=angles.sin.data_ptr(), length=address(length),
            queries=queries.data_ptr(), keys=cache[0].data_ptr(), values=cache[1].data_ptr(),
            dtype=self._code, batch=batch, tokens=tokens // batch, heads=heads, kv_heads=kv_heads,
            size=size, capacity=capacity, q_stride=width // heads, q_norm_size=q_norm.size,
            k_norm_size=k_norm.size, rotary_size=op.rotary.size,
            is_interleaved=op.rotary.is_interleaved, angles=angles.cos.shape[1],
            q_epsilon=q_norm.epsilon, k_epsilon=k_norm.epsilon, q_offset=q_norm.weight_offset,
            k_offset=k_norm.weight_offset, clip=op.clip or math.inf,
        )  # fmt: skip
        return queries

    def attend(
        self, softmax: Softmax, q: Tensor, cache: Pair, length: Tensor, mask: Tensor
    ) -> Tensor:
        batch, kv_heads, capacity, size = cache[0].shape
        fits = size % 8 == 0 and size <= _MAX_HEAD_SIZE and cache[1].shape == cache[0].shape
        fits = fits and q.shape == (batch, softmax.heads, size) and softmax.heads % kv_heads == 0
        if not fits or not self._can_read(q, *cache, softmax.sinks):
            return super().attend(softmax, q, cache, length, mask)
        blocks = batch * kv_heads * math.ceil(softmax.heads / kv_heads / _HEADS_PER_BLOCK)
        splits = min(max(self._multiprocessors // blocks, 1), _MAX_SPLITS)
        partial = q.new_empty(batch, softmax.heads, splits, size + 2, dtype=torch.float32)
        out = torch.empty_like(q)
        LIBRARY.call(
            "attend", self._device, queries=q.data_ptr(), keys=cache[0].data_ptr(),
            values=cache[1].data_ptr(), sinks=address(softmax.sinks), length=length.data_ptr(),
            mask=mask.data_ptr(), partial=partial.data_ptr(), out=out.data_ptr(), dtype=self._code,
            batch=batch, heads=softmax.heads, kv_heads=kv_heads, size=size, capacity=capacity,
            window=softmax.window, splits=splits, scale=softmax.scale,
        )  # fmt: skip
        return out

    def route(self, router: Router, logits: Tensor) -> Pair:
        (tokens, experts), top_k = logits.shape, router.top_k
        if experts > _MAX_EXPERTS or top_k > _MAX_TOP_K:
            return super().route(router, logits)
        bias = None if router.selection_bias is None else router.selection_bias.float().contiguous()
        ids = logits.new_empty(tokens, top_k, dtype=torch.int64)
        weights = logits.new_empty(tokens, top_k)
        LIBRARY.call(
            "route", self._device, logits=logits.data_ptr(), selection_bias=address(bias),
            ids=ids.data_ptr(), weights=weights.data_ptr(), tokens=tokens, experts=experts,
            top_k=top_k, uses_sigmoid=router.uses_sigmoid, normalizes=router.normalizes,
            groups=router.groups, kept_groups=router.kept_groups, scale=router.scale,
        )  # fmt: skip
        return ids, weights
