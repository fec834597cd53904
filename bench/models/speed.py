"""Loads a model into each engine, finds each one's fastest settings, and times its cases."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from moekit._cli import UsageError
from moekit.bench.harness import ceilings, display
from moekit.bench.harness.runner import Implementation, Runner, Verdict
from moekit.bench.harness.schema import OURS, READ, Record
from moekit.bench.models.loaded import LoadedModel, Reference
from moekit.bench.models.worker import Case, EngineFailed, Worker

_AVX2_ENVIRONMENT = {
    "MOEKIT_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
_WARM_UP_TOKENS = 64


def decode_case(text: Sequence[int], depth: int, batch: int, tokens: int) -> Case:
    """The last row continues the context, and the others are later parts of the text.

    A text that is too short is repeated in the context. The last row never is, since a model
    that only has to copy would hide its errors.
    """
    length = tokens + 1
    start = min(depth, len(text) - length)
    if start < min(depth, 1):
        raise UsageError(f"{length + 1} tokens are needed, but the text has only {len(text)}")
    context = tuple(text[index % start] for index in range(start - depth, start))
    starts = [start + row * length for row in reversed(range(batch))]
    rows = tuple(tuple(text[(first + i) % len(text)] for i in range(length)) for first in starts)
    return Case("decode", rows, context)


class Models(contextlib.ExitStack):
    """The engines of one run. Their processes end with the `with` block."""

    def __init__(self, isa: str) -> None:
        super().__init__()
        self._environment = _AVX2_ENVIRONMENT if isa == "avx2" else {}
        self._kept: list[LoadedModel] = []
        self._skipped: list[Implementation] = []

    def skip(self, name: str, reason: str) -> None:
        self._skipped.append(Implementation(name, Verdict(obstacle=reason)))

    def start(
        self, name: str, format: str | None, settings: dict[str, Any], engine: str, /, **how: Any
    ) -> LoadedModel:
        """Starts `engine(**how)`, whose imports go on while the caller prepares its files."""
        worker = Worker(engine, how, self._environment)
        self.callback(worker.close)
        return LoadedModel(name, format, settings, worker, n_cpu_moe=how.get("n_cpu_moe"))

    def load(
        self,
        rivals: Sequence[LoadedModel],
        source: Callable[[], Any],
        cases: Sequence[Case],
    ) -> None:
        """Gives each case to the fastest of `rivals`. A peer that cannot run is skipped."""
        seconds: dict[LoadedModel, dict[Case, float]] = {}
        for model in rivals:
            try:
                self._load(model, source(), cases[0])
                seconds[model] = {c: model.choose_variant(c, len(rivals) > 1) for c in cases}
            except (EngineFailed, UsageError) as error:
                if model.name == OURS:
                    raise
                self.skip(model.name, f"{model.label}: {error}")
        for case in cases:
            for model in sorted(seconds, key=lambda model: seconds[model][case])[1:]:
                del model.variants[case]
        for model in rivals:
            if model in seconds and model.variants:
                self._kept.append(model)
            else:
                model.worker.close()

    def _load(self, model: LoadedModel, source: Any, prefill: Case) -> None:
        call = model.worker.call
        display.note(f"loading {model.label} ...")
        model.figures["load_seconds"] = call("seconds_to_load", source)
        model.figures["first_token_seconds"] = call("first_token_seconds")
        if model.name == OURS:
            format, dense = call("formats")
            model.format, model.settings["format"] = model.format or format, format
            if dense != "exact":
                model.settings["dense_format"] = dense
        # Before any trial, in which llama.cpp holds the weights twice.
        call("select", prefill, {n: values[0] for n, values in call("settings", prefill).items()})
        call("prefill_seconds", prefill.rows[0][:_WARM_UP_TOKENS])
        model.figures["peak_memory_bytes"] = call("peak_memory_bytes")

    def reopen(self) -> None:
        ours = [model for model in self._kept if model.name == OURS]
        for model in display.progress(ours, "packing and reopening"):
            model.figures["reopen_seconds"] = model.worker.call("seconds_to_reopen")

    def run(
        self,
        runner: Runner,
        shared: Mapping[str, Any],
        references: Mapping[Case, Reference],
        kl_limit: Callable[[Mapping[str, str]], float],
        probes: Sequence[ceilings.Probe],
    ) -> Iterator[tuple[Case, list[Record]]]:
        """A model that is wrong in one case is left out of the later ones."""
        for case, reference in references.items():
            display.note(f"judging {case.label} against float32 ...")
            items, self._skipped = self._skipped, []
            for model in [model for model in self._kept if case in model.variants]:
                limit = kl_limit(model.settings)
                items.append(_implementation(model, case, reference, limit, runner.device.is_cpu))
                if items[-1].call is None:
                    self._kept.remove(model)
            own = {"phase": case.phase, "tokens": case.tokens, "decode_context": len(case.context)}
            own |= {"batch": len(case.rows)} if len(case.rows) > 1 else {}
            wanted = probes if any(item.nbytes for item in items) else ()
            annotate = functools.partial(_annotate, case)
            yield case, runner.run({**shared, **own}, items, probes=wanted, annotate=annotate)


def _implementation(
    model: LoadedModel, case: Case, reference: Reference, limit: float, is_cpu: bool
) -> Implementation:
    verdict = model.check(case, reference, limit)
    item = Implementation(model.name, verdict, None, model.case, model.settings)
    if verdict.status == "ok":
        item.call = model.timed_call(case)
        item.extra = {**model.figures, "variant": ", ".join(model.variants[case].values())}
        item.extra["tried"] = model.tried.get(case, [])
        # A batch's bytes depend on how many experts its tokens share, which no engine reports.
        # With a GPU they come from two memories, and no one bandwidth bounds them.
        if case.phase == "decode" and len(case.rows) == 1 and is_cpu:
            item.extra["token_bytes"] = model.worker.call("token_bytes")
            item.nbytes = item.extra["token_bytes"] * case.tokens
    return item


def _annotate(case: Case, items: list[Implementation]) -> None:
    """moekit's speed-ups are over stock transformers at its fastest, and llama.cpp at its width."""
    timed = [(item, item.timing.median) for item in items if item.timing]
    for item, seconds in timed:
        item.extra["tokens_per_second"] = case.tokens * len(case.rows) / seconds
        if item.nbytes:
            item.extra["share_of_read"] = item.nbytes / seconds / 1e9 / item.ceilings[READ]
        for peer, theirs in timed if item.name == OURS else ():
            alike = all(value in (None, item.case[key]) for key, value in peer.case.items())
            if peer.name == "transformers" or (peer.name != OURS and alike):
                item.extra[f"speedup_over_{peer.name}"] = theirs / seconds
