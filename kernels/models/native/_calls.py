"""Reads the arguments of a call to a model's `forward`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moekit.kernels.models.native import _transformers

OUTPUTS = ("output_attentions", "output_router_logits", "output_hidden_states")
# What a step that is built from a description understands.
TAKEN = frozenset(
    {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache", "use_cache"}
    | {"return_dict", *OUTPUTS}
)


def by_name(
    parameters: Sequence[str], arguments: tuple[Any, ...], options: dict[str, Any]
) -> dict[str, Any]:
    """The arguments that are not None, with the cache under its newer name."""
    named = dict(zip(parameters, arguments, strict=False), **options)
    named.pop("tokenizer", None)  # generate passes it on with stop strings. No model reads it.
    new, old = _transformers.CACHE_NAMES
    return {
        new if name == old else name: value for name, value in named.items() if value is not None
    }


def setting(model: Any, named: dict[str, Any], name: str, default: bool = False) -> Any:
    return named[name] if name in named else getattr(model.config, name, default)


def places(named: dict[str, Any], x: Tensor, past: int) -> tuple[Tensor, Tensor | None] | None:
    """The positions and the mask of the keys; None if they mean more than left or right padding."""
    batch, tokens, _ = x.shape
    mask, positions = named.get("attention_mask"), named.get("position_ids")
    if mask is not None and (type(mask) is not Tensor or mask.shape != (batch, past + tokens)):
        return None
    if positions is None:
        positions = torch.arange(past, past + tokens, device=x.device)[None]
    elif positions.shape not in ((1, tokens), (batch, tokens)) or (
        mask is None and tokens > 1 and (positions.diff() != 1).any()
    ):
        return None
    if mask is None or mask.all():
        return positions, None
    return positions, mask.to(x.device, torch.bool).contiguous()
