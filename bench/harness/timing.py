"""Times several implementations in turns, so that a noisy machine treats them alike."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar, cast

from moekit.bench.harness.devices import Device
from moekit.bench.harness.display import progress
from moekit.bench.harness.stats import Timing

Key = TypeVar("Key", bound=Hashable)

# Waking a thread pool is lost in the time of a longer call.
_SHORT_CALL_SECONDS = 0.05
_MAX_CALLS_PER_TURN = 1000
# Longer than a scheduler tick, which is how often other threads' CPU time is updated.
_IDLE_WINDOW_SECONDS = 0.015
_IDLE_WINDOWS = 20


@dataclasses.dataclass(frozen=True)
class TimedCall:
    """`before_call` runs, untimed, before every call. `turn` surrounds each run of calls.

    A call that `times_itself` returns the seconds to count.
    """

    call: Callable[[], object]
    before_call: Callable[[], object] = lambda: None
    turn: Callable[[], AbstractContextManager[object]] = nullcontext
    cuda_graph: bool = False
    times_itself: bool = False


Contender = TimedCall  # Its name in version 0.1.0.


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Each implementation makes `iterations` timed calls, or as many as fit in `seconds`.

    Ranks that time a collective together must fix `iterations`, so that all make the same calls.
    """

    warm_up: int = 1
    iterations: int | None = None
    seconds: float = 0.25
    rounds: int = 5
    cold_cache: bool = False

    def calls_by_round(self, call_seconds: float) -> list[int]:
        if self.iterations is None:
            calls = math.ceil(self.seconds / self.rounds / max(call_seconds, 1e-9))
            return [min(max(calls, 1), _MAX_CALLS_PER_TURN)] * self.rounds
        rounds = min(self.rounds, self.iterations)
        return [len(range(index, self.iterations, rounds)) for index in range(rounds)]


def wait_until_idle() -> bool:
    """Waits for this process's threads to stop spinning, and says whether they did."""
    for _ in range(_IDLE_WINDOWS):
        used = time.process_time()
        time.sleep(_IDLE_WINDOW_SECONDS)
        if time.process_time() - used < _IDLE_WINDOW_SECONDS / 4:
            return True
    return False


def measure(
    contenders: Mapping[Key, TimedCall],
    schedule: Schedule,
    *,
    device: Device | None = None,
    label: str = "timing",
) -> dict[Key, Timing]:
    """Gives each call one turn a round, and starts each round with another call."""
    device = device or Device()
    samplers = {key: _Sampler(timed, schedule, device) for key, timed in contenders.items()}
    order = list(samplers.values())
    rounds = len(schedule.calls_by_round(1.0))
    turns: list[Callable[[], None]] = [sampler.warm_up for sampler in order]
    for index in range(rounds):
        first = index * len(order) // rounds
        turns += [functools.partial(s.sample_round, index) for s in order[first:] + order[:first]]
    for turn in progress(turns, label):
        if device.is_cpu:
            wait_until_idle()
        turn()
    return {key: sampler.timing() for key, sampler in samplers.items()}


class _Sampler:
    def __init__(self, timed: TimedCall, schedule: Schedule, device: Device) -> None:
        self._timed, self._schedule, self._device = timed, schedule, device
        self._call = timed.call
        self._call_seconds = math.inf
        self._set_up_seconds = 0.0
        self._wall: list[list[float]] = []
        self._events: list[list[float]] = []

    def warm_up(self) -> None:
        with self._timed.turn():
            if self._timed.cuda_graph:
                self._timed.before_call()
                self._call = self._device.capture(self._call)
            for _ in range(self._schedule.warm_up):
                self._pace(self._sample(self._device.wall_seconds))

    def sample_round(self, index: int) -> None:
        with self._timed.turn():
            if self._schedule.warm_up and self._needs_waking():
                self._pace(self._sample(self._device.wall_seconds))
            seconds = self._call_seconds + self._set_up_seconds
            calls = range(self._schedule.calls_by_round(seconds)[index])
            self._wall.append([self._sample(self._device.wall_seconds) for _ in calls])
            self._pace(min(self._wall[-1]))
            # Apart from the wall clock's calls, to which recording events would add time.
            if not (self._device.is_cpu or self._timed.times_itself):
                self._events.append([self._sample(self._device.event_seconds) for _ in calls])

    def timing(self) -> Timing:
        return Timing(self._wall, Timing(self._events) if self._events else None)

    def _needs_waking(self) -> bool:
        return self._schedule.iterations is not None or self._call_seconds < _SHORT_CALL_SECONDS

    def _pace(self, seconds: float) -> None:
        self._call_seconds = min(self._call_seconds, seconds)

    def _sample(self, clock: Callable[[Callable[[], object]], float]) -> float:
        start = time.perf_counter()
        self._timed.before_call()
        if self._schedule.cold_cache:
            self._device.evict_cache()
        self._set_up_seconds = time.perf_counter() - start
        return cast(float, self._call()) if self._timed.times_itself else clock(self._call)
