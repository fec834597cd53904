"""--mode=sync-probe: what a launch and a wait cost, and so what masked routing costs."""

from collections.abc import Callable, Sequence

import torch

from moekit.bench.harness import display
from moekit.bench.harness.runner import Runner
from moekit.bench.harness.timing import TimedCall

# For each expert a masked layer asks whether it has tokens, which they are, and for their weights.
_TRIPS_PER_EXPERT = 3
# Each timed call ends in one wait of the timer's own, which this many repeats make negligible.
_REPEATS = 200


def _repeated(call: Callable[[], object]) -> TimedCall:
    def repeat() -> None:
        for _ in range(_REPEATS):
            call()

    return TimedCall(repeat)


def probe(runner: Runner, expert_counts: Sequence[int], layers: int) -> None:
    counter = torch.zeros(1, device=runner.device.device)
    calls = {"launch": lambda: counter.add_(1), "round trip": lambda: counter.add_(1).item()}
    timings = runner.time({name: _repeated(call) for name, call in calls.items()}, "timing")
    seconds = {name: timing.median / _REPEATS for name, timing in timings.items()}
    trips = {experts: _TRIPS_PER_EXPERT * experts * layers for experts in expert_counts}
    overheads = {experts: count * seconds["round trip"] for experts, count in trips.items()}

    print(f"A kernel launch: {display.duration(seconds['launch'])}")
    print(f"A launch and a read of its result: {display.duration(seconds['round trip'])}")
    print(f"\nEstimated cost of masked routing in one forward pass of {layers} layers:")
    rows = [[str(e), str(trips[e]), display.duration(overheads[e])] for e in expert_counts]
    print(display.table(["experts", "round trips", "overhead"], rows, left=0))
    estimates = {"layers": layers, "masked_overhead_us": {e: s * 1e6 for e, s in overheads.items()}}
    # These calls compute nothing, so there is no result to check.
    for name, timing in timings.items():
        runner.recorder.add(
            case={"mode": "sync-probe", "op": name, "repeats": _REPEATS},
            implementation="torch",
            timing=timing,
            extra={"each_us": seconds[name] * 1e6, **(estimates if name == "round trip" else {})},
        )
