"""What the native step assumes of transformers beyond its public interface."""

import inspect
from collections.abc import Callable
from typing import Any

import transformers
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

# The argument that carries the cache, by its newer name and its older one.
CACHE_NAMES = ("cache", "past_key_values")


def cache_name(forward: Callable[..., Any]) -> str:
    return CACHE_NAMES[CACHE_NAMES[0] not in inspect.signature(forward).parameters]


def is_output_recorder(hook: Callable[..., Any]) -> bool:
    """One call with an `output_...` option leaves such hooks for good. They idle in other calls."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def window_of(config: Any, index: int) -> int | None:
    """A layer's sliding window, 0 if it has none, or None if its cache is of another kind."""
    layers = transformers.DynamicCache(config=config).layers
    if index >= len(layers) or getattr(config, "attention_chunk_size", None):
        return None
    if type(layers[index]) is DynamicSlidingWindowLayer:
        return int(layers[index].sliding_window)
    return 0 if type(layers[index]) is DynamicLayer else None
