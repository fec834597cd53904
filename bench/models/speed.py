"""Loads a model into each engine, finds each one's fastest settings, and times its phases."""

import contextlib
from collections.abc import Mapping
from typing import Any

from moekit.bench.harness import display
from moekit.bench.harness.runner import Implementation, Runner, Verdict
from moekit.bench.harness.schema import OURS, Record
from moekit.bench.harness.stats import Timing
from moekit.bench.harness.timing import Schedule, TimedCall, measure
from moekit.bench.models.loaded import PHASES, LoadedModel, Reference, Text, label
from moekit.bench.models.worker import EngineFailed, Worker

_AVX2_ENVIRONMENT = {
    "MOEKIT_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
_TRIAL = Schedule(warm_up=0, seconds=0, rounds=2)


class PhaseRunner(Runner):
    def time(self, calls: Mapping[Any, TimedCall], label: str) -> dict[Any, Timing]:
        """Only the calls of one phase take turns, since only they are compared."""
        timings = {}
        for phase in PHASES:
            own = {item: call for item, call in calls.items() if item.case["phase"] == phase}
            timings.update(super().time(own, f"{label} {phase}"))
        return timings


class Models(contextlib.ExitStack):
    """The engines of one run. Their processes end with the `with` block."""

    def __init__(self, text: Text, isa: str) -> None:
        super().__init__()
        self.text, self._environment = text, _AVX2_ENVIRONMENT if isa == "avx2" else {}
        self._kept: list[LoadedModel] = []
        self._skipped: list[Implementation] = []

    def skip(self, name: str, reason: str) -> None:
        self._skipped.append(Implementation(name, Verdict(obstacle=reason)))

    def load(
        self, name: str, format: str, settings: dict[str, Any], engine: str, how: dict[str, Any]
    ) -> list[LoadedModel]:
        """The model in `engine(**how)`, or nothing if that is a peer that cannot run."""
        display.note(f"loading {label(name, settings)} ...")
        try:
            worker = Worker(engine, how, self._environment)
            self.callback(worker.close)
            model = LoadedModel(name, format, settings, worker, self.text)
            model.load()
        except EngineFailed as error:
            if name == OURS:
                raise
            self.skip(name, f"{label(name, settings)}: {error}")
            return []
        return [model]

    def keep_fastest(self, models: list[LoadedModel]) -> None:
        """Gives each phase to the model and the variant that are fastest at it.

        This comes before the check, so that the others' memory is free before more are loaded.
        """
        for phase in PHASES if models else ():
            calls = {
                (model, variant): model.timed_call(phase, variant, trial=True)
                for model in models
                for variant in model.worker.call("list_variants")[phase]
            }
            fastest, variant = next(iter(calls))
            if len(calls) > 1:
                trials = measure(calls, _TRIAL, label=f"{fastest.name}'s best {phase} settings")
                fastest, variant = min(trials, key=lambda key: min(trials[key].samples))
            fastest.variants[phase] = variant
        for model in models:
            if model.variants:
                self._kept.append(model)
            else:
                model.worker.close()

    def run(
        self, runner: PhaseRunner, case: Mapping[str, Any], reference: Reference, reopen: bool
    ) -> list[Record]:
        def annotate(implementations: list[Implementation]) -> None:
            ours = [model for model in self._kept if model.name == OURS and model.phases]
            for model in display.progress(ours, "profiling"):
                model.profile(runner.schedule.rounds)
            for model in display.progress(ours, "packing and reopening") if reopen else ():
                seconds = model.worker.call("seconds_to_reopen", self.text.prompt[0])
                model.figures["reopen_seconds"] = seconds
            for model in self._kept:
                for phase, item in model.phases.items():
                    item.extra.update(model.figures, variant=model.variants[phase])
                    item.extra.update(_speeds(item, implementations))

        judged = display.progress(self._kept, "judging against float32")
        phases = [item for model in judged for item in model.implementations(reference)]
        return runner.run(case, self._skipped + phases, annotate=annotate)


def _speeds(item: Implementation, others: list[Implementation]) -> dict[str, float]:
    """moekit's speed-ups are over stock transformers at its fastest, and llama.cpp at its width."""
    assert item.timing
    speeds = {"tokens_per_second": item.case["tokens"] / item.timing.median}
    for peer in others if item.name == OURS else ():
        keys = ["phase"] if peer.name == "transformers" else ["phase", "quant_mode"]
        if peer.name != OURS and peer.timing and all(peer.case[k] == item.case[k] for k in keys):
            speeds[f"speedup_over_{peer.name}"] = peer.timing.median / item.timing.median
    return speeds
