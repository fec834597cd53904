"""Times the sides in turns, each in its own process, and has every timed call checked."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from moekit.bench.harness import stats, timing
from moekit.bench.harness.stats import Timing
from moekit.tools.verify.candidate_process import CandidateProcess
from moekit.tools.verify.options import Job
from moekit.tools.verify.reference_process.reference import Reference
from moekit.tools.verify.reference_process.trials import Trials
from moekit.tools.verify.result import Measurement
from moekit.tools.verify.shared import profiling, source
from moekit.tools.verify.shared.model import Turn

_ROUNDS = 10
_TURN_WARM_UP_CALLS = 3
# Kernels that take less of a call than this are hidden by their launches.
_DEVICE_SHARE = 0.75
_POOL_BYTES = 256 * 2**20
_UNTIMED_SECONDS = 2.0


class Benchmark:
    def __init__(
        self,
        job: Job,
        reference: Reference,
        candidate: CandidateProcess,
        trials: Trials,
        begin: Callable[[str, str], None],
    ) -> None:
        self._job, self._options = job, job.options
        self._candidate, self._trials, self._begin = candidate, trials, begin
        self._reference, self._is_large = reference.model, reference.is_large
        self._local = {"reference": reference.model}
        self._draws, self._shares_pool = 0, False

    def run_untimed(self) -> None:
        """Makes and checks the calls of a timing run, as far as a few seconds allow."""
        affordable = int(_UNTIMED_SECONDS / self._trials.call_seconds)
        if calls := min(self._options.warmup_times + self._options.run_times, affordable):
            self._fill_pool(calls)
            self._turn("candidate", timing.Schedule(warm_up=0, iterations=calls, rounds=1))
            self._free_pool()

    def run(self) -> tuple[dict[str, Measurement], dict[str, Timing]]:
        options = self._options
        self._fill_pool(options.warmup_times + options.run_times + 2 * _ROUNDS)
        if options.compile:
            self._compile()
        sides = [*self._local, "candidate"]
        turns: dict[str, list[Timing]] = {side: [] for side in sides}
        whole = timing.Schedule(iterations=options.run_times, rounds=_ROUNDS)
        for index, calls in enumerate(whole.calls_by_round(1.0)):
            # After another process's turn, the first calls pay for waking this one.
            least = 1 if options.device == "cpu" else _TURN_WARM_UP_CALLS
            warm_up = min(options.warmup_times, least) if index else options.warmup_times
            schedule = timing.Schedule(warm_up, calls, rounds=1, cold_cache=options.cold_cache)
            first = index % len(sides)
            for side in sides[first:] + sides[:first]:
                turns[side].append(self._turn(side, schedule))

        profiles = {side: self._profile(side) for side in sides}
        self._free_pool()
        if self._job.trace:
            profiling.write_trace(self._job.trace, profiles)
        timings = {side: _joined(turns[side], profiles[side]) for side in sides}
        self._note_kernels(profiles)
        self._note_launches(timings["candidate"], timings["reference"])
        return {side: _measurement(side, timings, profiles[side]) for side in sides}, timings

    def _fill_pool(self, calls: int) -> None:
        inputs, outputs = self._trials.input_bytes, self._trials.output_bytes
        budget = min(_POOL_BYTES, outputs) if self._is_large else _POOL_BYTES
        self._draws = max(2, min(calls, budget // max(inputs, 1)))
        # Two pools and a call's arguments are five times the inputs. Unless the outputs are about
        # as large, that is over the bound on memory, and the processes take turns to hold the pool.
        self._shares_pool = self._is_large and inputs > 2 * outputs
        self._free_memory()
        for _ in range(self._draws):
            self._reference.add_draw(self._trials.draw())
        self._free_memory()
        if not self._shares_pool:
            self._begin("candidate", "taking the inputs to be timed")
            for draw in self._reference.pool.draws:
                self._candidate.call("add_draw", draw)

    def _call_candidate(self, method: str, *arguments: Any) -> Any:
        """Calls a method that needs the pool."""
        moved = range(self._draws if self._shares_pool else 0)
        self._free_memory()
        for _ in moved:
            self._candidate.call("add_draw", self._reference.take_draw())
            self._free_memory()
        answer = self._candidate.call(method, *arguments)
        self._free_memory()
        for _ in moved:
            self._reference.add_draw(self._candidate.call("take_draw"))
            self._free_memory()
        return answer

    def _free_memory(self) -> None:
        """The cotangents stay, or the next call would be charged for drawing them."""
        if self._is_large:
            for model in self._local.values():
                model.free_inputs()
                model.trim(keep_cotangents=True)
            self._candidate.call("free_inputs")
            self._candidate.call("trim", keep_cotangents=True)

    def _free_pool(self) -> None:
        self._reference.free_pool()
        self._candidate.call("free_pool")
        self._free_memory()

    def _compile(self) -> None:
        self._begin("reference", "going through torch.compile")
        try:
            compiled = self._reference.with_module(torch.compile(self._reference.module))
            compiled.evaluate(self._reference.pool.inputs(0))
        except Exception as error:
            self._trials.notes.append(f"torch.compile failed: {source.describe(error)[0]}")
        else:
            self._local["torch.compile"] = compiled

    def _turn(self, side: str, schedule: timing.Schedule) -> Timing:
        # Before the reference's turns too, or that side alone would start on a busy, warm core.
        timing.wait_until_idle()
        if side in self._local:
            self._begin("reference", "being timed")
            self._free_memory()
            with self._candidate.paused():
                return self._local[side].turn(schedule).timing
        self._begin("candidate", "being timed")
        turn: Turn = self._call_candidate("turn", schedule)
        self._trials.check_samples(turn.samples)
        return turn.timing

    def _profile(self, side: str) -> profiling.Profile:
        self._begin("reference" if side in self._local else side, "being profiled")
        if side in self._local:
            self._free_memory()
            return self._local[side].profile()
        profile: profiling.Profile = self._call_candidate("profile")
        return profile

    def _note_launches(self, ours: Timing, theirs: Timing) -> None:
        if ours.on_device and theirs.on_device:
            shares = ours.on_device.median / ours.median, theirs.on_device.median / theirs.median
            if min(shares) < _DEVICE_SHARE:
                ratio = stats.speedup(ours.on_device, over=theirs.on_device).ratio
                self._trials.notes.append(
                    f"much of the time is the host's; on the device the speed-up is {ratio:.3g}x"
                )

    def _note_kernels(self, profiles: Mapping[str, profiling.Profile]) -> None:
        notes, kernels = self._trials.notes, profiles["candidate"].kernels
        if kernels and kernels == profiles["reference"].kernels:
            notes.append("the candidate launches the same kernels as the reference")
        notes += [
            f"{side} uses other streams: its time counts them, but it has no time on the device"
            for side, profile in profiles.items()
            if profile.other_streams
        ]


def _joined(turns: list[Timing], profile: profiling.Profile) -> Timing:
    # Events see one stream only.
    events = [t.on_device.rounds[0] for t in turns if t.on_device and not profile.other_streams]
    return Timing([turn.rounds[0] for turn in turns], Timing(events) if events else None)


def _measurement(
    side: str, timings: Mapping[str, Timing], profile: profiling.Profile
) -> Measurement:
    own = timings[side]
    on_device = own.on_device.median * 1e6 if own.on_device else None
    measurement = Measurement(own.median * 1e6, on_device, profile.peak_bytes, profile.kernels)
    if side == "candidate":
        return measurement
    speedup = stats.speedup(timings["candidate"], over=own)
    return dataclasses.replace(
        measurement, speedup=speedup.ratio, speedup_interval=speedup.interval
    )
