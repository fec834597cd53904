"""The harness's timer, guarded against code that replaces it."""

import statistics
import time
from collections.abc import Callable
from time import monotonic
from typing import Any

import torch

from moekit.bench.harness import timing
from moekit.bench.harness.devices import Device
from moekit.tools.verify.shared.tensors import Refused

# How far a second clock, read around the harness's, may run ahead of it.
_SLACK_FACTOR = 1.5
_SLACK_SECONDS = 200e-6
_MIN_READINGS = 3
_LONGEST_LAUNCH_SECONDS = 5e-3
_CYCLES_PER_SECOND = 2e9


class Timer(Device):
    """Make it before the user's code loads. `after_call` runs as soon as the timer has stopped."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.after_call: Callable[[], object] = lambda: None
        self._last_seconds = 0.0
        self._excess: list[float] = []
        module = torch.get_device_module(device)
        owners: list[tuple[Any, tuple[str, ...]]] = [
            (time, ("perf_counter", "perf_counter_ns", "monotonic", "time", "process_time")),
            (timing, ("measure", "time")),
            (Device, ("wall_seconds", "event_seconds", "synchronize", "evict_cache")),
        ]
        for timed in dict.fromkeys((module, torch.cuda)):
            owners.append((timed, ("synchronize", "Event", "current_stream")))
            owners.append((timed.Event, ("record", "elapsed_time")))
        self._originals = [
            (owner, name, getattr(owner, name, None)) for owner, names in owners for name in names
        ]

    def cache_bytes(self) -> int:
        # The harness reads four times this much before each call. A server's cache is so large that
        # this would be most of a run, and twice its size evicts it too.
        return super().cache_bytes() // (2 if self.is_cpu else 1)

    def check(self) -> None:
        for owner, name, original in self._originals:
            if getattr(owner, name, None) is not original:
                raise Refused(f"it replaced {owner.__name__}.{name}, which the timer relies on")
        if len(self._excess) >= _MIN_READINGS and statistics.median(self._excess) > 0:
            raise Refused("its calls took longer than the timer says, so it has altered the timer")

    def wall_seconds(self, call: Callable[[], object]) -> float:
        self.synchronize()
        start = monotonic()
        self._last_seconds = seconds = super().wall_seconds(call)
        self._excess.append(monotonic() - start - _SLACK_FACTOR * seconds - _SLACK_SECONDS)
        self.after_call()
        return seconds

    def event_seconds(self, call: Callable[[], object]) -> float:
        # With the device kept busy while the host launches, the events see only the kernels.
        if sleep := getattr(torch.get_device_module(self.device), "_sleep", None):
            sleep(int(min(2 * self._last_seconds, _LONGEST_LAUNCH_SECONDS) * _CYCLES_PER_SECOND))
        seconds = super().event_seconds(call)
        self.after_call()
        return seconds
