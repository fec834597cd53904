"""Checks descriptions against the model's own modules, by running both on random tokens."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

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
_Guess = TypeVar("_Guess")
_Result = TypeVar("_Result")


class AttentionCase(NamedTuple):
    """Descriptions that may fit a module, and what the module gives for some tokens in float32."""

    guesses: list[Attention]
    x: Tensor
    cos: Tensor
    sin: Tensor
    y: Tensor
    keys: Tensor
    values: Tensor

    def agrees(self, y: Tensor, keys: Tensor, values: Tensor) -> bool:
        return agree(y, self.y) and agree(keys, self.keys) and agree(values, self.values)


def random_tokens(hidden: int, largest: float) -> Tensor:
    """`[1, tokens, hidden]`, whose sizes grow to `largest`, to reach any clamp."""
    values = torch.randn(1, _TOKENS, hidden, generator=torch.Generator().manual_seed(0))
    sizes = torch.linspace(0, 1, _TOKENS).mul(torch.tensor(2 * largest).log()).exp()
    return values * sizes[:, None] / 2


def attempt(check: Callable[[], _Result]) -> tuple[_Result | None, str]:
    """Runs a check of a description. Returns its result, or None and the reason for the user."""
    try:
        with torch.no_grad(), torch.device("cpu"):
            return check(), ""
    except Exception as error:  # An unknown model may fail in any way on the probe.
        is_ours = type(error) is ValueError
        return None, str(error) if is_ours else f"moekit does not know it ({error!r})"


def agree(ours: Tensor, theirs: Tensor) -> bool:
    """Both run the same products. They differ only where a last bit flips a token's rounding."""
    if ours.shape != theirs.shape:
        return False
    errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-30)
    return bool(errors.max() <= 2e-2 and errors.median() <= 1e-3)


def first_that_agrees(guesses: Iterable[_Guess], agrees: Callable[[_Guess], bool]) -> _Guess:
    """`agrees` raises ValueError for a guess whose sizes do not fit."""
    reason = None
    for guess in guesses:
        try:
            if agrees(guess):
                return guess
        except ValueError as error:
            reason = reason or error
        else:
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


def attention_case(module: Any, rotary: Any, hidden: int, device: torch.device) -> AttentionCase:
    if not hasattr(module, "o_proj"):
        raise ValueError(f"the native step does not know {type(module).__name__}")
    config, index = module.config, module.layer_idx
    if config._attn_implementation not in ("sdpa", "eager"):
        raise ValueError(f"attn_implementation is {config._attn_implementation!r}")
    window = _transformers.window_of(config, index)
    if window is None or rotary is None or not getattr(module, "is_causal", False):
        raise ValueError("its kind of attention or of position embedding is unknown")
    x = random_tokens(hidden, 30).to(device)
    # Up to the last position, since some models scale their queries only in long contexts.
    positions = torch.linspace(0, 1, _TOKENS).pow(4).mul(config.max_position_embeddings - _TOKENS)
    positions = (positions.long() + torch.arange(_TOKENS))[None].to(device)
    cos, sin = _describe.bare_copy(rotary)(x, positions)
    guesses = list(_describe.attentions(module, window, cos.shape[-1]))

    reference, cache = _describe.bare_copy(module), transformers.DynamicCache()
    reference.config._attn_implementation_internal = _RECORDING
    seen = causal_mask(_TOKENS, _TOKENS, window)[None, None]
    mask = torch.where(seen, 0.0, -torch.inf).to(device)
    inputs = {"position_embeddings": (cos, sin), "attention_mask": mask, "position_ids": positions}
    wanted, _ = reference(
        hidden_states=x, **inputs, **{_transformers.cache_name(reference.forward): cache}
    )
    options = {name: value for name, value in reference.options.items() if value is not None}
    if options.pop("sliding_window", getattr(module, "sliding_window", None) or 0) != window:
        raise ValueError("its sliding window differs from its cache's")
    if unknown := sorted(options.keys() - {"dropout", "scaling", "s_aux", "position_ids"}):
        raise ValueError(f"the native step does not know its {unknown[0]}")
    layer = cache.layers[index]
    return AttentionCase(guesses, x, cos, sin, wanted, layer.keys, layer.values)


def check_attention(module: Any, rotary: Any, hidden: int, pool: CpuPool) -> tuple[Decoder, int]:
    """Returns the module as a decoder, and the number of cosines that it takes for a token."""
    case = attention_case(module, rotary, hidden, torch.device("cpu"))

    def agrees(guess: Attention) -> bool:
        decoder, layer = Decoder(hidden, [Block(guess)], pool), transformers.DynamicLayer()
        batch = Batch(case.x, case.cos, case.sin, None)
        y = run_batch(decoder, batch, [layer], torch.float32, is_residual=False)
        return case.agrees(y, layer.keys, layer.values)

    op = first_that_agrees(case.guesses, agrees)
    return Decoder(hidden, [Block(op)], pool), case.cos.shape[-1]


def feed_forward_tokens(module: Any, hidden: int) -> Tensor:
    """Large tokens would saturate a router's sigmoid, and ties may be broken either way."""
    return random_tokens(hidden, 1 if hasattr(module, "experts") else 100)


def _on_the_cpu(experts: Any) -> Any:
    if experts.gpu_experts:
        raise ValueError("its experts are not all packed on the CPU")
    return experts.cpu_layer


def check_feed_forward(module: Any, hidden: int, pool: CpuPool) -> tuple[Decoder, int]:
    """Returns the module as a decoder, and the length of the tuple that it returns, or 0."""
    guesses = list(_describe.feed_forwards(module, _on_the_cpu))
    if hasattr(module, "experts") and (shared := _describe.shared_mlp(module)) is not None:
        check_feed_forward(shared, hidden, pool)
    x = feed_forward_tokens(module, hidden)
    result = _describe.bare_copy(module)(x.clone())
    wanted = result[0] if isinstance(result, tuple) else result

    def agrees(guess: FeedForward) -> bool:
        y = torch.zeros_like(x)
        Decoder(hidden, [Block(guess)], pool).run(x[0], y[0])
        return agree(y, wanted)

    length = len(result) if isinstance(result, tuple) else 0
    return Decoder(hidden, [Block(first_that_agrees(guesses, agrees))], pool), length
