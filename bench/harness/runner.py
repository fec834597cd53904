"""The loop that every benchmark runs on a case: check, time what is right, and record."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from moekit._cli import WrongResult
from moekit.bench.harness import ceilings, display
from moekit.bench.harness.devices import Device
from moekit.bench.harness.records import Recorder
from moekit.bench.harness.schema import OURS, Record, Status
from moekit.bench.harness.stats import Timing
from moekit.bench.harness.timing import Schedule, TimedCall, measure
from moekit.golden.compare import Comparison

OUT_OF_MEMORY = "out of memory"
# A trial is short and noisy, so the second fastest variant is timed in full too if it is close.
_SHORTLIST, _SHORTLIST_MARGIN = 2, 1.15
_LARGE_SPREAD = 0.25


class Unavailable(Exception):
    """An implementation cannot run here. The message is the reason that its row gives."""


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What a check found. `problem` makes a result wrong, and `obstacle` has it skipped."""

    error: float | None = None
    problem: str | None = None
    obstacle: str | None = None
    extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Keys for the record.

    @classmethod
    def of(cls, comparison: Comparison) -> "Verdict":
        return cls(comparison.row_error, None if comparison else str(comparison))

    @property
    def status(self) -> Status:
        return "wrong" if self.problem else "skipped" if self.obstacle else "ok"


@dataclasses.dataclass(eq=False)
class Implementation:
    """One way to compute a case. The fields from `case` on go into its record.

    Those with equal `name`, `case` and `settings` are variants of one another. Of the variants
    that are right, only the fastest is recorded, and `variant` describes each under "tried".
    """

    name: str
    check: Callable[[], Verdict] | Verdict  # The verdict itself, if it is already known.
    call: TimedCall | None = None
    case: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Added to the shared keys.
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    variant: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    nbytes: float | None = None
    operations: float | None = None
    ceilings: Mapping[str, float] = dataclasses.field(default_factory=dict)
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)
    verdict: Verdict = dataclasses.field(init=False)
    timing: Timing | None = dataclasses.field(init=False, default=None)


class Runner:
    """Runs the cases of one benchmark, and keeps their records."""

    def __init__(
        self, benchmark: str, output: Path | None, schedule: Schedule, device: Device | None = None
    ) -> None:
        self.schedule, self.device = schedule, device or Device()
        self.recorder = Recorder(benchmark, output, self.device)
        self.records: list[Record] = []

    def run(
        self,
        case: Mapping[str, Any],
        implementations: Iterable[Implementation],
        *,
        probes: Sequence[ceilings.Probe] = (),
        label: str = "timing",
        annotate: Callable[[list[Implementation]], None] = lambda _: None,
    ) -> list[Record]:
        """Checks each implementation as it is produced, and times the right ones with `probes`.

        `annotate` runs last before the records are written, to add what follows from the times.
        """
        checked = []
        for item in implementations:
            item.verdict = self._check(item)
            checked.append(item)
        right = {item: item.call for item in checked if item.call and item.verdict.status == "ok"}
        rates = {}
        try:
            rates = self._time_fastest(right, probes, label)
            checked = [item for item in checked if item.timing or item not in right]
        except torch.OutOfMemoryError as error:
            for item in right:
                item.verdict = dataclasses.replace(item.verdict, obstacle=self.excuse(item, error))
        for item in checked:
            item.ceilings = {**item.ceilings, **rates}
        annotate(checked)
        records = [self._record(case, item) for item in checked]
        self.records += records
        self.warn_of_spreads(records)
        return records

    def finish(self) -> None:
        """Call it last, so that one wrong result does not cost the others their times."""
        for record in self.records:
            if record["status"] == "wrong":
                where = f"{record['implementation']} in {record['test_name']}"
                raise WrongResult(f"{where}: {record['reason']}")

    def time(self, calls: Mapping[Any, TimedCall], label: str) -> dict[Any, Timing]:
        return measure(calls, self.schedule, device=self.device, label=label)

    def excuse(self, item: Implementation, error: Exception) -> str:
        """The reason to skip an implementation that raised `error`. A fault of ours is raised."""
        if isinstance(error, torch.OutOfMemoryError):
            return OUT_OF_MEMORY
        if isinstance(error, Unavailable):
            return str(error)
        if item.name.startswith(OURS):
            raise error
        return f"failed: {type(error).__name__}: " + str(error).partition("\n")[0]

    def warn_of_spreads(self, records: Sequence[Record]) -> None:
        worst = max(records, key=lambda record: record.get("spread") or 0, default=None)
        if worst and (worst.get("spread") or 0) > _LARGE_SPREAD:
            display.note(
                f"warning: the times of {worst['implementation']} in {worst['test_name']} have a "
                f"spread of {worst['spread']:.0%}, so ratios in this case mean little: run it "
                "again on a quieter machine"
            )

    def _check(self, item: Implementation) -> Verdict:
        try:
            return item.check() if callable(item.check) else item.check
        except Exception as error:
            return Verdict(obstacle=self.excuse(item, error))

    def _time_fastest(
        self, calls: dict[Implementation, TimedCall], probes: Sequence[ceilings.Probe], label: str
    ) -> dict[str, float]:
        """Gives the fastest variant of each implementation its timing, and returns the ceilings."""
        groups: dict[str, dict[Implementation, TimedCall]] = collections.defaultdict(dict)
        for item, call in calls.items():
            groups[repr((item.name, item.case, item.settings))][item] = call
        shortlists = [self._shortlist(variants, label) for variants in groups.values()]
        final = {item: calls[item] for shortlist in shortlists for item in shortlist}
        timings = self.time(final | ceilings.calls(probes), label) if final or probes else {}
        for shortlist in shortlists:
            fastest = min(shortlist, key=lambda item: timings[item].kernel_median)
            fastest.timing = timings[fastest]
        return ceilings.rates(timings)

    def _shortlist(
        self, variants: dict[Implementation, TimedCall], label: str
    ) -> list[Implementation]:
        if len(variants) == 1:
            return list(variants)
        seconds_each, cold = self.schedule.seconds / 4, self.schedule.cold_cache
        trial = Schedule(seconds=seconds_each, rounds=1, cold_cache=cold)
        label += f": {next(iter(variants)).name}'s best settings"
        timings = measure(variants, trial, device=self.device, label=label)
        seconds = {item: timing.kernel_median for item, timing in timings.items()}
        fastest = sorted(seconds, key=seconds.__getitem__)[:_SHORTLIST]
        for item in fastest:
            item.extra["tried"] = [{**v.variant, "median_us": s * 1e6} for v, s in seconds.items()]
        limit = _SHORTLIST_MARGIN * seconds[fastest[0]]
        return [item for item in fastest if seconds[item] <= limit]

    def _record(self, case: Mapping[str, Any], item: Implementation) -> Record:
        return self.recorder.add(
            case={**case, **item.case},
            implementation=item.name,
            settings=item.settings,
            status=item.verdict.status,
            reason=item.verdict.problem or item.verdict.obstacle,
            timing=item.timing,
            nbytes=item.nbytes,
            operations=item.operations,
            error=item.verdict.error,
            ceilings=item.ceilings,
            extra={**item.verdict.extra, **item.extra},
        )
