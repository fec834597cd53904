"""One row of the benchmark: an engine in its process, and what has been measured of it."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from moekit.bench import divergence
from moekit.bench.harness.stats import Timing
from moekit.bench.harness.timing import Contender
from moekit.bench.real_model import RealModel
from moekit.bench.whole_model.worker import Worker

PHASES = ("prefill", "decode")


@dataclasses.dataclass(frozen=True)
class Text:
    """Every engine gets the same tokens, so none samples and all route alike."""

    prompt: list[int]
    context: list[int]
    decoded: list[int]
    sequences: list[list[int]]

    def tokens(self, phase: str) -> list[int]:
        return self.prompt if phase == "prefill" else self.decoded


@dataclasses.dataclass(frozen=True)
class Reference:
    """Float32 logits of `Text.sequences` and of `Text.decoded`."""

    sequences: torch.Tensor
    decoded: torch.Tensor

    @classmethod
    def compute(cls, model: RealModel, text: Text) -> "Reference":
        sequences = model.logits(torch.tensor(text.sequences), model.float32_experts)
        whole = model.logits(torch.tensor([text.context + text.decoded]), model.float32_experts)
        return cls(sequences, whole[0, len(text.context) :])


@dataclasses.dataclass(eq=False)
class Entrant:
    implementation: str
    format: str
    settings: dict[str, Any]
    worker: Worker
    text: Text
    variants: dict[str, str] = dataclasses.field(default_factory=dict)  # The phases it runs in.
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)
    quality: dict[str, dict[str, float | None]] = dataclasses.field(default_factory=dict)
    timings: dict[str, Timing] = dataclasses.field(default_factory=dict)
    profiles: dict[str, dict[str, Timing]] = dataclasses.field(default_factory=dict)

    @property
    def label(self) -> str:
        return " ".join([self.implementation, *map(str, self.settings.values())])

    def load(self) -> None:
        call = self.worker.call
        self.figures["load_seconds"] = call("seconds_to_first_logits", self.text.prompt[0])
        call("prefill", self.text.prompt)
        call("decode", self.text.decoded[:2])
        self.figures["peak_memory_bytes"] = call("peak_memory_bytes")

    def contender(self, phase: str, variant: str, trial: bool = False) -> Contender:
        call, text = self.worker.call, self.text

        @contextlib.contextmanager
        def turn() -> Iterator[None]:
            call("select", variant)
            yield

        if phase == "prefill":
            return Contender(lambda: call("prefill", text.prompt), turn=turn)
        context, decoded = (
            (text.context[:8], text.decoded[:4]) if trial else (text.context, text.decoded)
        )
        return Contender(lambda: call("decode", decoded), lambda: call("prefill", context), turn)

    def judge(self, reference: Reference) -> None:
        """Measures each phase's own kernels, in the variant that will be timed."""
        call, text = self.worker.call, self.text
        for phase, variant in self.variants.items():
            call("select", variant)
            if phase == "prefill":
                logits = (call("prefill_logits", sequence) for sequence in text.sequences)
                pairs = zip(reference.sequences, logits, strict=True)
            else:
                call("prefill", text.context)
                pairs = zip([reference.decoded], [call("decode_logits", text.decoded)], strict=True)
            parts = [divergence.by_token(wanted, torch.from_numpy(got)) for wanted, got in pairs]
            joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
            self.quality[phase] = divergence.summarize(joined)

    def profile(self, rounds: int) -> None:
        for phase, variant in self.variants.items():
            self.worker.call("select", variant)
            context = self.text.context if phase == "decode" else []
            self.profiles[phase] = self.worker.call(
                "profile", context, self.text.tokens(phase), rounds
            )
