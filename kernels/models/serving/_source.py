"""A model's name and options, in a form that another process can load it from."""

import math
from typing import Any

import torch
import transformers

from moekit.kernels.cpu_moe import CpuPool
from moekit.kernels.models._checkpoint import find_described_files, read_skeleton
from moekit.kernels.models._load import load_model
from moekit.kernels.models._pretrained import read_generation_config
from moekit.kernels.models._tokenizer import load_tokenizer

EXACT = "exact"


class Source:
    """Reads a model's configuration and tokenizer now, and its weights in `load`.

    The options are `load_model`'s, with `threads` for its pool and "exact" as a `dense_format`.
    Those that are left out or None take the fastest setting.
    """

    def __init__(self, name: str, threads: int | None = None, **options: Any) -> None:
        options = {key: value for key, value in options.items() if value is not None}
        where = {key: options.get(key) for key in ("gguf_file", "revision")}
        files, gguf_file, _ = find_described_files(name, **where)
        self.name, self._threads = name, threads
        self._options = _fastest(options, gguf_file is None and files.is_packed())
        self.config = read_skeleton(files).config
        self.generation_config = read_generation_config(files.folder)
        if self.generation_config is None:
            self.generation_config = transformers.GenerationConfig.from_model_config(self.config)
        if not self.generation_config.do_sample:  # Any temperature then comes from the user.
            self.generation_config.temperature = None
        self.tokenizer = load_tokenizer(name, **where)
        # Dropping spaces would change the answer, and with it the tokens of the next prompt.
        self.tokenizer.clean_up_tokenization_spaces = False
        longest = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        # The most tokens of a prompt and its answer together.
        self.context: int | None = min(
            filter(None, [options.get("context"), longest]), default=None
        )

    def load(self) -> Any:
        pool = CpuPool(self._threads) if self._threads else None
        model = load_model(self.name, pool=pool, **self._options)
        model.generation_config = self.generation_config
        return model


def _fastest(options: dict[str, Any], is_packed: bool) -> dict[str, Any]:
    needs_cpu = options.get("dense_format", EXACT) != EXACT
    device = options.get("device", "cuda" if torch.cuda.is_available() and not needs_cpu else "cpu")
    defaults: dict[str, Any] = {"device": device} | ({} if is_packed else {"format": "int4"})
    if device != "cpu":
        defaults["gpu_experts"] = "auto"
    elif not is_packed:
        defaults["dense_format"] = "int8"
    chosen = defaults | options
    if chosen.get("dense_format") == EXACT:
        del chosen["dense_format"]
    return chosen


def sampling(temperature: float | None) -> dict[str, Any]:
    """`generate`'s settings: 0 is greedy, more is sampling, and None leaves the model's own."""
    if temperature is None:
        return {}
    if not 0 <= temperature < math.inf:
        raise ValueError(f"the temperature must be 0 or more, got {temperature}")
    return {"do_sample": temperature > 0, "temperature": temperature or 1.0}


def room_to_answer(prompt_tokens: int, wanted: int, context: int | None) -> int:
    """How many of the `wanted` new tokens fit the context. It is an error if none does."""
    if context is None:
        return wanted
    if prompt_tokens >= context:
        raise ValueError(
            f"the prompt has {prompt_tokens} tokens, but the context holds {context}, "
            "with the answer"
        )
    return min(wanted, context - prompt_tokens)
