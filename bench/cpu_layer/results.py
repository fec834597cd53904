"""Turns the outcomes of a case into records, and records into tables."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from moekit.bench.cpu_layer.contest import Outcome
from moekit.bench.harness import ceilings, display
from moekit.bench.harness.records import Recorder
from moekit.bench.harness.schema import OURS, Record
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
    peaks = {name: rate for name, rate in rates.items() if name != ceilings.READ}
    peak = ceilings.peak_name(isa) if isa else max(peaks, key=peaks.__getitem__)
    return {ceilings.READ: rates[ceilings.READ], peak: peaks[peak]}


def table(records: Sequence[Record]) -> str:
    """Of one shape, format and thread count. A skipped peer is named once, below."""
    ran = [record for record in records if record["status"] != "skipped"]
    peers = list(dict.fromkeys(name for record in ran for name in record.get("speedup", ())))
    header = ["tokens", "routing", "implementation", "threads", "median", "spread", "GB/s"]
    header += ["TOPS", "of read", "of peak", "error", "scratch", *(f"vs {p}" for p in peers)]
    lines = [display.table(header, [_row(record, peers) for record in ran], left=3)]
    limits: dict[str, list[float]] = {}
    for record in records:
        for name, rate in record["ceilings"].items():
            limits.setdefault(name, []).append(rate)
        if "pack_seconds" in record and record["settings"].get("tuned", True):
            lines.append(
                f"{_name(record)}: a layer is {display.size(record['packed_bytes'])}, packed at "
                f"{record['pack_GBs_per_thread']:.2f} GB of bf16 a second per thread"
            )
        if record["status"] == "skipped":
            lines.append(f"{record['implementation']} skipped: {record['reason']}")
    ranges = [f"{name} {min(rates):.3g} to {max(rates):.3g}" for name, rates in limits.items()]
    return "\n".join([*dict.fromkeys(lines), f"limits: {display.listed(ranges)}"])


def scaling_table(records: Sequence[Record]) -> str:
    """moekit's speed at each thread count, over its speed at the lowest."""
    series: dict[tuple[str, ...], dict[int, float]] = {}
    for record in records:
        if record["implementation"] == OURS and record["status"] == "ok":
            case = record["case"]
            key = (case["shape"], case["quant_mode"], _name(record), case["routing"])
            series.setdefault((*key, str(case["tokens"])), {})[case["threads"]] = record[
                "median_us"
            ]
    counts = sorted({threads for times in series.values() for threads in times})
    rows = [
        [*key, *(f"{times[min(times)] / times[n]:.2f}x" if n in times else "-" for n in counts)]
        for key, times in series.items()
    ]
    header = ["shape", "format", "implementation", "routing", "tokens", *map(str, counts)]
    return display.table(header, rows, left=4)


def _name(record: Record) -> str:
    return f"{record['implementation']} {record['variant']}"


def _row(record: Record, peers: Sequence[str]) -> list[str]:
    threads = record["test_parameters"]["CPUInfer_parameter"]
    start = [str(record["case"]["tokens"]), record["case"]["routing"], _name(record), str(threads)]
    if record["status"] != "ok":
        return [*start, f"WRONG: {record['reason']}"]
    read, peak = record["ceilings"].values()
    ratios = record.get("speedup", {})
    return [
        *start,
        display.duration(record["median_us"] / 1e6),
        display.percent(record["spread"]),
        f"{record['bandwidth_GBs']:.1f}",
        f"{record['flops_TFLOPS']:.3f}",
        display.percent(record["bandwidth_GBs"] / read),
        display.percent(record["flops_TFLOPS"] / peak),
        f"{record['error']:.4f}",
        display.size(record["scratch_bytes"]) if "scratch_bytes" in record else "-",
        *(f"{ratios[peer]['ratio']:.2f}x" if peer in ratios else "-" for peer in peers),
    ]
