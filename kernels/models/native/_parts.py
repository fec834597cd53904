"""Overrides of `forward` that run one attention or feed-forward module natively, if they can."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moekit.kernels.base.cpu import CpuPool
from moekit.kernels.cpu_matmul import PackedMatrix
from moekit.kernels.decoder import Decoder
from moekit.kernels.models.native import _cache, _calls, _probe, _run
from moekit.kernels.models.native._snapshot import Hooks, Snapshot, torch_is_watching

# These options of a call change nothing in a layer's result.
_HARMLESS = frozenset(
    {"position_ids", "use_cache", "return_dict", "output_hidden_states", "output_router_logits"}
)


class ModelCall(NamedTuple):
    """What the parts need to know of the model's call that they are in."""

    mask: Tensor | None = None
    # The kinds of part whose inner values the caller has asked for.
    recorded: tuple[type, ...] = ()
    # While the model's wiring is checked, this takes the place of every part.
    stand_in: Callable[..., Any] | None = None


MODEL_CALL = contextvars.ContextVar("moekit_model_call", default=ModelCall())  # noqa: B039


class Override:
    """Takes the place of one module's `forward`, and adds a line to its `repr`."""

    def __init__(self, module: Any) -> None:
        self.module, self.stock = module, module.forward
        functools.update_wrapper(self, self.stock, updated=())
        self.parameters = list(inspect.signature(self.stock).parameters)
        stock_repr = module.extra_repr
        module.forward = self
        module.extra_repr = lambda: "\n".join(filter(None, [stock_repr(), self.status()]))

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if torch_is_watching():
            return self.stock(*arguments, **options)
        return self.call(arguments, options)

    def call(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        raise NotImplementedError

    def status(self) -> str:
        raise NotImplementedError


def check_unedited(modules: list[nn.Module], *, takes_adapters: bool = False) -> None:
    """Raises ValueError if calling one of these would run code that a probe need not reveal."""
    for module in modules:
        name, kind = type(module).__name__, type(module)
        if module.training:
            raise ValueError(f"{name} is in training mode")
        author = getattr(inspect.unwrap(kind.forward), "__module__", "").partition(".")[0]
        override = vars(module).get("forward")
        is_stock = (
            override is None
            or isinstance(override, Override)
            or getattr(override, "__func__", None) is kind.forward
        )
        if author == "peft" and not takes_adapters:
            raise ValueError("it has an adapter")
        if not is_stock or author not in ("transformers", "torch", "moekit", "peft"):
            raise ValueError(f"the forward of {name} was replaced")


def is_plain_input(x: Any, hidden: int) -> bool:
    return (
        type(x) is Tensor
        and x.is_cpu
        and x.dim() == 3
        and x.shape[2] == hidden
        and x.numel() > 0
        and x.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and not (x.requires_grad and torch.is_grad_enabled())
    )


def stored_dtype(decoder: Decoder, dtype: torch.dtype) -> torch.dtype:
    """The cache has 16 bits, unless that would be the first rounding in a float32 attention."""
    if dtype is not torch.float32:
        return dtype
    return torch.float16 if isinstance(decoder.blocks[0].op.o.weight, PackedMatrix) else dtype  # type: ignore[union-attr]


class Part(Override):
    def __init__(self, module: Any, hidden: int, pool: CpuPool) -> None:
        super().__init__(module)
        self.hidden, self.pool = hidden, pool
        self._snapshot: Snapshot | None = None
        self._decoder: Decoder | None = None

    def check(self) -> Decoder:
        raise NotImplementedError

    def run(self, decoder: Decoder, x: Tensor, named: dict[str, Any]) -> Any:
        """Returns None if the call needs transformers."""
        raise NotImplementedError

    def _checked(self, modules: list[nn.Module]) -> Decoder:
        check_unedited(modules)
        return self.check()

    def decoder(self) -> Decoder | None:
        """The module as it is now, checked; None if it has to run in transformers."""
        if self._snapshot is None or not self._snapshot.holds():
            modules = list(self.module.modules())
            self._hooks = Hooks(modules)
            self._decoder, self._reason = _probe.attempt(lambda: self._checked(modules))
            self._snapshot = Snapshot(modules)
        return None if self._hooks else self._decoder

    def status(self) -> str:
        if self.decoder():
            return "native"
        return f"in transformers: {'it is hooked' if self._decoder else self._reason}"

    def call(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        call, named = MODEL_CALL.get(), _calls.by_name(self.parameters, arguments, options)
        x = named.pop(self.parameters[0], None)
        if call.stand_in:
            return call.stand_in(self, x, named)
        if is_plain_input(x, self.hidden) and not isinstance(self, call.recorded):
            decoder = self.decoder()
            is_usable = self._snapshot and not self._snapshot.needs_gradients()
            if decoder and is_usable and (result := self.run(decoder, x, named)) is not None:
                return result
        return self.stock(*arguments, **options)


class FeedForwardPart(Part):
    def check(self) -> Decoder:
        decoder, self._results = _probe.check_feed_forward(self.module, self.hidden, self.pool)
        return decoder

    def as_result(self, y: Tensor) -> Any:
        return (y, *[None] * (self._results - 1)) if self._results else y

    def run(self, decoder: Decoder, x: Tensor, named: dict[str, Any]) -> Any:
        if named:
            return None
        (batch, tokens, _), mask = x.shape, MODEL_CALL.get().mask
        is_covered = mask is not None and len(mask) == batch and mask.shape[1] >= tokens
        rows = _run.computed_rows(mask, tokens) if is_covered else None
        flat = _run.flat_rows(x, rows)
        decoder.run(flat, y := torch.zeros_like(flat))
        return self.as_result(_run.spread_rows(y, rows, batch, tokens).to(x.dtype))


class AttentionPart(Part):
    def __init__(self, module: Any, hidden: int, pool: CpuPool, rotary: Any) -> None:
        super().__init__(module, hidden, pool)
        self._rotary = rotary

    def check(self) -> Decoder:
        decoder, self.angles = _probe.check_attention(
            self.module, self._rotary, self.hidden, self.pool
        )
        self.window: int = decoder.blocks[0].op.softmax.window  # type: ignore[union-attr]
        return decoder

    def as_result(self, y: Tensor) -> Any:
        return y, None

    def run(self, decoder: Decoder, x: Tensor, named: dict[str, Any]) -> Any:
        angles, mask = named.pop("position_embeddings", ()), named.pop("attention_mask", None)
        cache, layers, past = named.pop("cache", None), None, 0
        if any(value is not False for name, value in named.items() if name not in _HARMLESS):
            return None
        if len(angles) != 2 or any(t.shape[1:] != (x.shape[1], self.angles) for t in angles):
            return None
        if cache is not None:
            if (found := _cache.find_layers(cache, [(self.module.layer_idx, self.window)])) is None:
                return None
            layers, past = found
        is_causal, keys = self.padding_in(mask, x, past)
        if not is_causal:
            return None
        batch, stored = _run.Batch(x, angles[0], angles[1], keys), stored_dtype(decoder, x.dtype)
        return self.as_result(_run.run_batch(decoder, batch, layers, stored, is_residual=False))

    def padding_in(self, mask: Any, x: Tensor, past: int) -> tuple[bool, Tensor | None]:
        """Whether transformers' mask is causal but for padding, and if so which keys are real."""
        batch, tokens, _ = x.shape
        if mask is None:
            is_sdpa = self.module.config._attn_implementation == "sdpa"
            return tokens == 1 or (is_sdpa and past == 0), None
        if type(mask) is not Tensor or mask.dim() != 4 or mask.shape[1:3] != (1, tokens):
            return False, None
        keys, visible = mask.shape[3], min(past, self.window - 1) if self.window else past
        if not visible + tokens <= keys <= past + tokens:
            return False, None
        seen = mask[:, 0] if mask.dtype is torch.bool else mask[:, 0] == 0
        if mask.dtype is not torch.bool and not (seen | (mask[:, 0] < -1e4)).all():
            return False, None
        causal = _probe.causal_mask(tokens, keys, self.window)
        real = (seen & causal).any(dim=1)
        # A padding token's own row may say anything.
        if ((seen != (causal & real[:, None])) & real[:, -tokens:, None]).any():
            return False, None
        padded = nn.functional.pad(real.expand(batch, keys), (past + tokens - keys, 0))
        return True, padded.contiguous()
