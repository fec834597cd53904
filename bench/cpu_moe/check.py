"""Checks an engine against the golden reference, at the batch size that will be timed.

A float64 reference of a whole batch would take minutes on a large layer. So a few tokens, whose
reference is computed once, are planted among a timed batch's own.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from moekit.bench.harness import machine
from moekit.bench.harness.runner import Verdict
from moekit.bench.harness.workload import Batch, Workload
from moekit.bench.peers.engine import Engine
from moekit.golden.arrays import Array
from moekit.golden.compare import compare
from moekit.golden.cpu_moe import expert_layer, layer_tolerance

_TOKENS = 8
# The planted tokens use as many experts as hold this many weights, but never fewer than K.
_REFERENCE_WEIGHTS = 160_000_000
# A batch keeps its character if no more than one token in this many is planted.
_PLANTING_STEP = 8
_MAX_WORKERS = 8


class Checker:
    def __init__(self, workload: Workload, format: str) -> None:
        self._workload, self._format = workload, format
        self.layer = len(workload.layers) - 1
        experts = _REFERENCE_WEIGHTS // workload.shape.weights_per_expert
        self._tokens = workload.sample_tokens(self.layer, _TOKENS, experts)
        self._original = self._reference(workload.layers[self.layer].expert)
        self._dequantized: weakref.WeakKeyDictionary[Engine, Array] = weakref.WeakKeyDictionary()

    def check(self, engine: Engine, threads: int, batch: Batch) -> Verdict:
        """The error is the worst row's, from the result of the unquantised weights."""
        rows = []
        count = max(len(batch) // _PLANTING_STEP, 1)
        for chosen in torch.arange(len(self._tokens)).split(count):
            positions = torch.linspace(len(batch) - 1, 0, len(chosen)).long()
            planted = batch.with_tokens(positions, self._tokens.take(chosen))
            with engine.turn(threads):
                output = engine.prepare(self.layer, planted, threads)()
            if output.shape != batch.x.shape:
                return Verdict(None, f"shape is {list(output.shape)}, not {list(batch.x.shape)}")
            if not (output.isfinite().all() and output.any(dim=-1).all()):
                return Verdict(None, "a row of the output is unwritten, zero or not finite")
            rows.append(output[positions])
        return self._judge(engine, torch.cat(rows))

    def _judge(self, engine: Engine, rows: torch.Tensor) -> Verdict:
        result = compare(rows, self._original, engine.tolerance, dtype=rows.dtype)
        error = result.row_error
        # A quantiser's own error could hide a dropped expert. This second comparison cannot.
        if result.ok and (weights := engine.dequantized(self.layer)):
            if engine not in self._dequantized:
                self._dequantized[engine] = self._reference(weights)
            width = self._workload.shape.narrowest
            tolerance = layer_tolerance(self._format, rows.dtype, width=width)
            result = compare(rows, self._dequantized[engine], tolerance, dtype=rows.dtype)
        return Verdict(error, None if result.ok else str(result))

    def _reference(self, weights: Callable[[int], Sequence[Any]]) -> Array:
        tokens, num_experts = self._tokens, self._workload.shape.num_experts

        def contribution(expert: int) -> Array:
            ids = tokens.ids.where(tokens.ids == expert, -1)
            return expert_layer(tokens.x, ids, tokens.weights, weights, num_experts)

        with ThreadPoolExecutor(min(machine.usable_cpus(), _MAX_WORKERS)) as workers:
            parts = workers.map(contribution, tokens.ids.unique().tolist())
            return functools.reduce(lambda total, part: total + part, parts)
