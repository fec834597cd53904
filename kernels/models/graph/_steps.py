"""The two kinds of step that a graph can hold: the fused one, and a model's own modules."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from moekit.kernels.decoder.description import Softmax
from moekit.kernels.gpu_decoder import Prompt, Slots, ops_for
from moekit.kernels.models.graph import _cache
from moekit.kernels.models.graph._capture import SyncGuard
from moekit.kernels.models.graph._describe import Described
from moekit.kernels.models.graph._prompts import PromptGraphs
from moekit.kernels.models.native import _cache as _native_cache
from moekit.kernels.models.native import _calls, _transformers
from moekit.kernels.models.native._snapshot import Snapshot

# The class of the model's result, and its fields but for the cache.
Output = tuple[type, dict[str, Any]]
_TAKEN = _calls.TAKEN | {"logits_to_keep"}


class FusedStep:
    """The model as a `GpuDecoder`."""

    # Its attention reads only the keys that exist, so a large context costs no time.
    slack = math.inf

    def __init__(self, model: Any, described: Described, has_cpu_experts: bool) -> None:
        self._base, self._described = model.base_model, described
        # The CPU's experts take longer than the launches, and a graph could not stream them.
        self._captures_prompts = not has_cpu_experts
        self._prompts: PromptGraphs | None = None

    def declines(self, named: dict[str, Any]) -> str | None:
        if unknown := named.keys() - _TAKEN:
            return f"the call has the argument {min(unknown)}"
        kept = named.get("logits_to_keep", 0)
        return None if type(kept) is int and kept >= 0 else "logits_to_keep is not a count"

    def _embed(self, named: dict[str, Any]) -> Tensor:
        x = named.get("inputs_embeds")
        x = self._base.embed_tokens(named["input_ids"]) if x is None else x
        multiplier = self._described.embedding_multiplier
        embedded: Tensor = x if multiplier == 1 else x * multiplier
        return embedded

    def _angles(self, x: Tensor, positions: Tensor) -> Any:
        """The module takes its result's type from the tokens, whose values it does not read."""
        return self._base.rotary_emb(x.new_empty((), dtype=torch.float32).expand_as(x), positions)

    def token(
        self, model: Any, named: dict[str, Any], context: _cache.Context, guard: SyncGuard
    ) -> tuple[Output, list[Tensor]]:
        x, positions = self._embed(named), named.get("position_ids", context.length[None])
        with guard:
            cos, sin = self._angles(x, positions)
        slots = Slots(list(context.buffers.values()), context.length, context.mask)
        decoder = self._described.decoder
        logits = decoder.logits(decoder.hidden_states(x, cos, sin, slots))
        return (self._described.result, {"logits": logits}), []

    def prompt(self, model: Any, named: dict[str, Any]) -> tuple[Output, Any] | None:
        """Runs any number of tokens at once. Returns None if the call needs transformers."""
        decoder, cache, past = self._described.decoder, named.get("cache"), 0
        if cache is None and _calls.setting(model, named, "use_cache"):
            cache = transformers.DynamicCache(config=self._base.config)
        if cache is not None:
            if (found := _native_cache.find_layers(cache, enumerate(decoder.windows))) is None:
                return None
            _, past = found
        x = self._embed(named)
        if x.dtype is not decoder.ops.dtype or (places := _calls.places(named, x, past)) is None:
            return None
        cos, sin = self._angles(x, places[0])
        prompt = Prompt(len(x), None if cache is None else _transformers.appender(cache), places[1])
        is_plain = not past and prompt.mask is None
        if self._captures_prompts and is_plain and PromptGraphs.suit(decoder, x):
            prompts = self._prompts or PromptGraphs(decoder, cos.shape[-1], x.device)
            self._prompts = None  # If the capture runs out of memory, its pool cannot be reused.
            hidden = prompts.run(x, cos, sin, prompt)
            self._prompts = prompts
        else:
            hidden = decoder.hidden_states(x, cos, sin, prompt)
        logits = decoder.logits(hidden[:, -named.get("logits_to_keep", 0) :])
        return (self._described.result, {"logits": logits}), cache


