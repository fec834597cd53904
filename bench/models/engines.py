"""A transformers model as an engine: stock, or from `load_model`. Both run through `generate`."""

import copy
import inspect
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers
import transformers.modeling_utils  # Slow, and no part of the time to load a model.

from moekit.bench.harness import machine
from moekit.bench.models.worker import Case, Engine, Variant

# The name of the cache among arguments and outputs, which transformers 5.27 changed.
CACHE = next(
    name
    for name in ("cache", "past_key_values")
    if name
    in inspect.signature(transformers.GenerationMixin.prepare_inputs_for_generation).parameters
)


class _Script(transformers.LogitsProcessor):
    """Notes when each step's logits arrive, and makes the next token of each row the likeliest."""

    def __init__(self, rows: torch.Tensor, logits: list[np.ndarray] | None) -> None:
        self._following = rows.roll(-1, 1).T.contiguous()[..., None].unbind()
        self._logits = logits
        self.times: list[float] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        step = len(self.times)
        if scores.is_cuda and step in (0, len(self._following) - 1):  # Only these times count.
            torch.cuda.synchronize(scores.device)
        self.times.append(time.perf_counter())
        if step and self._logits is not None:
            self._logits.append(scores[-1].cpu().numpy().copy())
        return scores.scatter_(1, self._following[step], torch.inf)


def _tensors(layer: Any) -> list[torch.Tensor]:
    """A cache layer's keys and values. A recurrent layer has none."""
    found = (getattr(layer, name, None) for name in ("keys", "values"))
    return [tensor for tensor in found if tensor is not None]


def _sequence_bytes(layer: Any) -> int:
    paged = getattr(layer, "paged", None)  # It may store a narrower type than it gives.
    return sum(
        t[0].numel() * (t if paged is None else paged).dtype.itemsize for t in _tensors(layer)
    )


def _dense_format(module: Any) -> str | None:
    return getattr(getattr(module, "matrix", None), "format", None)


def later_layers(source: Mapping[str, Any], first: int) -> torch.Tensor:
    """A mask of the experts from layer `first` on. As in llama.cpp, dense layers count too."""
    from moekit.kernels.models import read_outline

    rows = [
        [int(name.split("layers.")[1].split(".")[0]) >= first] * module.num_experts
        for name, module in read_outline(**source).skeleton.named_modules()
        if hasattr(module, "has_gate")
    ]
    return torch.tensor(rows)


class _TorchEngine(Engine):
    def __init__(self, dtype: str, threads: int, device: str = "cpu") -> None:
        torch.set_num_threads(threads)
        self._device = torch.device(device)
        transformers.logging.disable_progress_bar()
        self._dtype = getattr(torch, dtype)
        self._model: Any = None
        self._context: tuple[int, ...] = ()
        self._filled: dict[tuple[int, ...], Any] = {(): None}  # The cache after each context.
        self._cache_bytes = 0

    def _start(self, model: Any) -> None:
        # A checkpoint's own settings could sample, penalise or stop early.
        model.generation_config = transformers.GenerationConfig(do_sample=False)
        self._model, start = model, time.perf_counter()
        # On a GPU, a second token brings in whatever decoding compiles or captures.
        self._generate([[0]], 1 if self._device.type == "cpu" else 2)
        self._first_token_seconds = time.perf_counter() - start

    def first_token_seconds(self) -> float:
        return self._first_token_seconds

    def select(self, case: Case, variant: Variant) -> None:
        self._context = case.context
        if case.context not in self._filled:
            self._filled[case.context] = self._generate([case.context], 1)

    def prefill_seconds(self, tokens: Sequence[int]) -> float:
        start = time.perf_counter()
        self._generate([tokens], 1)
        return time.perf_counter() - start

    @torch.no_grad()
    def prefill_logits(self, tokens: Sequence[int], outputs: int) -> np.ndarray:
        result = self._model(torch.tensor([tokens], device=self._device), logits_to_keep=outputs)
        logits: np.ndarray = result.logits[0].float().cpu().numpy()
        return logits

    def decode(self, rows: Sequence[Sequence[int]], logits: list[np.ndarray] | None) -> float:
        cache = copy.deepcopy(self._filled[self._context])
        script = _Script(torch.tensor(rows, device=self._device), logits)
        if cache is not None and len(rows) > 1:
            # Paged copies would share their memory. Reading a layer's tensors makes them plain.
            for layer in cache.layers:
                _tensors(layer)
            cache.batch_repeat_interleave(len(rows))
        prompts = [(*self._context, row[0]) for row in rows]
        options = {} if cache is None else {CACHE: cache}
        cache = self._generate(prompts, len(rows[0]), logits_processor=[script], **options)
        if self._device.type == "cpu":
            self._cache_bytes = sum(map(_sequence_bytes, cache.layers))
        return script.times[-1] - script.times[0]

    def token_bytes(self) -> float:
        model = self._model
        top_k = model.config.get_text_config().num_experts_per_tok
        read = (m for m in model.modules() if not isinstance(m, torch.nn.Embedding))
        return self._cache_bytes + sum(self._bytes(module, top_k) for module in read)

    def _bytes(self, module: Any, top_k: int) -> float:
        """What a token reads of the module itself, without its children."""
        size = sum(parameter.nbytes for parameter in module.parameters(recurse=False))
        return float(size * top_k / module.num_experts if hasattr(module, "has_gate") else size)

    def _generate(self, prompts: Sequence[Sequence[int]], tokens: int, **options: Any) -> Any:
        """Returns the cache."""
        ids = torch.tensor(prompts, device=self._device)
        options |= {"max_new_tokens": tokens, "return_dict_in_generate": True}
        result = self._model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        result.sequences.cpu()  # The caller's clock must include the GPU's work.
        return result[CACHE]


