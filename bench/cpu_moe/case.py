"""One case of the CPU layer: its implementations, and the keys that it adds to their records."""

import dataclasses
import functools
import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from moekit.bench.cpu_moe.check import Checker
from moekit.bench.harness.ceilings import Probe
from moekit.bench.harness.runner import Implementation, Runner, Verdict
from moekit.bench.harness.schema import OURS, READ, Record, peak_name
from moekit.bench.harness.stats import speedup
from moekit.bench.harness.timing import TimedCall
from moekit.bench.harness.workload import Batch, Workload
from moekit.bench.peers.engine import Call, Engine

Batches = Sequence[Sequence[Batch]]  # by layer


@dataclasses.dataclass(frozen=True)
class Engines:
    """One row of the table: the loaded variants of an implementation, or why it has none."""

    name: str
    variants: Mapping[str, Engine]
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    unavailable: str | None = None


def rotation(engine: Engine, threads: int, batches: Batches, cursor: Iterator[int]) -> TimedCall:
    """Each call takes the next layer, and each pass over the layers the next batch.

    Calls on the same weights must share a `cursor`, or each warms the other's cache.
    """
    calls = [
        engine.prepare(layer, batch, threads)
        for step in zip(*batches, strict=True)
        for layer, batch in enumerate(step)
    ]
    current: Call = calls[0]

    def advance() -> None:
        nonlocal current
        current = calls[next(cursor) % len(calls)]

    return TimedCall(lambda: current(), advance, lambda: engine.turn(threads))


@dataclasses.dataclass(frozen=True)
class Case:
    workload: Workload
    format: str
    threads: int
    routing: str
    tokens: int
    max_len: int

    def run(
        self, runner: Runner, loaded: Sequence[Engines], checker: Checker, probes: Sequence[Probe]
    ) -> list[Record]:
        batches, shape = self.workload.batches(self.tokens, self.routing), self.workload.shape
        experts = statistics.fmean(batch.distinct_experts() for layer in batches for batch in layer)
        checked = batches[checker.layer][0]
        engine_of: dict[Implementation, Engine] = {}

        def variants(engines: Engines) -> list[Implementation]:
            found, cursor = [], itertools.count()
            for variant, engine in engines.variants.items():
                for threads in engine.threads if self.tokens <= engine.max_tokens else ():
                    item = Implementation(
                        engines.name,
                        functools.partial(checker.check, engine, threads, checked),
                        rotation(engine, threads, batches, cursor),
                        settings=engines.settings,
                        variant={"variant": variant, "threads": threads},
                        nbytes=experts * engine.expert_nbytes,
                        operations=shape.operations(self.tokens),
                    )
                    engine_of[item] = engine
                    found.append(item)
            skipped = Verdict(obstacle=engines.unavailable or "too many tokens")
            return found or [Implementation(engines.name, skipped, settings=engines.settings)]

        def annotate(items: list[Implementation]) -> None:
            peers = {item.name: item.timing for item in items if item.timing and item.name != OURS}
            for item in items:
                self._describe(item, engine_of.get(item), runner.schedule.warm_up)
                if item.timing and item.name == OURS:
                    item.extra["speedup"] = {
                        name: dataclasses.asdict(speedup(item.timing, over=theirs))
                        for name, theirs in peers.items()
                    }

        case = {"shape": self.workload.name, **dataclasses.asdict(shape), "quant_mode": self.format}
        case |= {"routing": self.routing, "threads": self.threads, "tokens": self.tokens}
        implementations = (item for engines in loaded for item in variants(engines))
        label = f"{self.format}, {self.tokens} tokens, {self.routing}"
        return runner.run(case, implementations, probes=probes, label=label, annotate=annotate)

    def _describe(self, item: Implementation, engine: Engine | None, warm_up: int) -> None:
        shape, threads = self.workload.shape, item.variant.get("threads", self.threads)
        item.ceilings = _limits(item.ceilings, engine.isa if engine else None)
        item.extra["quant_mode"] = self.format
        # These are the names that KTransformers' benchmark writes.
        item.extra["test_parameters"] = {
            "expert_num": shape.num_experts,
            "hidden_size": shape.hidden_size,
            "intermediate_size": shape.intermediate_size,
            "max_len": self.max_len,
            "num_experts_per_tok": shape.top_k,
            "layer_num": len(self.workload.layers),
            "qlen": self.tokens,
            "warm_up_iter": warm_up,
            "test_iter": len(item.timing.samples) if item.timing else 0,
            "CPUInfer_parameter": threads,
        }
        if engine:
            item.extra.update(engine.details(threads))
            item.extra.update(variant=item.variant["variant"], isa=engine.isa)


def _limits(rates: Mapping[str, float], isa: str | None) -> dict[str, float]:
    """The read rate and one peak: that of the row's own path, or for a peer the highest."""
    peaks = {name: rate for name, rate in rates.items() if name != READ}
    peak = peak_name(isa) if isa else max(peaks, key=peaks.__getitem__)
    return {READ: rates[READ], peak: peaks[peak]}
