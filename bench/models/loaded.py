"""A model that an engine has loaded in its own process, and the check of its logits."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from moekit.bench.harness import display
from moekit.bench.harness.runner import Verdict
from moekit.bench.harness.timing import TimedCall
from moekit.bench.models import divergence
from moekit.bench.models.worker import Case, Variant, Worker

_TRIAL_TOKENS = 8

# Tokens that a case is judged on, each with the float32 logits after its judged ones.
Reference = Sequence[tuple[Sequence[int], torch.Tensor]]


@dataclasses.dataclass(eq=False)
class LoadedModel:
    name: str
    format: str | None
    settings: dict[str, str]
    worker: Worker
    variants: dict[Case, Variant] = dataclasses.field(default_factory=dict)  # The cases it runs.
    tried: dict[Case, list[dict[str, Any]]] = dataclasses.field(default_factory=dict)
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)  # Of all cases.
    n_cpu_moe: int | None = None  # On a GPU, the first layers, whose experts stay on the CPU.

    @property
    def case(self) -> dict[str, Any]:
        """Engines are compared where these agree."""
        placement = {} if self.n_cpu_moe is None else {"n_cpu_moe": self.n_cpu_moe}
        return {"quant_mode": self.format, **placement}

    @property
    def label(self) -> str:
        return label(self.name, self.settings, self.n_cpu_moe)

    def choose_variant(self, case: Case, has_rival: bool) -> float:
        """Tries each setting's other values on the best variant so far, and returns its time."""
        settings = self.worker.call("settings", case)
        self.variants[case] = {name: values[0] for name, values in settings.items()}
        if not has_rival and all(len(values) == 1 for values in settings.values()):
            return 0.0
        display.note(f"{self.label}: trying settings for {case.label} ...")
        best = self._trial(case, self.variants[case])
        for name, values in settings.items():
            for value in values[1:]:
                variant = {**self.variants[case], name: value}
                if (seconds := self._trial(case, variant)) < best:
                    best, self.variants[case] = seconds, variant
                elif name == "threads":  # Even fewer would be slower still.
                    break
        return best

    def _trial(self, case: Case, variant: Variant) -> float:
        call = self.worker.call
        call("select", case, variant)
        if case.phase == "prefill":
            seconds = float(call("prefill_seconds", case.rows[0]))
        else:
            rows = [row[: _TRIAL_TOKENS + 1] for row in case.rows]
            seconds = min(call("decode", rows, None) for _ in range(2))
        self.tried.setdefault(case, []).append({**variant, "median_us": seconds * 1e6})
        return seconds

    def timed_call(self, case: Case) -> TimedCall:
        call = self.worker.call

        @contextlib.contextmanager
        def turn() -> Iterator[None]:
            call("select", case, self.variants[case])
            yield

        def run() -> Any:
            if case.phase == "prefill":
                return call("prefill_seconds", case.rows[0])
            return call("decode", case.rows, None)

        return TimedCall(run, turn=turn, times_itself=True)

    def check(self, case: Case, reference: Reference, limit: float) -> Verdict:
        """Measures the case's own kernels, in the variant that will be timed."""
        call, parts = self.worker.call, []
        call("select", case, self.variants[case])
        for tokens, wanted in reference:
            if case.phase == "prefill":
                logits = call("prefill_logits", tokens, len(wanted))
            else:
                logits = call("decode_logits", case.rows)
            parts.append(divergence.by_token(wanted, torch.from_numpy(logits)))
        joined = divergence.joined(parts)
        quality = {**divergence.summarize(joined), "kl_limit": limit}
        if divergence.exceeds(joined["kl"], limit):
            problem = f"KL in {case.label} is {quality['kl']:.3g}, above {limit:.3g}"
            return Verdict(problem=f"{self.label}: {problem}", extra=quality)
        return Verdict(extra=quality)


def label(name: str, settings: dict[str, Any], n_cpu_moe: int | None) -> str:
    parts = dict(settings)
    if "dense_format" in parts:
        parts["format"] += "/" + parts.pop("dense_format")
    placement = [] if n_cpu_moe is None else [f"n_cpu_moe={n_cpu_moe}"]
    return " ".join([name, *parts.values(), *placement])
