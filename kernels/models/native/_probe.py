"""Checks descriptions against the model's own modules, by running both on random tokens."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers
from torch import Tensor

from moekit.kernels.base.cpu import CpuPool
from moekit.kernels.decoder import Decoder
from moekit.kernels.decoder.description import Attention, Block, FeedForward
from moekit.kernels.models.native import _describe, _transformers
from moekit.kernels.models.native._run import Batch, run_batch

_TOKENS = 12
_RECORDING = "moekit_probe"


def random_tokens(hidden: int, largest: float) -> Tensor:
    """`[1, tokens, hidden]`, whose sizes grow to `largest`, to reach any clamp."""
    values = torch.randn(1, _TOKENS, hidden, generator=torch.Generator().manual_seed(0))
    return (
        values
        * torch.linspace(0, 1, _TOKENS).mul(torch.tensor(2 * largest).log()).exp()[:, None]
        / 2
    )


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    """Both run the same products. They differ only where a last bit flips a token's rounding."""
    if ours.shape != theirs.shape:
        return False
    errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-30)
    return bool(errors.max() <= 2e-2 and errors.median() <= 1e-3)


def _first_that_agrees(
    guesses: Iterable[Attention | FeedForward],
    hidden: int,
    pool: CpuPool,
    agrees: Callable[[Decoder], bool],
) -> Decoder:
    reason = None
    for guess in guesses:
        try:
            decoder = Decoder(hidden, [Block(guess)], pool)
        except ValueError as error:
            reason = reason or error
            continue
        if agrees(decoder):
            return decoder
        reason = ValueError("it computes something that the native step does not")
    raise reason or ValueError("the native step does not know it")


def _record_options(module: Any, *arguments: Any, **options: Any) -> Any:
    module.options = options
    return sys.modules[type(module).__module__].eager_attention_forward(
        module, *arguments, **options
    )


transformers.AttentionInterface.register(_RECORDING, _record_options)


def causal_mask(queries: int, keys: int, window: int) -> Tensor:
    """Which keys each of the last `queries` positions sees."""
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return (distance >= 0) & (distance < (window or keys))


def check_attention(module: Any, rotary: Any, hidden: int, pool: CpuPool) -> tuple[Decoder, int]:
    """Returns the module as a decoder, and the number of cosines that it takes for a token."""
    if not hasattr(module, "o_proj"):
        raise ValueError(f"the native step does not know {type(module).__name__}")
    config, index = module.config, module.layer_idx
    if config._attn_implementation not in ("sdpa", "eager"):
        raise ValueError(f"attn_implementation is {config._attn_implementation!r}")
    window = _transformers.window_of(config, index)
    if window is None or rotary is None or not getattr(module, "is_causal", False):
        raise ValueError("its kind of attention or of position embedding is unknown")
    x = random_tokens(hidden, 30)
    # Up to the last position, since some models scale their queries only in long contexts.
    positions = torch.linspace(0, 1, _TOKENS).pow(4).mul(config.max_position_embeddings - _TOKENS)
    positions = (positions.long() + torch.arange(_TOKENS))[None]
    cos, sin = _describe.bare_copy(rotary)(x, positions)
    guesses = list(_describe.attentions(module, window, cos.shape[-1]))

    reference, cache = _describe.bare_copy(module), transformers.DynamicCache()
    reference.config._attn_implementation_internal = _RECORDING
    mask = torch.where(causal_mask(_TOKENS, _TOKENS, window), 0.0, -torch.inf)[None, None]
    inputs = {"position_embeddings": (cos, sin), "attention_mask": mask, "position_ids": positions}
    wanted, _ = reference(
        hidden_states=x, **inputs, **{_transformers.cache_name(reference.forward): cache}
    )
    options = {name: value for name, value in reference.options.items() if value is not None}
    if options.pop("sliding_window", getattr(module, "sliding_window", None) or 0) != window:
        raise ValueError("its sliding window differs from its cache's")
    if unknown := sorted(options.keys() - {"dropout", "scaling", "s_aux", "position_ids"}):
        raise ValueError(f"the native step does not know its {unknown[0]}")

    def agrees(decoder: Decoder) -> bool:
        ours, theirs = transformers.DynamicLayer(), cache.layers[index]
        y = run_batch(decoder, Batch(x, cos, sin, None), [ours], torch.float32, is_residual=False)
        return (
            _agree(y, wanted)
            and _agree(ours.keys, theirs.keys)
            and _agree(ours.values, theirs.values)
        )

    return _first_that_agrees(guesses, hidden, pool, agrees), cos.shape[-1]


def check_feed_forward(module: Any, hidden: int, pool: CpuPool) -> tuple[Decoder, int]:
    """Returns the module as a decoder, and the length of the tuple that it returns, or 0."""
    guesses = list(_describe.feed_forwards(module))
    if hasattr(module, "experts") and (shared := _describe.shared_mlp(module)) is not None:
        check_feed_forward(shared, hidden, pool)
    # Large tokens would saturate a router's sigmoid, and ties may be broken either way.
    x = random_tokens(hidden, 1 if hasattr(module, "experts") else 100)
    result = _describe.bare_copy(module)(x.clone())
    wanted = result[0] if isinstance(result, tuple) else result

    def agrees(decoder: Decoder) -> bool:
        y = torch.zeros_like(x)
        decoder.run(x[0], y[0])
        return _agree(y, wanted)

    length = len(result) if isinstance(result, tuple) else 0
    return _first_that_agrees(guesses, hidden, pool, agrees), length
