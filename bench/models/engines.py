"""A transformers model as an engine: stock, or from `load_model`."""

import contextlib
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import transformers

from moekit.bench.harness import machine
from moekit.bench.harness.devices import Device
from moekit.bench.models.worker import Engine


class _TorchEngine(Engine):
    def __init__(self, model: str, dtype: str, threads: int) -> None:
        torch.set_num_threads(threads)
        transformers.logging.disable_progress_bar()
        self._name, self._dtype, self._device = model, getattr(torch, dtype), Device()
        config = transformers.AutoConfig.from_pretrained(model)
        self._class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]  # Imports its code.
        self._model: Any = None
        self._cache: Any = None

    @torch.inference_mode()
    def run(self, tokens: Sequence[int], *, restart: bool, outputs: int = 1) -> torch.Tensor:
        result = self._model(
            torch.tensor([tokens]),
            past_key_values=None if restart else self._cache,
            use_cache=True,
            logits_to_keep=outputs,
        )
        self._cache = result.past_key_values
        logits: torch.Tensor = result.logits[0]
        return logits

    def as_numpy(self, logits: torch.Tensor) -> np.ndarray:
        return logits.float().numpy()

    def profile(self, context: list[int], tokens: list[int], rounds: int) -> dict[str, float]:
        """The shares of experts and linear layers, and the experts' time over their time alone.

        With no `context` the tokens are prefilled, and otherwise decoded after it.
        """
        samples = []
        for _ in range(rounds):
            if context:
                self.prefill(context)
            phase = self.decode if context else self.prefill
            with self._clocked() as (seconds, expert_calls):
                seconds["total"] = self._device.wall_seconds(functools.partial(phase, tokens))
            with torch.inference_mode():
                seconds["experts_alone"] = self._device.wall_seconds(
                    functools.partial(_replay, expert_calls)
                )
            samples.append(seconds)
        median = {part: statistics.median(s[part] for s in samples) for part in samples[0]}
        shares = {f"{part}_share": median[part] / median["total"] for part in ("experts", "linear")}
        return {**shares, "experts_time_over_alone": median["experts"] / median["experts_alone"]}

    @contextlib.contextmanager
    def _clocked(self) -> Iterator[tuple[dict[str, float], list[Any]]]:
        seconds, expert_calls = {"experts": 0.0, "linear": 0.0}, []

        # Module hooks would add more to the time than this does.
        def clocked(part: str, forward: Callable[..., Any]) -> Callable[..., Any]:
            def call(*arguments: Any) -> Any:
                start = time.perf_counter()
                result = forward(*arguments)
                seconds[part] += time.perf_counter() - start
                if part == "experts":
                    expert_calls.append((forward, arguments))
                return result

            return call

        parts = {
            module: "linear" if isinstance(module, torch.nn.Linear) else "experts"
            for name, module in self._model.named_modules()
            if isinstance(module, torch.nn.Linear) or name.endswith(".experts")
        }
        for module, part in parts.items():
            module.forward = clocked(part, module.forward)
        try:
            yield seconds, expert_calls
        finally:
            for module in parts:
                del module.forward


def _replay(calls: Sequence[Any]) -> None:
    for forward, arguments in calls:
        forward(*arguments)


class Stock(_TorchEngine):
    # batched_mm copies an expert's weights for every token, which a prompt cannot afford.
    variants: ClassVar[Mapping[str, Sequence[str]]] = {
        "prefill": ["grouped_mm", "eager"],
        "decode": ["grouped_mm", "eager", "batched_mm"],
    }

    def load(self) -> None:
        self._model = self._class.from_pretrained(self._name, dtype=self._dtype)

    def select(self, variant: str) -> None:
        self._model.set_experts_implementation(variant)

    def prefill(self, tokens: Sequence[int]) -> None:
        selected = self._model.config._experts_implementation
        if selected != "batched_mm":
            return super().prefill(tokens)
        self.select("grouped_mm")
        super().prefill(tokens)
        self.select(selected)


class Moekit(_TorchEngine):
    def __init__(self, format: str, threads: int, **options: Any) -> None:
        from moekit.kernels import CpuPool, load_model

        super().__init__(threads=threads, **options)
        self._format, self._pool = format, CpuPool(threads)
        self._load = lambda name: load_model(name, format, self._dtype, pool=self._pool)

    def load(self) -> None:
        self._model = self._load(self._name)

    def seconds_to_reopen(self, token: int) -> float:
        """Packs the model, and takes its place with the packed one."""
        from moekit.kernels.models import pack_model

        self._model = None
        machine.cache_dir().mkdir(parents=True, exist_ok=True)  # /tmp may be in memory.
        with tempfile.TemporaryDirectory(dir=machine.cache_dir()) as folder:
            pack_model(self._name, folder, self._format, pool=self._pool)
            self._name = folder
            return self.seconds_to_first_logits(token)
