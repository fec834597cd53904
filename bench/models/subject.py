"""The model that a run is about: its files for each engine, its text, and its float32 logits."""

import abc
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from moekit._cli import UsageError
from moekit._machine import require_memory
from moekit.bench.harness import display
from moekit.bench.models import real_model, stored
from moekit.bench.peers import llama_cpp
from moekit.kernels.checkpoints import Files
from moekit.kernels.models import cached_values, load_model, load_tokenizer, read_outline

# Limits on the KL from float32, which add up over a row's parts. The limit of a whole row is 1.5
# to 2.5 times what Granite 3.1 1B-A400M measures, and so small a model is more sensitive than most.
_EXPERTS_KL = {"float32": 0.001, "bf16": 0.001, "int8": 0.005, "int4": 0.075}
_DENSE_KL = {"exact": 0.0, "int8": 0.004, "int4": 0.25}
_DTYPE_KL = {"float32": 0.0, "bfloat16": 0.005, "float16": 0.005}
_GGUF_KL = {"Q8_0": 0.009, "Q4_0": 0.26, "Q4_K_M": 0.26}
_GGUF_ACTIVATIONS_KL = 0.009
_FEWER_BITS_KL = 0.35


class Subject(abc.ABC):
    name: str
    packed: bool  # Whether moekit's files for it are.
    vocabulary: int

    @abc.abstractmethod
    def cached_values(self, tokens: int) -> int:
        """The keys and values of one sequence, in all layers."""

    @abc.abstractmethod
    def weight_bytes(self, bits: int) -> int:
        """About the least that an engine holds, if its experts have weights of this width."""

    @abc.abstractmethod
    def text(self) -> list[int]: ...

    @abc.abstractmethod
    def logits(self, context: Sequence[int], tokens: Sequence[int]) -> torch.Tensor:
        """In float32, after each of `tokens`."""

    def forget_reference(self) -> None:
        """Frees the model behind `logits`."""
        vars(self).pop("_reference", None)

    @abc.abstractmethod
    def kl_limit(self, settings: Mapping[str, str]) -> float:
        """For an engine whose records have these settings."""

    @abc.abstractmethod
    def for_moekit(self, format: str | None) -> dict[str, Any]: ...

    @abc.abstractmethod
    def for_transformers(self) -> str:
        """Like the next, raises a `UsageError` if that peer cannot run this model."""

    @abc.abstractmethod
    def for_llama_cpp(self, format: str | None, target: str) -> llama_cpp.Source: ...


