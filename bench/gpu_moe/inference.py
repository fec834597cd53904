"""--quant_mode: the layer's forward pass in each weight format, beside its peers."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from moekit._machine import require_memory
from moekit.bench.gpu_moe import engines
from moekit.bench.gpu_moe.engines import PLAIN
from moekit.bench.gpu_moe.problem import PEER_SLACK, Case, Inputs, compare_worst_rows, judge
from moekit.bench.harness import ceilings, tables
from moekit.bench.harness.runner import Implementation, Runner, Verdict
from moekit.bench.harness.schema import COPY, OURS, Record
from moekit.bench.harness.tables import column, kernel_us
from moekit.bench.harness.timing import TimedCall
from moekit.bench.peers import torch_moe
from moekit.bench.peers.gpu_engine import GpuEngine, Variant
from moekit.golden.gpu_experts import layer_tolerance
from moekit.kernels.formats import FP8, WEIGHT_FORMATS

TOKENS = (1, 4, 16, 64, 256, 1024, 8192)


@dataclasses.dataclass(frozen=True)
class Options:
    formats: Sequence[str]
    implementations: Sequence[str]
    cuda_graph: bool
    vllm: Path | None
    marlin_vllm: Path | None


def sweep(runner: Runner, cases: Sequence[Case], options: Options) -> None:
    """One format's weights are alive at a time, so that a large layer fits."""
    for case, format in itertools.product(cases, options.formats):
        needed = _needed_bytes(case, format)
        require_memory(needed, f"--quant_mode={format} at {case}", runner.device.device)
    limits = ceilings.rates(runner.time(ceilings.calls(ceilings.copy(runner.device)), "copying"))
    print(f"Ceilings: {COPY} {limits[COPY]:.0f}")
    for shape, group in itertools.groupby(cases, lambda case: case.shape):
        sizes, plain = list(group), []
        for format in sorted(options.formats, key=lambda name: name != PLAIN):
            records = _Format(runner, format, sizes[0], options, limits).run(sizes)
            if format == PLAIN:
                plain = [record for record in records if record["implementation"] == OURS]
            if records:
                title = f"{shape}, {records[0]['case']['quant_mode']}"
                print(f"\n{title}\n{_table(records, plain)}", flush=True)


def _needed_bytes(case: Case, format: str) -> int:
    """One copy of the weights, the inputs and the reference. A peer may run out by itself."""
    shape, bits = case.shape, 8 if format == FP8 else WEIGHT_FORMATS[format].bits
    reference = 4 * case.tokens * shape.top_k * (shape.hidden_size + 2 * shape.intermediate_size)
    return shape.num_experts * shape.weights_per_expert * bits // 8 + case.input_bytes + reference


class _Format:
    def __init__(
        self, runner: Runner, format: str, case: Case, options: Options, limits: Mapping[str, float]
    ) -> None:
        self._runner, self._format, self._options, self._limits = runner, format, options, limits
        maker = engines.Engines(case.shape, format, case.dtype, runner.device.device)
        self._engines: dict[str, GpuEngine | str] = {}  # Or the reason why there is none.
        for name in options.implementations:
            if engines.computes(name, format):
                try:
                    vllm = options.marlin_vllm if name == "marlin" else options.vllm
                    self._engines[name] = maker.make(name, vllm)
                except Exception as error:
                    self._engines[name] = self._excuse(name, error)

    def run(self, cases: Sequence[Case]) -> list[Record]:
        records = []
        for case in cases:
            keys = case.keys("inference")
            if self._format != PLAIN:
                keys |= {"quant_mode": self._format, "dtype": keys["quant_mode"]}
            label = f"{case} {keys['quant_mode']}"
            records += self._runner.run(keys, self._implementations(case), label=label)
        return records

    def _excuse(self, name: str, error: Exception) -> str:
        return self._runner.excuse(Implementation(name, Verdict()), error)

    def _implementations(self, case: Case) -> Iterator[Implementation]:
        inputs = Inputs(case, self._runner.device.device, experts=False)
        ids, touched, graph = inputs.ids.int(), len(inputs.ids.unique()), self._options.cuda_graph

        @functools.cache
        def reference(gate_up: Tensor, down: Tensor) -> Tensor:
            floats = inputs.x.float(), gate_up.float(), down.float()
            return torch_moe.masked(*floats, inputs.ids % len(down), inputs.weights.float())

        def check(name: str, engine: GpuEngine, variant: Variant) -> Verdict:
            for buffer in variant.buffers:  # Or it could pass on what another variant wrote.
                buffer.fill_(torch.nan)
            y, expected = variant.call(), reference(*engine.dequantized)
            if self._format == PLAIN:
                slack = 1.0 if name.startswith(OURS) else PEER_SLACK
                return judge({"y": y}, {"y": expected}, case.dtype, slack)
            limit = layer_tolerance(self._format, case.dtype, width=case.shape.narrowest)
            return Verdict.of(compare_worst_rows(y, expected, limit, case.dtype))

        for name, engine in self._engines.items():
            row = functools.partial(
                Implementation,
                name.replace(f"{OURS}_", f"{OURS} "),
                settings={"cuda_graph": graph, "cold_cache": self._runner.schedule.cold_cache},
                ceilings=self._limits,
            )
            if isinstance(engine, str):
                yield row(Verdict(obstacle=engine))
                continue
            try:
                variants = list(engine.variants(inputs.x, ids, inputs.weights))
            except Exception as error:
                yield row(Verdict(obstacle=self._excuse(name, error)))
                continue
            for variant in variants:
                yield row(
                    functools.partial(check, name, engine, variant),
                    TimedCall(variant.call, cuda_graph=graph),
                    variant=variant.settings,
                    nbytes=touched * engine.expert_bytes,
                    operations=case.shape.operations(case.tokens),
                    extra={"variant": variant.settings or None, "peer_version": engine.version},
                )
        reference.cache_clear()  # All are checked by now, and timing may need its memory.


def _table(records: Sequence[Record], plain: Sequence[Record]) -> str:
    peers = [record for record in records if not record["implementation"].startswith(OURS)]
    over_peer = tables.relative(kernel_us, peers)
    plain_us = {r["case"]["tokens"]: kernel_us(r) for r in plain if r["status"] == "ok"}
    figures = {
        "time": tables.duration(kernel_us),
        "wall": tables.duration("median_us"),
        **tables.BANDWIDTH,
        "TFLOPS": column(lambda r: r["operations"] / kernel_us(r) / 1e6, "{:.1f}"),
        "error": column("error", "{:.4f}"),
        "vs peer": column(over_peer, lambda ratio: f"{1 / ratio:.2f}x"),
        "vs 16 bits": column(
            lambda r: (us := plain_us.get(r["case"]["tokens"])) and us / kernel_us(r), "{:.2f}x"
        ),
    }
    return tables.table(records, {"tokens": column("tokens"), **tables.IMPLEMENTATION}, figures)
