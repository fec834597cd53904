"""Describes how a model joins its parts, and checks that against the model's own `forward`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moekit.kernels.decoder import Decoder
from moekit.kernels.decoder.description import Block, Head
from moekit.kernels.models.native import _describe
from moekit.kernels.models.native._parts import (
    MODEL_CALL,
    AttentionPart,
    FeedForwardPart,
    ModelCall,
    Part,
)

NORMS = ("input_layernorm", "post_attention_layernorm")
UNKNOWN = "its layers are joined in a way that the native step does not know"


@dataclasses.dataclass(frozen=True)
class Wiring:
    """Each block adds to the residual stream. `result` is the class that `forward` returns."""

    decoder: Decoder
    attentions: Sequence[AttentionPart]
    embedding_multiplier: float
    result: type


def _parts_of(layer: Any) -> list[Part]:
    parts = [
        vars(child).get("forward") for name, child in layer.named_children() if name not in NORMS
    ]
    parts.sort(key=lambda part: not isinstance(part, AttentionPart))
    has_own_weights = bool(list(layer.parameters(recurse=False)))
    if has_own_weights or list(map(type, parts)) != [AttentionPart, FeedForwardPart]:
        raise ValueError("not every layer is a native attention and a native feed-forward module")
    return parts


def _run_with_stand_ins(stock: Any, base: Any, ids: Tensor) -> Any:
    """Runs the model with a cheap function in place of each part, which checks what it is given."""
    positions = torch.arange(ids.shape[1])[None]

    def stand_in(part: Any, x: Tensor, named: dict[str, Any]) -> Any:
        if isinstance(part, AttentionPart):
            angles = zip(named["position_embeddings"], base.rotary_emb(x, positions), strict=True)
            is_causal, keys = part.padding_in(named.get("attention_mask"), x, 0)
            if not (
                all(torch.equal(*pair) for pair in angles)
                and is_causal
                and (keys is None or keys.all())
            ):
                raise ValueError(UNKNOWN)
        return part.as_result(_stand_in(part, x))

    token = MODEL_CALL.set(ModelCall(stand_in=stand_in))
    try:
        return stock(input_ids=ids, use_cache=False, return_dict=True)
    finally:
        MODEL_CALL.reset(token)


def _stand_in(part: Part, x: Tensor) -> Tensor:
    return x.cos() if isinstance(part, AttentionPart) else x.flip(-1).sin()


def some_ids(base: Any) -> Tensor:
    return torch.linspace(0, base.embed_tokens.num_embeddings - 1, 7).long()[None]


def check_layers(base: Any, stock: Any) -> Wiring:
    """Raises ValueError unless all of the base model's layers can run as one job."""
    _describe.members(base, ("embed_tokens", "layers", "norm", "rotary_emb"))
    ids, multiplier = some_ids(base), float(getattr(base, "embedding_multiplier", 1))
    x, blocks, parts = base.embed_tokens(ids) * multiplier, [], []
    for index, layer in enumerate(base.layers):
        scale = float(getattr(layer, "residual_multiplier", 1))
        for part, name in zip(_parts_of(layer), NORMS, strict=True):
            if (decoder := part.decoder()) is None:
                raise ValueError(f"part of layer {index} runs in transformers")
            norm = getattr(layer, name)
            blocks.append(Block(decoder.blocks[0].op, _describe.norm(norm), scale))
            parts.append(part)
            x = x + _stand_in(part, norm(x)) * scale
    result = _run_with_stand_ins(stock, base, ids)
    if not torch.equal(result.last_hidden_state, base.norm(x)):
        raise ValueError(UNKNOWN)
    attentions = [part for part in parts if isinstance(part, AttentionPart)]
    return Wiring(
        Decoder(parts[0].hidden, blocks, parts[0].pool), attentions, multiplier, type(result)
    )


def check_head(model: Any, stock: Any, layers: Wiring) -> Wiring:
    """Raises ValueError unless the head can join the layers' job."""
    base = model.base_model
    _describe.members(model, (model.base_model_prefix, "lm_head"))
    scaling = float(getattr(model.config, "logits_scaling", 1))
    head = Head(_describe.norm(base.norm), _describe.linear(model.lm_head), 1 / scaling)
    ids = some_ids(base)[:, :2]
    result = _run_with_stand_ins(stock, base, ids)
    hidden = _run_with_stand_ins(base.forward, base, ids).last_hidden_state
    if not torch.equal(result.logits, model.lm_head(hidden) / scaling):
        raise ValueError("its logits are formed in a way that the native step does not know")
    return dataclasses.replace(layers, decoder=layers.decoder.with_head(head), result=type(result))