class Stock(_TorchEngine):
    def load(self, source: str) -> None:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=self._dtype)
        self._start(model.to(self._device))

    def settings(self, case: Case) -> Mapping[str, Sequence[str]]:
        # batched_mm copies an expert's weights for every token, which a prompt cannot afford.
        return {"experts": ["grouped_mm", "eager", *["batched_mm"] * (case.phase == "decode")]}

    def select(self, case: Case, variant: Variant) -> None:
        self._model.set_experts_implementation("grouped_mm")
        super().select(case, variant)
        self._model.set_experts_implementation(variant["experts"])


class Moekit(_TorchEngine):
    """Runs on a GPU if `n_cpu_moe` is given, with that many first layers' experts on the CPU."""

    def __init__(
        self,
        format: str | None,
        dense_format: str,
        dtype: str,
        threads: int,
        n_cpu_moe: int | None = None,
    ) -> None:
        from moekit.kernels import CpuPool, load_model

        super().__init__(dtype, threads, "cpu" if n_cpu_moe is None else "cuda")
        self._load_model, self._n_cpu_moe = load_model, n_cpu_moe
        self._options: dict[str, Any] = {"format": format, "pool": CpuPool(threads)}
        if dense_format != "exact":
            self._options["dense_format"] = dense_format

    def load(self, source: Mapping[str, Any]) -> None:
        """`source` has the arguments of `load_model` that name the files."""
        self._model, self._source = None, source
        options = {"dtype": self._dtype, "device": self._device, **self._options}
        if self._n_cpu_moe is not None:
            options["gpu_experts"] = later_layers(source, self._n_cpu_moe)
        self._start(self._load_model(**source, **options))

    def formats(self) -> tuple[str, str]:
        """Of the experts and of the dense layers, which a packed model decides for itself."""
        modules = list(self._model.modules())
        experts = next(m.format for m in modules if hasattr(m, "cpu_layer"))
        return experts, next(filter(None, map(_dense_format, modules)), "exact")

    def seconds_to_reopen(self) -> float:
        """Packs the model, times loading that, and goes back to the checkpoint."""
        from moekit.kernels.models import pack_model

        self._model, source = None, self._source
        machine.cache_dir().mkdir(parents=True, exist_ok=True)  # /tmp may be in memory.
        with tempfile.TemporaryDirectory(dir=machine.cache_dir()) as folder:
            pack_model(**source, destination=folder, **self._options)
            seconds = self.seconds_to_load({"name_or_dir": folder})
        self.load(source)
        return seconds

    def _bytes(self, module: Any, top_k: int) -> float:
        from moekit.kernels.cpu_matmul import packed_bytes

        if hasattr(module, "cpu_layer"):
            return float(module.cpu_layer.nbytes * top_k / module.num_experts)
        if format := _dense_format(module):
            return packed_bytes(format, *module.matrix.shape)
        if hasattr(module, "matrix"):
            return float(module.matrix.nbytes)
        return super()._bytes(module, top_k)
