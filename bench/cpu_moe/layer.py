"""moekit's own layer, behind the interface that the peers have."""

import contextlib
import copy
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from moekit.bench.harness import display
from moekit.bench.harness.groups import grouped_experts
from moekit.bench.harness.workload import Batch
from moekit.bench.peers.engine import Call, Engine, Setup, poisoned_like
from moekit.kernels.cpu_moe import CpuExperts, CpuPool, Tiling
from moekit.kernels.formats.group4 import MATRIX_TYPES


class Layer(Engine):
    isa: str

    def __init__(
        self, setup: Setup, pool: CpuPool, isa: str | None, max_len: int, tiles: Mapping[str, int]
    ) -> None:
        shape = setup.layers[0].shape
        # Checkpoints bring these, so making them is no part of the time to pack.
        sources = set(setup.layers) if setup.format in MATRIX_TYPES else ()
        groups = {source: grouped_experts(source, setup.format) for source in sources}
        start = time.perf_counter()
        self.layers = [
            CpuExperts.from_experts(
                groups.get(source) or source.experts(),
                shape.num_experts,
                setup.format,
                pool=pool,
                isa=isa,
                max_len=max_len,
            )
            for source in display.progress(setup.layers, f"packing {setup.format}")
        ]
        self.pack_seconds = (time.perf_counter() - start) / len(self.layers)
        self.pack_rate = 2 * shape.num_experts * shape.weights_per_expert / self.pack_seconds
        self.threads = [pool.threads]
        self.isa = self.layers[0].isa
        self.expert_nbytes = self.layers[0].nbytes / shape.num_experts
        self.tolerance = setup.tolerance(setup.format)
        self.tiling = dataclasses.replace(self.layers[0].tiling, **tiles)

    def with_tiling(self, tiling: Tiling) -> "Layer":
        """Another engine on the same packed weights."""
        other = copy.copy(self)
        other.tiling = tiling
        return other

    def prepare(self, layer: int, batch: Batch, threads: int) -> Call:
        experts = self.layers[layer]
        out = poisoned_like(batch.x)
        return functools.partial(experts, batch.x, batch.ids, batch.weights, out=out)

    @contextlib.contextmanager
    def turn(self, threads: int) -> Iterator[None]:
        for layer in self.layers:
            layer.tiling = self.tiling
        yield

    def dequantized(self, layer: int) -> Callable[[int], Sequence[torch.Tensor]]:
        return self.layers[layer].dequantize

    def details(self, threads: int) -> dict[str, Any]:
        with self.turn(threads):
            tiling = self.layers[0].resolved_tiling
        return {
            "tiling": dataclasses.asdict(tiling),
            "packed_bytes": self.layers[0].nbytes,
            "scratch_bytes": max(layer.scratch_nbytes for layer in self.layers),
            "pack_seconds": self.pack_seconds,
            "pack_GBs_per_thread": self.pack_rate / threads / 1e9,
        }
