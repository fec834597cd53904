"""Summaries of repeated measurements."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

# The standard error of a median over that of a mean, for Gaussian samples.
_MEDIAN_EFFICIENCY = math.sqrt(math.pi / 2)


def standard_error(values: Sequence[float]) -> float | None:
    """Of the mean of independent values; None if there are too few to tell."""
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds per call, by round. Calls within a round share the machine's state of the moment."""

    rounds: Sequence[Sequence[float]]
    on_device: "Timing | None" = None

    @property
    def samples(self) -> list[float]:
        return [seconds for block in self.rounds for seconds in block]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def kernel_median(self) -> float:
        """Without the launch and the wait, where the device timed the calls too."""
        return (self.on_device or self).median

    @property
    def spread(self) -> float | None:
        """The interquartile range over the median."""
        if len(self.samples) < 2:
            return None
        low, median, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / median

    @property
    def noise(self) -> float | None:
        """The relative standard error of the median, from how much the rounds disagree."""
        error = standard_error([statistics.median(block) for block in self.rounds])
        return None if error is None else _MEDIAN_EFFICIENCY * error / self.median


@dataclasses.dataclass(frozen=True)
class Speedup:
    ratio: float
    interval: tuple[float, float] | None


def speedup(timing: Timing, *, over: Timing) -> Speedup:
    """The ratio of medians, within two standard errors.

    Both must come from one `measure` call: rounds are paired, so that shared drift cancels.
    """
    ratio = over.median / timing.median
    error = standard_error(
        [
            math.log(statistics.median(theirs) / statistics.median(ours))
            for ours, theirs in zip(timing.rounds, over.rounds, strict=True)
        ]
    )
    if error is None:
        return Speedup(ratio, None)
    margin = math.exp(2 * _MEDIAN_EFFICIENCY * error)
    return Speedup(ratio, (ratio / margin, ratio * margin))