def state_of(layers: list[Any], device: torch.device) -> tuple[list[Tensor], tuple[Any, ...]]:
    """The layers' tensors on the device, and a summary of all else that they hold."""
    tensors, summary = [], []
    for value in _values(layers):
        if isinstance(value, Tensor) and value.device == device:
            tensors.append(value)
            summary.append((value.shape, value.dtype))
        else:
            summary.append(value if isinstance(value, int | None) else repr(value))  # type: ignore[arg-type]
    return tensors, tuple(summary)


def _values(layers: list[Any]) -> Iterator[Any]:
    for layer in layers:
        for value in vars(layer).values():
            yield from value.values() if isinstance(value, dict) else [value]


def steady_layers(cache: Any, context: _cache.Context) -> list[Any]:
    """Those that are not bound, such as a linear attention's."""
    return [layer for index, layer in enumerate(cache.layers) if index not in context.buffers]


def _attend(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """torch's attention with a mask copies shared key heads, and reads each in one block."""
    last = q.new_full((1,), keys.shape[2] - 1, dtype=torch.int64)
    softmax, ops = Softmax(q.shape[1], scale), ops_for(q.device, q.dtype)
    return ops.attend(softmax, q.contiguous(), (keys, values), last, mask.contiguous()).contiguous()


class ModuleStep:
    """The model's own `forward`, which sees the context's buffers as a static cache."""

    # Its attention reads the whole capacity.
    slack = 2.0

    def __init__(self, model: Any) -> None:
        self._cache_name = _transformers.cache_name(type(model).forward)
        self._attention = model.config.get_text_config()._attn_implementation
        self._rehearsed: Snapshot | None = None

    def declines(self, named: dict[str, Any]) -> str | None:
        if self._attention not in ("sdpa", "eager"):
            return f"attn_implementation is {self._attention!r}"
        for name, value in named.items():
            # A tensor that grew with the context would need a new graph for each token.
            is_fixed = isinstance(value, Tensor) and value.shape[-1:] == (1,) and name != "labels"
            is_known = name in ("cache", "attention_mask", "inputs_embeds")
            if not (is_known or is_fixed or isinstance(value, int | str)):
                return f"the call has the argument {name}"
        return None

    def token(
        self, model: Any, named: dict[str, Any], context: _cache.Context, guard: SyncGuard
    ) -> tuple[Output, list[Tensor]]:
        """Also returns the new state of the steady layers, whose old state it may overwrite."""
        cache = named["cache"]
        tensors, summary = state_of(steady_layers(cache, context), context.device)
        layers = [
            _transformers.BufferLayer(layer, *context.buffers[index], context.length)
            if index in context.buffers
            else copy.deepcopy(layer, {id(tensor): tensor for tensor in tensors})
            for index, layer in enumerate(cache.layers)
        ]
        twin = _transformers.with_layers(cache, layers)
        options = {name: value for name, value in named.items() if name != "cache"}
        options |= {self._cache_name: twin, "attention_mask": context.mask, "return_dict": True}
        with guard, _transformers.token_attention(_attend):
            result = type(model).forward(model, **options)

        states, new_summary = state_of(steady_layers(twin, context), context.device)
        if new_summary != summary or vars(twin).keys() != vars(cache).keys():
            raise ValueError("its cache changes shape with each token")
        if not guard.is_capturing:
            self._rehearsed = Snapshot(list(model.modules())[1:])
        elif self._rehearsed and not self._rehearsed.holds():
            raise ValueError("its modules change with each token")
        fields = dict(result)
        if fields.pop(self._cache_name, None) is not twin:
            raise ValueError("it does not return the cache that it was given")
        if not all(isinstance(value, Tensor | int | float) for value in fields.values()):
            raise ValueError("its result holds more than tensors")
        return (type(result), fields), states
