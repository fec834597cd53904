"""Decides, before any weight is read, what a model will take of the GPU and of the host."""

import contextlib
import dataclasses
import gc
import sys
from collections.abc import Sequence
from typing import Any, Self

import torch

from moekit._machine import available_on_gpu, require_memory, size
from moekit.kernels.base.torch.checks import check_integer
from moekit.kernels.models import graph, offload
from moekit.kernels.models._cache_size import cached_values, setting
from moekit.kernels.models._outline import Outline
from moekit.kernels.models._placement import layer_counts, place

Placement = list[list[int]]  # Each layer's GPU experts.

_DEFAULT_CONTEXT = 8192
# What "auto" leaves free for cuBLAS, for kernels that load at first use, and for the allocator.
_MARGIN_BYTES = 768 * 2**20
# On the CPU a prompt runs in chunks, and a token's activations take about this many hidden states.
_CHUNK_TOKENS, _HIDDEN_STATES = 2048, 16


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `load_model` that its memory depends on."""

    format: str | None
    dense_format: str | None
    dtype: torch.dtype
    device: torch.device
    gpu_experts: Any = 0
    routing_counts: Any = None
    context: int | None = None
    stream_experts: float | str = "auto"

    @property
    def is_auto(self) -> bool:
        return isinstance(self.gpu_experts, str) and self.gpu_experts == "auto"

    @property
    def tokens(self) -> int:
        if self.context is None:
            return _DEFAULT_CONTEXT if self.is_auto else 0
        return check_integer("context", self.context, 1)


@dataclasses.dataclass(frozen=True)
class Sizes:
    """In bytes. `on_gpu` and `on_cpu` give one expert of each layer, on that side."""

    request: Request
    dense: int
    context: int  # The cache, and the working memory of a prompt.
    experts: Sequence[int]  # How many each layer has.
    on_gpu: Sequence[int]
    on_cpu: Sequence[int]
    cache: int = 0  # On the CPU, the cache alone.

    @classmethod
    def of(cls, outline: Outline, request: Request) -> Self:
        config, tokens, dtype = outline.skeleton.config, request.tokens, request.dtype
        is_cpu, cache = request.device.type == "cpu", 0
        if is_cpu:
            value_bytes = 2 if outline.dense_format or request.dense_format else dtype.itemsize
            cache = cached_values(config, tokens) * value_bytes
            state_bytes = 4 * setting(config, "hidden_size")
            context = cache + min(tokens, _CHUNK_TOKENS) * _HIDDEN_STATES * state_bytes
        else:
            context = graph.reserved_bytes(config, dtype, tokens) if tokens else 0
        dense = outline.dense_bytes(request.dense_format, dtype, is_cpu).held
        counts = [geometry.num_experts for geometry in outline.geometries]
        on_gpu, on_cpu = outline.expert_bytes(request.format, dtype)
        return cls(request, dense, context, counts, on_gpu, on_cpu, cache)

    def left_on_cpu(self, placement: Placement) -> list[int]:
        return [count - len(chosen) for count, chosen in zip(self.experts, placement, strict=True)]

    def gpu_parts(self, placement: Placement) -> dict[str, int]:
        left = zip(self.on_cpu, self.left_on_cpu(placement), strict=True)
        streams = self.request.stream_experts != 0
        buffers = [offload.buffer_bytes(nbytes, n) for nbytes, n in left if n and streams]
        return {
            "experts": sum(b * len(e) for b, e in zip(self.on_gpu, placement, strict=True)),
            **self._beside_experts(),
            "streaming the CPU's experts": max(buffers, default=0),
        }

    def host_parts(self, placement: Placement) -> dict[str, int]:
        left = zip(self.on_cpu, self.left_on_cpu(placement), strict=True)
        rest = self._beside_experts() if self.request.device.type == "cpu" else {}
        return {"experts": sum(nbytes * count for nbytes, count in left), **rest}

    def _beside_experts(self) -> dict[str, int]:
        context = f"a context of {self.request.tokens} tokens"
        return {"other weights": self.dense, context: self.context}


def plan(outline: Outline, request: Request, announce: bool = True) -> Placement:
    """Places the experts as asked, or raises MemoryError with the sizes."""
    sizes, counts = Sizes.of(outline, request), request.routing_counts
    shape = len(sizes.experts), min(sizes.experts)
    placement = [] if request.is_auto else place(request.gpu_experts, counts, *shape)
    if request.device.type == "cpu" and (request.is_auto or any(placement)):
        raise ValueError('gpu_experts needs device="cuda"')
    if request.is_auto:
        placement = fill(sizes, layer_counts(counts, *shape))
    require_room(sizes, placement, mapped=outline.packed)
    if request.is_auto and announce:
        print(describe(sizes, placement), file=sys.stderr)
    return placement


def fill(sizes: Sizes, counts: torch.Tensor) -> Placement:
    """As many experts as fit, those with the most `counts` for their size first.

    Equal counts fill one layer after another, since a whole layer needs no trip to the CPU.
    """
    layers, room = len(sizes.on_gpu), available_on_gpu(sizes.request.device) - _MARGIN_BYTES
    everything = [list(range(count)) for count in sizes.experts]
    if sum(sizes.gpu_parts(everything).values()) <= room:
        return everything
    room -= sum(sizes.gpu_parts([[]] * layers).values())
    nbytes = torch.tensor(sizes.on_gpu, device="cpu").repeat_interleave(counts.shape[1])
    order = (counts.flatten().double() / nbytes).argsort(descending=True, stable=True)
    chosen = torch.zeros_like(nbytes, dtype=torch.bool)
    chosen[order[nbytes[order].cumsum(0) <= room]] = True
    return [row.nonzero().flatten().tolist() for row in chosen.view(layers, -1)]


def require_room(sizes: Sizes, placement: Placement, mapped: bool) -> None:
    """Raises MemoryError with the sizes. `mapped` experts can be read from their files in place."""
    with contextlib.suppress(MemoryError):
        return _require_free(sizes, placement, mapped)
    gc.collect()  # A deleted CPU model has reference cycles, and keeps its memory until this.
    return _require_free(sizes, placement, mapped)


def _require_free(sizes: Sizes, placement: Placement, mapped: bool) -> None:
    if (device := sizes.request.device).type != "cpu":
        parts = sizes.gpu_parts(placement)
        advice = 'gpu_experts="auto" places as many experts as fit' if any(placement) else ""
        require_memory(sum(parts.values()), f"the model ({_listed(parts)})", device, advice=advice)
    parts = sizes.host_parts(placement) | ({"experts": 0} if mapped else {})
    advice = (
        "`moekit info MODEL` lists the other formats, and a folder from `moekit pack` need not fit"
    )
    require_memory(sum(parts.values()), f"the model ({_listed(parts)})", advice=advice)


def describe(sizes: Sizes, placement: Placement) -> str:
    parts, whole = sizes.gpu_parts(placement), sizes.left_on_cpu(placement).count(0)
    return (
        f"moekit: {sum(map(len, placement))} of {sum(sizes.experts)} experts go to "
        f"the GPU, with {whole} of {len(placement)} layers whole.\n"
        f"  GPU: {size(sum(parts.values()))} of {size(available_on_gpu(sizes.request.device))} "
        f"free ({_listed(parts)})\n"
        f"  CPU: {size(sizes.host_parts(placement)['experts'])} for experts"
    )


def _listed(parts: dict[str, int]) -> str:
    return ", ".join(f"{size(nbytes)} for {name}" for name, nbytes in parts.items() if nbytes)
