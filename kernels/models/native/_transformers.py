"""What the native step and the graphs assume of transformers beyond its public interface."""

import contextlib
import copy
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# The argument that carries the cache, by its newer name and its older one.
CACHE_NAMES = ("cache", "past_key_values")
# The method that `generate` calls once, to make its list of criteria.
STOPPING_CRITERIA = "_get_stopping_criteria"
# The layers of a cache that hold nothing but keys and values: all of them, or a window's.
GROWING_LAYERS = DynamicLayer, DynamicSlidingWindowLayer
# Those whose state keeps its size. Not every version has both.
_STEADY_LAYERS = ("LinearAttentionLayer", "DummyLayer")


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


def stop_switching_experts(model: Any) -> None:
    """`generate` would edit the configuration around each decode, for experts that are gone."""
    model.set_experts_implementation("eager")


def stopping_criteria(model: Any, generation_config: Any, *others: Any, **options: Any) -> Any:
    """The stock `STOPPING_CRITERIA`, and the settings of the call of `generate` that asks."""
    method = getattr(type(model), STOPPING_CRITERIA)
    return method(model, generation_config, *others, **options), generation_config


def is_sampling_loop() -> bool:
    """Whether the criterion that asks was called by the loop for greedy search and sampling.

    That loop asks its criteria after each step, and before it streams or returns the token.
    """
    return sys._getframe(3).f_code is transformers.GenerationMixin._sample.__code__


def is_steady(layer: Any) -> bool:
    """Whether a step leaves the sizes of this layer of a cache as they are."""
    if type(layer) in GROWING_LAYERS:  # A layer of the model that has no attention of its own.
        return not layer.get_seq_length()
    return type(layer).__name__ in _STEADY_LAYERS and not getattr(layer, "record_past", False)


def appender(cache: Any) -> Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]:
    """The cache's `update`, except that an empty layer keeps the new tensors rather than a copy."""

    def append(keys: Tensor, values: Tensor, index: int) -> Any:
        layer = cache.layers[index]
        if layer.is_initialized or layer.is_sliding:
            return cache.update(keys, values, index)
        layer.keys, layer.values, layer.is_initialized = keys, values, True
        layer.dtype, layer.device = keys.dtype, keys.device
        return keys, values

    return append


def slide(layer: Any, first: int, length: int) -> int:
    """Does a sliding layer's bookkeeping for a step. Returns the new `first` of its keys."""
    layer.cumulative_length = length
    return first if layer.record_past else max(length - int(layer.sliding_window) + 1, first)


class BufferLayer(CacheLayerMixin):
    """Like transformers' static layer, for one step on given buffers and at a given position."""

    is_compileable = True

    def __init__(self, like: Any, keys: Tensor, values: Tensor, length: Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True
        self.is_sliding, self._length, self._is_updated = like.is_sliding, length, False
        if like.is_sliding:
            self.sliding_window = like.sliding_window

    def lazy_initialization(self, *states: Any, **options: Any) -> None:
        pass

    def update(self, keys: Tensor, values: Tensor, *others: Any, **options: Any) -> Any:
        if self._is_updated:
            raise ValueError("it stores several keys for a token")
        self._is_updated = True
        pairs = (self.keys, keys), (self.values, values)
        return tuple(held.index_copy_(2, self._length, new) for held, new in pairs)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Any:
        return self._length[0] + 1 if self._is_updated else self._length[0]

    def get_max_length(self) -> int:
        return self.keys.shape[2]


@contextlib.contextmanager
def token_attention(
    attend: Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor],
) -> Iterator[None]:
    """In this thread, `attend` takes the place of "sdpa" for one query and a plain mask.

    It takes queries `[batch, heads, size]`, keys, values, a mask `[batch, keys]` and the scale.
    """
    thread = threading.get_ident()

    def forward(module: Any, q: Tensor, k: Tensor, v: Tensor, *others: Any, **options: Any) -> Any:
        mask: Any = others[0] if len(others) == 1 else options.get("attention_mask")
        is_plain = (
            threading.get_ident() == thread
            and len(others) <= 1
            and isinstance(mask, Tensor)
            and (mask.dtype, mask.shape) == (torch.bool, (len(q), 1, 1, k.shape[2]))
            and q.shape[2] == 1
            and not options.get("dropout")
            and all(options.get(name) is None for name in ("position_bias", "softcap"))
        )
        if not is_plain:
            return sdpa_attention_forward(module, q, k, v, *others, **options)
        scale = options.get("scaling") or q.shape[-1] ** -0.5
        return attend(q[:, :, 0], k, v, mask[:, 0, 0], scale)[:, None], None

    if ALL_ATTENTION_FUNCTIONS["sdpa"] is not sdpa_attention_forward:
        yield
        return
    ALL_ATTENTION_FUNCTIONS["sdpa"] = forward
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]


def with_layers(cache: Any, layers: list[Any]) -> Any:
    other = copy.copy(cache)
    other.layers = layers
    return other


def stock_tensor(name: str) -> property:
    """A tensor of a cache layer whose `release` turns it back into the stock layer."""

    def read(layer: Any) -> Any:
        return getattr(layer.release(), name)

    def write(layer: Any, tensor: Any) -> None:
        setattr(layer.release(), name, tensor)

    return property(read, write)
