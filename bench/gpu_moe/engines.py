"""The implementations that --quant_mode times, and the weights that they share."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from moekit.bench.harness.groups import grouped_experts
from moekit.bench.harness.runner import Unavailable
from moekit.bench.harness.schema import OURS
from moekit.bench.harness.workload import LayerWeights
from moekit.bench.peers import deep_gemm, marlin, vllm_triton
from moekit.bench.peers.gpu_engine import GpuEngine, Source, Variant
from moekit.bench.shapes import Shape
from moekit.kernels import CpuExperts, GpuExperts, moe_experts
from moekit.kernels.formats import FP8, WEIGHT_FORMATS
from moekit.kernels.formats.group4 import MATRIX_TYPES

PLAIN = "bf16"  # Unquantised weights, in --dtype.
FORMATS = (PLAIN, FP8, *(name for name in WEIGHT_FORMATS if name != PLAIN))
# Packing every expert of a large layer would take minutes, and speed does not depend on the values.
_DISTINCT_EXPERTS = 3

_BACKENDS = {OURS: None, **{f"{OURS}_{name}": name for name in ("hopper", "cuda", "triton")}}


class _Peer(NamedTuple):
    engine: Callable[[Source, str, Path | None], GpuEngine]
    formats: Collection[str]


_PEERS = {
    "vllm": _Peer(vllm_triton.Vllm, (PLAIN, FP8)),
    "deep_gemm": _Peer(deep_gemm.DeepGemm, (FP8,)),
    "marlin": _Peer(marlin.Marlin, marlin.TYPES),
}
IMPLEMENTATIONS = (*_BACKENDS, *_PEERS)


def computes(name: str, format: str) -> bool:
    if name in _PEERS:
        return format in _PEERS[name].formats
    return format != PLAIN or _BACKENDS[name] in (None, "triton")


@functools.lru_cache(maxsize=1)
def _distinct(shape: Shape) -> LayerWeights:
    count = min(shape.num_experts, _DISTINCT_EXPERTS)
    return LayerWeights.synthetic(dataclasses.replace(shape, num_experts=count))


def _packed(shape: Shape, format: str) -> tuple[CpuExperts, tuple[Tensor, Tensor]]:
    """The distinct experts in one of the CPU's formats, and their dequantised weights."""
    distinct = _distinct(shape)
    triples = grouped_experts(distinct, format) if format in MATRIX_TYPES else distinct.experts()
    layer = CpuExperts.from_experts(triples, len(triples), format)
    return layer, _dequantize(layer, len(triples))


def _dequantize(layer: CpuExperts | GpuExperts, count: int) -> tuple[Tensor, Tensor]:
    gate, up, down = map(torch.stack, zip(*map(layer.dequantize, range(count)), strict=True))
    return torch.cat([gate, up], 1), down


class Engines:
    """Makes the engines of one format. Their weights live as long as this does."""

    def __init__(self, shape: Shape, format: str, dtype: torch.dtype, device: torch.device) -> None:
        self._format, self._device = format, device
        tables = _distinct(shape).map_rows(lambda rows: rows.to(device, dtype))
        self._source = Source(shape, *tables.fused_copy())

    def make(self, name: str, vllm: Path | None) -> GpuEngine:
        if name in _PEERS:
            if self._device.type == "cpu":
                raise Unavailable("needs a GPU")
            return _PEERS[name].engine(self._source, self._format, vllm)
        if self._format == PLAIN:
            return _Plain(self._source, _BACKENDS[name])
        return _Quantized(*self._layer, _BACKENDS[name])

    @functools.cached_property
    def _layer(self) -> tuple[GpuExperts, tuple[Tensor, Tensor]]:
        source, count = self._source, len(self._source.down)
        experts = [expert % count for expert in range(source.shape.num_experts)]
        if self._format == FP8:
            gate, up = source.gate_up.chunk(2, 1)
            layer = GpuExperts.from_weights(
                gate, up, source.down, FP8, expert_map=experts, device=self._device
            )
            return layer, _dequantize(layer, count)
        packed, (gate_up, down) = _packed(source.shape, self._format)
        buffers = (source.repeat(torch.cat(nodes, 1).to(self._device)) for nodes in packed.memory())
        layer = GpuExperts.from_buffers(packed, *buffers, experts=experts)
        return layer, (gate_up.to(self._device), down.to(self._device))


class _Plain(GpuEngine):
    def __init__(self, source: Source, backend: str | None) -> None:
        if backend and source.down.is_cpu:
            raise Unavailable("needs a GPU")
        self._matrices, self._backend = source.plain, backend
        self.dequantized = source.gate_up, source.down
        self.expert_bytes = source.expert_bytes

    def variants(self, x: Tensor, ids: Tensor, weights: Tensor) -> Iterator[Variant]:
        arguments = x, *self._matrices, ids, weights
        yield Variant({}, functools.partial(moe_experts, *arguments, backend=self._backend))


class _Quantized(GpuEngine):
    def __init__(
        self, layer: GpuExperts, dequantized: tuple[Tensor, Tensor], backend: str | None
    ) -> None:
        self._layer, self._backend, self.dequantized = layer, backend, dequantized
        self.expert_bytes = layer.nbytes // layer.num_experts

    def variants(self, x: Tensor, ids: Tensor, weights: Tensor) -> Iterator[Variant]:
        try:
            y = (layer := self._layer.with_backend(self._backend))(x, ids, weights)
        except ValueError as error:
            if self._backend is None and x.is_cuda:  # Some back end must take every call.
                raise
            raise Unavailable(str(error)) from error
        yield Variant({}, functools.partial(layer, x, ids, weights, out=y), (y,))
