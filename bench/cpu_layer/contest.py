"""One case: checks every entry, finds each one's best settings, and times those in turns."""

import dataclasses
import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from moekit.bench.cpu_layer.check import Checker
from moekit.bench.harness import ceilings
from moekit.bench.harness.schema import Status
from moekit.bench.harness.stats import Timing
from moekit.bench.harness.timing import Contender, Schedule, measure
from moekit.bench.peers.engine import Call, Engine
from moekit.bench.workload import Batch

# A heat is short and noisy, so the runner-up reaches the final too if it is this close.
_FINALIST_MARGIN = 1.15
_FINALISTS = 2

Batches = Sequence[Sequence[Batch]]  # by layer


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """One row of the table: an implementation, with the variants that it may choose from."""

    implementation: str
    engines: Mapping[str, Engine]
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    unavailable: str | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Candidate:
    variant: str
    engine: Engine
    threads: int
    error: float | None


@dataclasses.dataclass(frozen=True)
class Outcome:
    entry: Entry
    status: Status
    reason: str | None = None
    candidate: Candidate | None = None
    timing: Timing | None = None
    heats: Mapping[Candidate, float] = dataclasses.field(default_factory=dict)


def rotation(engine: Engine, threads: int, batches: Batches, cursor: Iterator[int]) -> Contender:
    """Each call takes the next layer, and each pass over the layers the next batch.

    Contenders on the same weights must share a `cursor`, or each warms the other's cache.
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

    return Contender(lambda: current(), advance, lambda: engine.turn(threads))


def mean_distinct_experts(batches: Batches) -> float:
    return statistics.fmean(batch.distinct_experts() for layer in batches for batch in layer)


def run(
    entries: Sequence[Entry],
    batches: Batches,
    checker: Checker,
    probes: Sequence[ceilings.Probe],
    schedule: Schedule,
    label: str,
) -> tuple[list[Outcome], dict[str, float]]:
    """Returns an outcome for each entry and for each wrong variant, and the ceilings."""
    outcomes: list[Outcome] = []
    finalists: dict[Entry, list[Candidate]] = {}
    heats: dict[Entry, dict[Candidate, float]] = {}
    contenders: dict[Any, Contender] = {}
    for entry in entries:
        right, others = _qualify(entry, batches[checker.layer][0], checker)
        outcomes += others
        if not right:
            continue
        cursor = itertools.count()
        field = {c: rotation(c.engine, c.threads, batches, cursor) for c in right}
        heats[entry] = _heat(field, schedule, f"{label}: {entry.implementation}'s best settings")
        finalists[entry] = _finalists(heats[entry]) or right
        contenders.update({candidate: field[candidate] for candidate in finalists[entry]})
    timings = measure({**contenders, **ceilings.contenders(probes)}, schedule, label=label)
    for entry, candidates in finalists.items():
        best = min(candidates, key=lambda candidate: timings[candidate].median)
        outcomes.append(Outcome(entry, "ok", None, best, timings[best], heats[entry]))
    outcomes.sort(key=lambda outcome: entries.index(outcome.entry))
    return outcomes, ceilings.rates(timings)


def _qualify(entry: Entry, batch: Batch, checker: Checker) -> tuple[list[Candidate], list[Outcome]]:
    right, others = [], []
    for variant, engine in entry.engines.items():
        for threads in engine.threads if len(batch) <= engine.max_tokens else ():
            verdict = checker.check(engine, threads, batch)
            candidate = Candidate(variant, engine, threads, verdict.error)
            if verdict.problem:
                others.append(Outcome(entry, "wrong", verdict.problem, candidate))
            else:
                right.append(candidate)
    if not right and not others:
        others.append(Outcome(entry, "skipped", entry.unavailable or "too many tokens"))
    return right, others


def _heat(
    field: Mapping[Candidate, Contender], schedule: Schedule, label: str
) -> dict[Candidate, float]:
    if len(field) == 1:
        return {}
    timings = measure(field, Schedule(seconds=schedule.seconds / 4, rounds=1), label=label)
    return {candidate: timing.median for candidate, timing in timings.items()}


def _finalists(heat: Mapping[Candidate, float]) -> list[Candidate]:
    order = sorted(heat, key=heat.__getitem__)[:_FINALISTS]
    return [c for c in order if heat[c] <= _FINALIST_MARGIN * heat[order[0]]]
