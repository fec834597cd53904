"""Turns the outcomes of a case into records."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from moekit.bench.cpu_layer.contest import Outcome
from moekit.bench.harness.records import Recorder
from moekit.bench.harness.schema import OURS, READ, Record, peak_name
from moekit.bench.harness.stats import speedup
from moekit.bench.workload import Workload


@dataclasses.dataclass(frozen=True)
class Case:
    workload: Workload
    format: str
    threads: int
    routing: str
    tokens: int
    distinct_experts: float
    max_len: int
    warm_up: int

    def identity(self) -> dict[str, Any]:
        return {
            "shape": self.workload.name,
            **dataclasses.asdict(self.workload.shape),
            "quant_mode": self.format,
            "routing": self.routing,
            "threads": self.threads,
            "tokens": self.tokens,
        }

    def test_parameters(self, threads: int, iterations: int) -> dict[str, int]:
        """Under the names that KTransformers' benchmark writes."""
        shape = self.workload.shape
        return {
            "expert_num": shape.num_experts,
            "hidden_size": shape.hidden_size,
            "intermediate_size": shape.intermediate_size,
            "max_len": self.max_len,
            "num_experts_per_tok": shape.top_k,
            "layer_num": len(self.workload.layers),
            "qlen": self.tokens,
            "warm_up_iter": self.warm_up,
            "test_iter": iterations,
            "CPUInfer_parameter": threads,
        }


def record(
    recorder: Recorder, case: Case, outcomes: Sequence[Outcome], rates: Mapping[str, float]
) -> list[Record]:
    peers = {
        outcome.entry.implementation: outcome.timing
        for outcome in outcomes
        if outcome.timing and outcome.entry.implementation != OURS
    }
    operations = case.workload.shape.operations(case.tokens)
    records = []
    for outcome in outcomes:
        candidate, timing = outcome.candidate, outcome.timing
        threads = candidate.threads if candidate else case.threads
        extra: dict[str, Any] = {
            "quant_mode": case.format,
            "test_parameters": case.test_parameters(threads, len(timing.samples) if timing else 0),
        }
        nbytes, limits = None, _limits(rates, candidate.engine.isa if candidate else None)
        if candidate:
            engine = candidate.engine
            nbytes = case.distinct_experts * engine.expert_nbytes
            extra.update(variant=candidate.variant, isa=engine.isa, **engine.details(threads))
        if outcome.heats:
            extra["tried"] = [
                {"variant": tried.variant, "threads": tried.threads, "median_us": seconds * 1e6}
                for tried, seconds in outcome.heats.items()
            ]
        if timing and outcome.entry.implementation == OURS:
            extra["speedup"] = {
                name: dataclasses.asdict(speedup(timing, over=theirs))
                for name, theirs in peers.items()
            }
        records.append(
            recorder.add(
                case=case.identity(),
                implementation=outcome.entry.implementation,
                settings=outcome.entry.settings,
                status=outcome.status,
                reason=outcome.reason,
                timing=timing,
                nbytes=nbytes,
                operations=operations,
                error=candidate.error if candidate else None,
                ceilings=limits,
                extra=extra,
            )
        )
    return records


def _limits(rates: Mapping[str, float], isa: str | None) -> dict[str, float]:
    """The read rate and one peak: that of the row's own path, or for a peer the highest."""
    peaks = {name: rate for name, rate in rates.items() if name != READ}
    peak = peak_name(isa) if isa else max(peaks, key=peaks.__getitem__)
    return {READ: rates[READ], peak: peaks[peak]}
