"""A model's name and options, in a form that another process can load it from."""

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
        self.generation_config = read_generation_config(
            files.folder
        ) or transformers.GenerationConfig.from_model_config(self.config)
        self.tokenizer = load_tokenizer(name, **where)
        longest = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        # The most tokens of a prompt and its answer together.
        self.context: int | None = min(
            filter(None, [options.get("context"), longest]), default=None
        )

    def load(self) -> Any:
        pool = CpuPool(self._threads) if self._threads else None
        return load_model(self.name, pool=pool, **self._options)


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
