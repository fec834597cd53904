"""What a verification found, and how it prints."""

import collections
import dataclasses
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from moekit.bench.harness import display

Status = Literal["right", "wrong", "crashed", "timed_out", "out_of_memory", "broken_reference"]

# The summary finds the note on such an output by these words.
IGNORES_INPUTS = "does not depend on the inputs"

_NAMES_SHOWN = 4
_KERNELS_SHOWN = 8
_KERNEL_NAME_WIDTH = 100


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One side's cost per call. `speedup` is the candidate's over this side."""

    time_us: float
    device_time_us: float | None = None
    peak_bytes: int | None = None
    kernels: Mapping[str, int] = dataclasses.field(default_factory=dict)
    speedup: float | None = None
    speedup_interval: Sequence[float] | None = None


@dataclasses.dataclass(frozen=True)
class Result:
    """The verdict on one pair. It is true if the candidate is right."""

    name: str
    status: Status
    message: str
    device: str | None = None
    cause: str | None = None
    output_name: str | None = None
    worst_index: Sequence[int] | None = None
    actual_value: Any = None
    reference_value: Any = None
    row_error: float | None = None
    row_tolerance: float | None = None
    measurements: Mapping[str, Measurement] = dataclasses.field(default_factory=dict)
    notes: Sequence[str] = ()
    log: str = ""

    @property
    def ok(self) -> bool:
        return self.status == "right"

    def __bool__(self) -> bool:
        return self.ok

    @property
    def exit_status(self) -> int:
        return {"right": 0, "broken_reference": 2}.get(self.status, 1)

    @property
    def speedup(self) -> float | None:
        """Over the reference; None if the candidate was not timed."""
        reference = self.measurements.get("reference")
        return reference.speedup if reference else None

    def headline(self) -> str:
        detail = self.message if self.speedup is None else _speedup(self.measurements["reference"])
        return f"{self.name}: {_shout(self.status)}: {detail}"

    def __str__(self) -> str:
        place = f" on {self.device}" if self.device else ""
        lines = [f"{self.name}: {_shout(self.status)}{place}", f"  {self.message}"]
        if self.cause:
            lines.append(f"  likely cause: {self.cause}")
        lines += [f"  note: {note}" for note in self.notes]
        if self.measurements:
            lines += ["", _table(self.measurements), ""]
            for side, measurement in self.measurements.items():
                lines += _kernel_lines(side, measurement.kernels)
        if self.log:
            lines += ["", "Its last output:", *(f"  {line}" for line in self.log.splitlines())]
        return "\n".join(lines).rstrip()

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Result":
        measurements = {side: Measurement(**m) for side, m in fields["measurements"].items()}
        return cls(**{**fields, "measurements": measurements})


@dataclasses.dataclass(frozen=True)
class Summary:
    """The verdicts on two folders. It is true if every candidate is right."""

    results: Sequence[Result]
    unpaired: Sequence[str] = ()
    resumed: int = 0

    @property
    def ok(self) -> bool:
        return all(self.results)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def exit_status(self) -> int:
        return min((result.exit_status for result in self.results if not result), default=0)

    @property
    def pass_rate(self) -> float | None:
        """Among the pairs whose reference works."""
        return self._share(sum(map(bool, self.results)))

    @property
    def faster_share(self) -> float | None:
        """Right, with the speed-up's whole interval above 1, among the same pairs."""
        return self._share(self._faster())

    def _faster(self) -> int:
        timed = [r.measurements["reference"] for r in self.results if r.speedup is not None]
        return sum((m.speedup_interval or [m.speedup or 0])[0] > 1 for m in timed)

    def _judged(self) -> int:
        return sum(result.status != "broken_reference" for result in self.results)

    def _share(self, count: int) -> float | None:
        return count / self._judged() if self._judged() else None

    def __str__(self) -> str:
        counts = collections.Counter(result.status for result in self.results)
        kinds = ", ".join(f"{n} {status.replace('_', ' ')}" for status, n in counts.most_common())
        lines = [
            f"{len(self.results)} pairs: {kinds}",
            f"pass rate: {display.percent(self.pass_rate)} ({counts['right']} of {self._judged()})",
            f"faster than the reference: {display.percent(self.faster_share)} "
            f"({self._faster()} of {self._judged()})",
        ]
        if speedups := [result.speedup for result in self.results if result.speedup]:
            mean = statistics.geometric_mean(speedups)
            lines.append(f"geometric mean speed-up of the {len(speedups)} timed: {mean:.2f}x")
        if names := [r.name for r in self.results if any(IGNORES_INPUTS in n for n in r.notes)]:
            lines.append(f"with an output that {IGNORES_INPUTS}: {', '.join(names)}")
        if self.resumed:
            lines.append(f"taken from an earlier run: {self.resumed}")
        if self.unpaired:
            lines.append(f"without a partner, and not counted: {', '.join(self.unpaired)}")
        return "\n".join(lines)


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(list(names)[:_NAMES_SHOWN]) + more


def _shout(status: Status) -> str:
    return status.replace("_", " ").upper()


def _speedup(measurement: Measurement) -> str:
    if measurement.speedup is None:
        return ""
    if measurement.speedup_interval is None:
        return f"{measurement.speedup:.3g}x"
    low, high = measurement.speedup_interval
    return f"{measurement.speedup:.3g}x ({low:.3g} to {high:.3g})"


def _table(measurements: Mapping[str, Measurement]) -> str:
    def microseconds(value: float | None) -> str:
        return "-" if value is None else f"{value:.1f} us"

    def memory(nbytes: int | None) -> str:
        if nbytes is None:
            return "-"
        return display.size(nbytes) if nbytes >= 1e6 else f"{nbytes / 1e3:.1f} kB"

    sides = measurements.values()
    columns = {"": list(measurements), "time": [microseconds(m.time_us) for m in sides]}
    if any(m.device_time_us for m in sides):
        columns["on the device"] = [microseconds(m.device_time_us) for m in sides]
    columns["peak memory"] = [memory(m.peak_bytes) for m in sides]
    columns["candidate's speed-up (95% interval)"] = [_speedup(m) for m in sides]
    return display.table(list(columns), zip(*columns.values(), strict=True))


def _kernel_lines(side: str, kernels: Mapping[str, int]) -> list[str]:
    shown = list(kernels.items())[:_KERNELS_SHOWN]
    lines = [f"  {count} x {name[:_KERNEL_NAME_WIDTH]}" for name, count in shown]
    if len(kernels) > len(shown):
        lines.append(f"  and {len(kernels) - len(shown)} more")
    return [f"Kernels of {side}:", *(lines or ["  none that the profiler can see"])]
