"""A model that an engine has loaded in its own process, and the text that it runs."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from moekit.bench.harness.runner import Implementation, Verdict
from moekit.bench.harness.timing import TimedCall
from moekit.bench.models import divergence
from moekit.bench.models.real_model import RealModel
from moekit.bench.models.worker import Worker

PHASES = ("prefill", "decode")
# Several times what the formats cost a small model. A broken one has a KL of several nats.
_WRONG_KL = {"int4": 0.5}
_WRONG_KL_OTHERWISE = 0.05

# A phase -> the float32 logits of each sequence that it is judged on.
Reference = dict[str, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Text:
    """Every engine gets the same tokens, so none samples and all route alike."""

    prompt: list[int]
    context: list[int]
    decoded: list[int]
    sequences: list[list[int]]

    def tokens(self, phase: str) -> list[int]:
        return self.prompt if phase == "prefill" else self.decoded

    def reference(self, model: RealModel) -> Reference:
        sequences = model.logits(torch.tensor(self.sequences), model.float32_experts)
        whole = model.logits(torch.tensor([self.context + self.decoded]), model.float32_experts)
        return {"prefill": sequences, "decode": whole[:, len(self.context) :]}


@dataclasses.dataclass(eq=False)
class LoadedModel:
    name: str
    format: str
    settings: dict[str, Any]
    worker: Worker
    text: Text
    variants: dict[str, str] = dataclasses.field(default_factory=dict)  # The phases it runs in.
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)  # Of both phases.
    phases: dict[str, Implementation] = dataclasses.field(default_factory=dict)  # If it is right.

    def load(self) -> None:
        call = self.worker.call
        self.figures["load_seconds"] = call("seconds_to_first_logits", self.text.prompt[0])
        call("prefill", self.text.prompt)
        call("decode", self.text.decoded[:2])
        self.figures["peak_memory_bytes"] = call("peak_memory_bytes")

    def timed_call(self, phase: str, variant: str, trial: bool = False) -> TimedCall:
        call, text = self.worker.call, self.text

        @contextlib.contextmanager
        def turn() -> Iterator[None]:
            call("select", variant)
            yield

        if phase == "prefill":
            return TimedCall(lambda: call("prefill", text.prompt), turn=turn)
        context, decoded = (
            (text.context[:8], text.decoded[:4]) if trial else (text.context, text.decoded)
        )
        return TimedCall(lambda: call("decode", decoded), lambda: call("prefill", context), turn)

    def implementations(self, reference: Reference) -> list[Implementation]:
        """One for each phase. A model that is wrong in either phase is timed in neither."""
        limit, phases = _WRONG_KL.get(self.format, _WRONG_KL_OTHERWISE), {}
        for phase, variant in self.variants.items():
            quality = self._quality(phase, reference)
            if quality["kl"] is None or not quality["kl"] <= limit:
                problem = f"{phase} KL is {quality['kl']:.3g}, above {limit}"
                problem = f"{label(self.name, self.settings)}: {problem}"
                return [Implementation(self.name, Verdict(problem=problem))]
            tokens = len(self.text.tokens(phase))
            case = {"phase": phase, "tokens": tokens, "quant_mode": self.format}
            call, verdict = self.timed_call(phase, variant), Verdict(extra=quality)
            phases[phase] = Implementation(self.name, verdict, call, case, self.settings)
        self.phases = phases
        return list(phases.values())

    def profile(self, rounds: int) -> None:
        """Adds where the time goes to each phase's record."""
        for phase, item in self.phases.items():
            self.worker.call("select", self.variants[phase])
            context = self.text.context if phase == "decode" else []
            item.extra.update(self.worker.call("profile", context, self.text.tokens(phase), rounds))

    def _quality(self, phase: str, reference: Reference) -> dict[str, float | None]:
        """Measures the phase's own kernels, in the variant that will be timed."""
        call, text = self.worker.call, self.text
        call("select", self.variants[phase])
        if phase == "prefill":
            logits = (call("prefill_logits", sequence) for sequence in text.sequences)
        else:
            call("prefill", text.context)
            logits = (call("decode_logits", tokens) for tokens in [text.decoded])
        pairs = zip(reference[phase], logits, strict=True)
        parts = [divergence.by_token(wanted, torch.from_numpy(got)) for wanted, got in pairs]
        joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return divergence.summarize(joined)


def label(name: str, settings: dict[str, Any]) -> str:
    return " ".join([name, *settings.values()])
