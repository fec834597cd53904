"""Overrides of a model's `forward` that run all its layers, and its head, as one native job."""

import warnings
from typing import Any

import transformers
from torch import Tensor, nn

from moekit.kernels.base.cpu import CpuPool
from moekit.kernels.models.native import _cache, _calls, _probe, _run, _transformers, _wiring
from moekit.kernels.models.native._parts import (
    MODEL_CALL,
    AttentionPart,
    FeedForwardPart,
    ModelCall,
    Override,
    check_unedited,
    is_plain_input,
    stored_dtype,
)
from moekit.kernels.models.native._snapshot import Hooks, Snapshot
from moekit.kernels.models.native._wiring import Wiring

_RECORDED = {"output_attentions": AttentionPart, "output_router_logits": FeedForwardPart}
# In these kinds of layer, padding never reaches a real token.
_MASKED_LAYERS = frozenset({"full_attention", "sliding_attention", "linear_attention"})


class _Whole(Override):
    """A model whose layers run as one job while nothing in them is hooked, adapted or unknown."""

    taken = _calls.TAKEN

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._cache_name = _transformers.cache_name(self.stock)
        self._snapshot: Snapshot | None = None
        self._hooks = Hooks([])
        self._wiring: Wiring | None = None

    def check(self) -> Wiring:
        raise NotImplementedError

    def _checked(self, modules: list[nn.Module]) -> Wiring:
        check_unedited(modules)
        return self.check()

    def wiring(self) -> Wiring | None:
        if self._snapshot is not None and not self._snapshot.holds():
            self._snapshot = None
        if self._snapshot is None:
            modules = list(self.module.modules())
            self._hooks = Hooks(modules[1:])
            if self._hooks:  # The check would call them.
                return None
            self._wiring, self._reason = _probe.attempt(lambda: self._checked(modules[1:]))
            # The step calls this module itself, and some kinds rewrite their buffers in every call.
            rotary = getattr(self.module.base_model, "rotary_emb", None)
            self._snapshot = Snapshot(module for module in modules if module is not rotary)
        return None if self._hooks else self._wiring

    def reason(self) -> str:
        return "a module is hooked" if self._hooks else self._reason

    def run(
        self, named: dict[str, Any], kept_logits: Any = None
    ) -> tuple[Wiring, Tensor, Any] | None:
        """Returns the hidden states or the logits, and the cache; None for an unusual call."""
        if not named.keys() <= self.taken or any(
            _calls.setting(self.module, named, name) for name in _calls.OUTPUTS
        ):
            return None
        if MODEL_CALL.get().stand_in or ("input_ids" in named) == ("inputs_embeds" in named):
            return None
        wiring, base = self.wiring(), self.module.base_model
        if wiring is None or self._snapshot is None or self._snapshot.needs_gradients():
            return None
        x = (
            base.embed_tokens(named["input_ids"])
            if "input_ids" in named
            else named["inputs_embeds"]
        )
        if not is_plain_input(x, wiring.decoder.hidden):
            return None
        cache, layers, past = named.get("cache"), None, 0
        if cache is None and _calls.setting(self.module, named, "use_cache"):
            cache = transformers.DynamicCache(config=base.config)
        if cache is not None:
            windows = ((part.module.layer_idx, part.window) for part in wiring.attentions)
            if (found := _cache.find_layers(cache, windows)) is None:
                return None
            layers, past = found
        if (places := _calls.places(named, x, past)) is None:
            return None
        positions, mask = places
        cos, sin = base.rotary_emb(x.float(), positions)
        if cos.shape[-1] != wiring.attentions[0].angles:
            return None
        if wiring.embedding_multiplier != 1:
            x = x * wiring.embedding_multiplier
        kept = 0 if kept_logits is None else min(kept_logits or x.shape[1], x.shape[1])
        stored, batch = stored_dtype(wiring.decoder, x.dtype), _run.Batch(x, cos, sin, mask)
        y = _run.run_batch(
            wiring.decoder, batch, layers, stored, is_residual=True, kept_logits=kept
        )
        return wiring, y, cache

    def result(self, named: dict[str, Any], wiring: Wiring, cache: Any, **values: Tensor) -> Any:
        result = wiring.result(**values, **{self._cache_name: cache})
        return (
            result if _calls.setting(self.module, named, "return_dict", True) else result.to_tuple()
        )


