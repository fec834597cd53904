"""Compares results with those of an earlier run."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

from moekit.tools.report.grouping import group, latest
from moekit.tools.report.result import Result

# A file has dozens of rows. At two standard errors, one of them would fail by chance in most runs.
_STANDARD_ERRORS = 3

SLOWER, WRONG, OTHER_HARDWARE = "SLOWER", "WRONG", "other hardware"


@dataclasses.dataclass(frozen=True)
class Change:
    """`ratio` is the new time over the old. Within `margin` of 1, it is noise."""

    old: Result | None
    new: Result
    verdict: str
    ratio: float | None = None
    margin: float | None = None


@dataclasses.dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    not_rerun: list[Result]

    @property
    def failures(self) -> list[Change]:
        return [change for change in self.changes if change.verdict in (SLOWER, WRONG)]

    @property
    def matched(self) -> int:
        return sum(change.ratio is not None for change in self.changes)

    def remarks(self) -> list[str]:
        pairs = dict.fromkeys(
            (change.old.hardware, change.new.hardware)
            for change in self.changes
            if change.old and change.verdict == OTHER_HARDWARE
        )
        remarks = [
            f"The hardware differs: the baseline ran on {old}, and this on {new}. "
            "Those ratios are shown but not judged."
            for old, new in pairs
        ]
        slower = sum(change.verdict == SLOWER for change in self.changes)
        remarks.append(
            f"Compared: {self.matched}. Slower beyond noise: {slower}. "
            f"Wrong: {len(self.failures) - slower}. "
            f"Only in the baseline: {len(self.not_rerun)}."
        )
        return remarks


def compare(old: Sequence[Result], new: Sequence[Result], min_change: float) -> Comparison:
    before = group((r for r in latest(old) if r.seconds), lambda result: result.identity)
    old_repeats, new_repeats = (group(results, _repeat_key) for results in (old, new))
    changes = []
    for result in latest(new):
        earlier = max(
            before.get(result.identity, ()),
            key=lambda other: (other.hardware == result.hardware, other.unix_time),
            default=None,
        )
        if result.status == "wrong":
            changes.append(Change(earlier, result, WRONG))
        elif result.seconds and earlier and earlier.seconds:
            noise = math.hypot(
                _noise(earlier, old_repeats[_repeat_key(earlier)]),
                _noise(result, new_repeats[_repeat_key(result)]),
            )
            ratio = result.seconds / earlier.seconds
            margin = max(_STANDARD_ERRORS * noise, min_change)
            same_hardware = earlier.hardware == result.hardware
            verdict = _verdict(ratio, margin) if same_hardware else OTHER_HARDWARE
            changes.append(Change(earlier, result, verdict, ratio, margin))
        elif result.seconds:
            changes.append(Change(None, result, "new"))
        elif earlier and result.status == "skipped":
            changes.append(Change(earlier, result, "skipped"))
    rerun = {change.new.identity for change in changes}
    return Comparison(changes, [found[0] for key, found in before.items() if key not in rerun])


def _verdict(ratio: float, margin: float) -> str:
    if ratio > 1 + margin:
        return SLOWER
    return "faster" if 1 / ratio > 1 + margin else "same"


def _repeat_key(result: Result) -> tuple[str, str, str | int]:
    """Runs repeat each other only if they are known to have run the same code."""
    commit = result.record.get("commit")
    same_code = str(commit) if commit and not result.record.get("dirty") else id(result)
    return result.identity, result.hardware, same_code


def _noise(result: Result, repeats: Sequence[Result]) -> float:
    """Relative. Runs differ by more than the rounds of one run do, so repeats count too."""
    within = result.noise if result.noise is not None else result.spread or 0.0
    logs = [math.log(repeat.seconds) for repeat in repeats if repeat.seconds]
    # Two runs cannot tell noise from a change, and a slow one would widen its own margin.
    if len(logs) < 3:
        return within
    middle = statistics.median(logs)
    deviation = statistics.median(abs(value - middle) for value in logs)
    return max(within, deviation / statistics.NormalDist().inv_cdf(0.75))