class Checkpoint(Subject):
    """A checkpoint, a packed folder or a GGUF file. Each is its own reference."""

    def __init__(
        self, name: str, gguf_file: str | None, text: Path, types: Mapping[str, str] | None = None
    ) -> None:
        self.name, self._text = name, text
        self._types = types or {}  # llama.cpp's, for each format that it is compared with.
        self._source: dict[str, Any] = {"name_or_dir": os.path.expanduser(name)}
        given = gguf_file or (name if name.endswith(".gguf") else None)
        self.gguf = Path(given).expanduser().absolute() if given else None
        if self.gguf and not self.gguf.is_file():
            raise UsageError(f"{self.gguf} is missing")
        if gguf_file:
            self._source["gguf_file"] = self.gguf
        try:
            self._outline = read_outline(**self._source)
            self.packed = self._outline.packed
            if self.gguf:
                self._weight_files = [self.gguf]
            else:
                files = Files.find(name, None)
                if not self.packed:
                    files.read_safetensors()  # Downloads them.
                self._folder = files.folder
                self._weight_files = sorted(files.folder.glob("*.safetensors"))
        except ValueError as error:
            raise UsageError(f"cannot load --model={name}: {error}") from error
        self._config = self._outline.skeleton.config
        self.vocabulary = self._config.get_text_config().vocab_size

    def cached_values(self, tokens: int) -> int:
        return cached_values(self._config, tokens)

    def weight_bytes(self, bits: int) -> int:
        stored = sum(path.stat().st_size for path in self._weight_files)
        if self.packed or self.gguf:
            return stored
        return stored * bits // (8 * self._outline.dtype.itemsize)

    def text(self) -> list[int]:
        try:
            tokenizer = load_tokenizer(**self._source)
        except Exception as error:  # Each kind of tokenizer has its own.
            raise UsageError(f"cannot load the tokenizer of {self.name}: {error}") from error
        return real_model.tokenize(tokenizer, self._text).tolist()

    def logits(self, context: Sequence[int], tokens: Sequence[int]) -> torch.Tensor:
        files = [(path.resolve(), path.stat().st_mtime_ns) for path in self._weight_files]
        identity = self.name, files, self._config.to_json_string(), [*context], [*tokens]
        with stored.building("logits", identity, ".npy") as (path, new):
            if new:
                count = len(context) + len(tokens)
                require_memory(4 * count * self.vocabulary, f"the reference of {count} tokens")
                display.note(f"computing float32 logits of {count} tokens ...")
                ids, model = torch.tensor([[*context, *tokens]]), self._reference
                if isinstance(model, real_model.RealModel):
                    logits = model.logits(ids, model.float32_experts)
                else:
                    logits = model(ids, use_cache=False).logits
                np.save(new, logits[0, len(context) :].numpy())
        return torch.from_numpy(np.load(path, mmap_mode="c"))

    @functools.cached_property
    def _reference(self) -> Any:
        if not (self.packed or self.gguf):
            return real_model.RealModel(self.name)
        format = None if self.packed else "bf16"
        try:
            model = load_model(**self._source, format=format, attn_implementation="sdpa")
        except ValueError as error:
            raise UsageError(f"cannot load --model={self.name}: {error}") from error
        for name, module in list(model.named_modules()):
            if hasattr(module, "cpu_layer"):
                if module.activation != "silu":
                    raise UsageError(f"--model={self.name} has no SiLU experts")
                model.set_submodule(name, _Float32Experts(module.cpu_layer))
            elif isinstance(module, torch.nn.Linear):
                plain = torch.nn.Linear(module.in_features, module.out_features, device="meta")
                plain.weight = torch.nn.Parameter(module.weight.clone().float(), False)
                plain.bias = module.bias
                model.set_submodule(name, plain)
        return model

    def kl_limit(self, settings: Mapping[str, str]) -> float:
        if "type" in settings:
            return _GGUF_KL.get(settings["type"], _GGUF_ACTIVATIONS_KL)
        limit = _DTYPE_KL[settings["dtype"]]
        format, dense = settings.get("format", "float32"), settings.get("dense_format", "exact")
        if format == "group4" or self.packed:  # The reference has these very weights.
            format = "int8"
        return limit + _EXPERTS_KL.get(format, _FEWER_BITS_KL) + _DENSE_KL[dense]

    def for_moekit(self, format: str | None) -> dict[str, Any]:
        return self._source

    def for_transformers(self) -> str:
        if self.packed or self.gguf:
            raise UsageError("it needs an unquantised checkpoint")
        return os.path.expanduser(self.name)

    def for_llama_cpp(self, format: str | None, target: str) -> llama_cpp.Source:
        if self.packed:
            raise UsageError("it cannot read a packed folder")
        path = self.gguf
        if path is None:
            assert format
            # One conversion serves all the files that llama.cpp will be asked for.
            paths = llama_cpp.gguf_files(self._folder, list(self._types.values()), target)
            path = paths[self._types[format]]
        return llama_cpp.Source(path, self._outline.top_k)


class _Float32Experts(torch.nn.Module):
    """Multiplies by a packed layer's values in torch, one expert at a time."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self._layer = layer

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        y = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            tokens, slots = torch.where(ids == expert)
            gate, up, down = self._layer.dequantize(expert)
            hidden = torch.nn.functional.silu(x[tokens] @ gate.T) * (x[tokens] @ up.T)
            y.index_add_(0, tokens, hidden @ down.T * weights[tokens, slots, None])
        return y
