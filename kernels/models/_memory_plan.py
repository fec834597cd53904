"""Decides, before any weight is read, what a model will take of the GPU and of the host."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import torch

from moekit._machine import available_on_gpu, require_memory, size
from moekit.kernels.base.torch.checks import check_integer
from moekit.kernels.models import graph, offload
from moekit.kernels.models._checkpoint import Checkpoint
from moekit.kernels.models._placement import layer_counts, place

Placement = list[list[int]]  # Each layer's GPU experts.

_DEFAULT_CONTEXT = 8192
# What "auto" leaves free for cuBLAS, for kernels that load at first use, and for the allocator.
_MARGIN_BYTES = 768 * 2**20


@dataclasses.dataclass(frozen=True)
class Sizes:
    """In bytes. `on_gpu` and `on_cpu` give one expert of each layer, on that side."""

    dense: int
    context_tokens: int
    context: int  # The cache, and the working memory of a prompt.
    experts: Sequence[int]  # How many each layer has.
    on_gpu: Sequence[int]
    on_cpu: Sequence[int]
    streams: bool = True

    def left_on_cpu(self, placement: Placement) -> list[int]:
        return [count - len(chosen) for count, chosen in zip(self.experts, placement, strict=True)]

    def gpu_parts(self, placement: Placement) -> dict[str, int]:
        left = self.left_on_cpu(placement)
        buffers = (offload.buffer_bytes(b, n) for b, n in zip(self.on_cpu, left, strict=True) if n)
        return {
            "experts": sum(b * len(e) for b, e in zip(self.on_gpu, placement, strict=True)),
            "other weights": self.dense,
            f"a context of {self.context_tokens} tokens": self.context,
            "streaming the CPU's experts": max(buffers, default=0) * self.streams,
        }

    def host_bytes(self, placement: Placement) -> int:
        return sum(b * n for b, n in zip(self.on_cpu, self.left_on_cpu(placement), strict=True))


def plan(
    checkpoint: Checkpoint,
    format: str | None,
    dtype: torch.dtype,
    device: torch.device,
    gpu_experts: Any,
    routing_counts: Any,
    context: int | None,
    streams: bool = True,
) -> Placement:
    """Places the experts as `load_model`'s arguments ask, or raises MemoryError with the sizes."""
    is_auto = isinstance(gpu_experts, str) and gpu_experts == "auto"
    tokens = _DEFAULT_CONTEXT * is_auto if context is None else check_integer("context", context, 1)
    sizes = dataclasses.replace(_sizes(checkpoint, format, dtype, tokens), streams=streams)
    shape = len(sizes.experts), min(sizes.experts)
    placement = [] if is_auto else place(gpu_experts, routing_counts, *shape)
    if device.type == "cpu" and (is_auto or any(placement)):
        raise ValueError('gpu_experts needs device="cuda"')
    if is_auto:
        placement = fill(sizes, layer_counts(routing_counts, *shape), device)
    require_room(sizes, placement, device, mapped=checkpoint.packed)
    if is_auto:
        print(describe(sizes, placement, device), file=sys.stderr)
    return placement


def _sizes(checkpoint: Checkpoint, format: str | None, dtype: torch.dtype, tokens: int) -> Sizes:
    layers, model = checkpoint.layers, checkpoint.skeleton
    matrices = {name for layer in layers for name in layer.geometry.parameters}
    dense = sum(p.numel() for name, p in model.named_parameters() if name not in matrices)
    context = graph.reserved_bytes(model.config, dtype, tokens) if tokens else 0
    counts = [layer.geometry.num_experts for layer in layers]
    on_gpu, on_cpu = zip(*(layer.expert_nbytes(format, dtype) for layer in layers), strict=True)
    return Sizes(dense * dtype.itemsize, tokens, context, counts, on_gpu, on_cpu)


def fill(sizes: Sizes, counts: torch.Tensor, device: torch.device) -> Placement:
    """As many experts as fit, those with the most `counts` for their size first.

    Equal counts fill one layer after another, since a whole layer needs no trip to the CPU.
    """
    layers, room = len(sizes.on_gpu), available_on_gpu(device) - _MARGIN_BYTES
    everything = [list(range(count)) for count in sizes.experts]
    if sum(sizes.gpu_parts(everything).values()) <= room:
        return everything
    room -= sum(sizes.gpu_parts([[]] * layers).values())
    nbytes = torch.tensor(sizes.on_gpu, device="cpu").repeat_interleave(counts.shape[1])
    order = (counts.flatten().double() / nbytes).argsort(descending=True, stable=True)
    chosen = torch.zeros_like(nbytes, dtype=torch.bool)
    chosen[order[nbytes[order].cumsum(0) <= room]] = True
    return [row.nonzero().flatten().tolist() for row in chosen.view(layers, -1)]


def require_room(sizes: Sizes, placement: Placement, device: torch.device, mapped: bool) -> None:
    """Raises MemoryError with the sizes. `mapped` experts can be read from their files in place."""
    if device.type != "cpu":
        parts = sizes.gpu_parts(placement)
        advice = 'gpu_experts="auto" places as many experts as fit' if any(placement) else ""
        require_memory(sum(parts.values()), f"the model ({_listed(parts)})", device, advice=advice)
    if not mapped:
        advice = "a folder from `moekit pack` can be read in place, without being held in memory"
        require_memory(sizes.host_bytes(placement), "keeping the CPU's experts", advice=advice)


def describe(sizes: Sizes, placement: Placement, device: torch.device) -> str:
    parts, whole = sizes.gpu_parts(placement), sizes.left_on_cpu(placement).count(0)
    return (
        f"moekit: {sum(map(len, placement))} of {sum(sizes.experts)} experts go to "
        f"the GPU, with {whole} of {len(placement)} layers whole.\n"
        f"  GPU: {size(sum(parts.values()))} of {size(available_on_gpu(device))} free "
        f"({_listed(parts)})\n"
        f"  CPU: {size(sizes.host_bytes(placement))} for experts"
    )


def _listed(parts: dict[str, int]) -> str:
    return ", ".join(f"{size(nbytes)} for {name}" for name, nbytes in parts.items() if nbytes)