class _Layers(_Whole):
    def check(self) -> Wiring:
        return _wiring.check_layers(self.module, self.stock)

    def status(self) -> str:
        if self.wiring():
            return "native step: all layers run as one job"
        return f"no native step, since {self.reason()}; each part below says where it runs"

    def call(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        named = _calls.by_name(self.parameters, arguments, options)
        if done := self.run(named):
            wiring, hidden, cache = done
            return self.result(named, wiring, cache, last_hidden_state=self.module.norm(hidden))
        mask: Any = named.get("attention_mask")
        kinds = getattr(self.module.config, "layer_types", None)
        is_padding = isinstance(mask, Tensor) and mask.dim() == 2
        real = mask.bool() if is_padding and _MASKED_LAYERS.issuperset(kinds or ()) else None
        recorded = tuple(
            kind for name, kind in _RECORDED.items() if _calls.setting(self.module, named, name)
        )
        token = MODEL_CALL.set(ModelCall(real, recorded, MODEL_CALL.get().stand_in))
        try:
            return self.stock(*arguments, **options)
        finally:
            MODEL_CALL.reset(token)


class _LayersAndHead(_Whole):
    taken = _calls.TAKEN | {"logits_to_keep"}

    def __init__(self, module: Any, layers: _Layers) -> None:
        super().__init__(module)
        self._layers = layers

    def check(self) -> Wiring:
        layers = self._layers.wiring()
        if layers is None or self.module.base_model is not self._layers.module:
            raise ValueError("the layers are not one job")
        return _wiring.check_head(self.module, self.stock, layers)

    def status(self) -> str:
        if self.wiring():
            return "native step: the head joins the layers' job"
        return f"the head runs by itself, since {self.reason()}"

    def call(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        named = _calls.by_name(self.parameters, arguments, options)
        kept = named.get("logits_to_keep", 0)
        if type(kept) is int and kept >= 0 and (done := self.run(named, kept)):
            wiring, logits, cache = done
            return self.result(named, wiring, cache, logits=logits)
        return self.stock(*arguments, **options)


def _is_feed_forward(module: nn.Module) -> bool:
    return "experts" in module._modules or "down_proj" in module._modules


def _warn_when_moved(model: Any) -> None:
    def apply(*arguments: Any, **options: Any) -> Any:
        before = model.device
        type(model)._apply(model, *arguments, **options)
        if before.type == "cpu" and model.device.type == "cuda":
            warnings.warn(
                "this model was loaded for the CPU, so on a GPU it has no CUDA graph and decodes "
                'several times slower than with load_model(..., device="cuda"). To keep `pipeline` '
                'from moving it, give that device="cpu"',
                stacklevel=4,
            )
        return model

    model._apply = apply


def install(model: Any, pool: CpuPool) -> None:
    """Gives a model on the CPU its native parts, and checks each against the module it replaces."""
    _warn_when_moved(model)
    base = model.base_model
    hidden, rotary = model.get_input_embeddings().embedding_dim, getattr(base, "rotary_emb", None)
    for layer in getattr(base, "layers", ()):
        for name, module in layer.named_children():
            if _is_feed_forward(module):
                FeedForwardPart(module, hidden, pool).decoder()
            elif "attn" in name.split("_")[-1:] or hasattr(module, "layer_idx"):
                AttentionPart(module, hidden, pool, rotary).decoder()
    if base is not model:
        _LayersAndHead(model, _Layers(base)).wiring()
