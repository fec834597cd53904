"""Reads a whole model into a `GpuDecoder`, and checks its parts and their wiring."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moekit.kernels.decoder.description import Attention, Block, FeedForward, Head
from moekit.kernels.gpu_decoder import GpuDecoder, Prompt, TorchOps, ops_for, run_block
from moekit.kernels.models.native import _describe, _probe
from moekit.kernels.models.native._wiring import NORMS, UNKNOWN, some_ids

_EXACT = TorchOps(torch.float32)


class Described(NamedTuple):
    """`result` is the class that `forward` returns."""

    decoder: GpuDecoder
    embedding_multiplier: float
    result: type


class _StandIn(nn.Module):
    def __init__(self, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = forward


def _attention(module: Any, rotary: Any, hidden: int, device: torch.device) -> Attention:
    case = _probe.attention_case(module, rotary, hidden, device)
    angles = case.cos[0], case.sin[0]

    def agrees(guess: Attention) -> bool:
        stored: list[Tensor] = []

        def append(keys: Tensor, values: Tensor, index: int) -> tuple[Tensor, Tensor]:
            stored.extend((keys, values))
            return keys, values

        guess.check(hidden)
        (y,) = run_block(_EXACT, guess, case.x[0], angles, Prompt(1, append), 0)
        return case.agrees(y[None], *stored)

    return _probe.first_that_agrees(case.guesses, agrees)


def _feed_forward(module: Any, hidden: int, device: torch.device) -> tuple[FeedForward, int]:
    """Also returns the length of the tuple that the module returns, or 0.

    Both sides would call the same experts, so a cheap function of the routing takes their place.
    """
    guesses = list(_describe.feed_forwards(module, lambda experts: experts))
    experts = getattr(module, "experts", None)
    shared = None if experts is None else _describe.shared_mlp(module)
    if shared is not None:
        _feed_forward(shared, hidden, device)
    x = _probe.feed_forward_tokens(module, hidden).to(device)

    def stand_in(size: float) -> nn.Module:
        def routed(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            waves = (x.reshape(-1, 1, hidden) + ids.flatten(0, -2)[..., None]).sin()
            return size * (waves * weights.flatten(0, -2)[..., None]).sum(1).view(x.shape)

        return _StandIn(routed)

    # With a size of 0, nothing hides the shared experts.
    stand_ins = [stand_in(size) for size in ((1,) if shared is None else (1, 0))]
    results = [_describe.bare_copy(module, {experts: each})(x.clone()) for each in stand_ins]

    def agrees(guess: FeedForward) -> bool:
        guess.check(hidden)
        for each, result in zip(stand_ins, results, strict=True):
            op = guess if experts is None else dataclasses.replace(guess, experts=each)
            y = torch.stack(run_block(_EXACT, op, x[0], (), Prompt(1), 0)).sum(0, keepdim=True)
            if not _probe.agree(y, result[0] if isinstance(result, tuple) else result):
                return False
        return True

    length = len(results[0]) if isinstance(results[0], tuple) else 0
    return _probe.first_that_agrees(guesses, agrees), length


def _parts_of(layer: Any) -> tuple[Any, Any]:
    parts = [child for name, child in layer.named_children() if name not in NORMS]
    if len(parts) != 2 or list(layer.parameters(recurse=False)):
        raise ValueError("not every layer is one attention and one feed-forward module")
    attention, feed_forward = sorted(parts, key=lambda part: not hasattr(part, "o_proj"))
    return attention, feed_forward


def _attention_stand_in(angles: tuple[Tensor, Tensor], window: int) -> nn.Module:
    def forward(hidden_states: Tensor, position_embeddings: Any, **named: Any) -> Any:
        mask, tokens = named.get("attention_mask"), hidden_states.shape[1]
        if mask is not None:
            seen = mask if mask.dtype is torch.bool else mask == 0
            if not torch.equal(seen[0, 0].cpu(), _probe.causal_mask(tokens, tokens, window)):
                raise ValueError(UNKNOWN)
        if not all(map(torch.equal, position_embeddings, angles)):
            raise ValueError(UNKNOWN)
        return hidden_states.cos(), None

    return _StandIn(forward)


def _feed_forward_stand_in(results: int) -> nn.Module:
    def forward(x: Tensor) -> Any:
        y = x.flip(-1).sin()
        return (y, *[None] * (results - 1)) if results else y

    return _StandIn(forward)


def describe(model: Any, device: torch.device) -> Described:
    """Raises ValueError, or whatever an unknown model raises, unless the description fits."""
    base = model.base_model
    _describe.members(model, (model.base_model_prefix, "lm_head"))
    _describe.members(base, ("embed_tokens", "layers", "norm", "rotary_emb"))
    ids, multiplier = some_ids(base).to(device), float(getattr(base, "embedding_multiplier", 1))
    x = base.embed_tokens(ids) * multiplier
    hidden, positions = x.shape[-1], torch.arange(ids.shape[1], device=device)[None]
    angles = _describe.bare_copy(base.rotary_emb, in_float32=False)(x, positions)

    # The model must give the same bits as this loop when cheap functions take its parts' places.
    blocks: list[Block] = []
    stand_ins = {}
    for index, layer in enumerate(base.layers):
        attention, feed_forward = _parts_of(layer)
        first, second = (getattr(layer, name) for name in NORMS)
        scale = float(getattr(layer, "residual_multiplier", 1))
        op = _attention(attention, base.rotary_emb, hidden, device)
        if attention.layer_idx != index:
            raise ValueError(UNKNOWN)
        mlp, results = _feed_forward(feed_forward, hidden, device)
        blocks += Block(op, _describe.norm(first), scale), Block(mlp, _describe.norm(second), scale)
        stand_ins[attention] = _attention_stand_in(angles, op.softmax.window)
        stand_ins[feed_forward] = _feed_forward_stand_in(results)
        x = x + first(x).cos() * scale
        x = x + second(x).flip(-1).sin() * scale
    scaling = float(getattr(model.config, "logits_scaling", 1))
    head = Head(_describe.norm(base.norm), _describe.linear(model.lm_head), 1 / scaling)
    twin = _describe.bare_copy(model, stand_ins, in_float32=False)
    result = twin(input_ids=ids, use_cache=False, return_dict=True)
    if not torch.equal(result.logits, model.lm_head(base.norm(x)) / scaling):
        raise ValueError(UNKNOWN)
    return Described(
        GpuDecoder(hidden, blocks, head, ops_for(device, x.dtype)), multiplier, type(result)
    )
