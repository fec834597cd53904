"""The layer as a torch.library op for torch.compile. A graph names a layer by a handle."""

import itertools
import weakref
from typing import Any

import torch

_LAYERS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


def register(layer: Any) -> torch.Tensor:
    """The handle is a tensor, not a constant, so that one compiled graph serves every layer."""
    number = next(_NUMBERS)
    _LAYERS[number] = layer
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


# torch.library.custom_op would import the compiler at the first call, which takes seconds.
_LIBRARY = torch.library.Library("moekit", "FRAGMENT")
_LIBRARY.define("cpu_experts(Tensor layer, Tensor x, Tensor ids, Tensor weights) -> Tensor")
_LIBRARY.define(
    "cpu_experts_out(Tensor layer, Tensor x, Tensor ids, Tensor weights, Tensor(a!) out,"
    " bool accumulate) -> ()"
)


def _run(layer: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = _LAYERS[int(layer)]._run(*inputs, None, False)
    return y


def _run_out(layer: torch.Tensor, *arguments: Any) -> None:
    _LAYERS[int(layer)]._run(*arguments)


_LIBRARY.impl("cpu_experts", _run, "CPU")
_LIBRARY.impl("cpu_experts_out", _run_out, "CPU")
_LIBRARY.impl("cpu_experts", lambda layer, x, ids, weights: x.new_empty(x.shape), "Meta")
_LIBRARY.impl("cpu_experts_out", lambda *arguments: None, "Meta")


class NoGradient(torch.autograd.Function):
    """Ties a result to its inputs, so that a backward pass fails rather than skips the experts."""

    @staticmethod
    def forward(ctx: Any, y: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(y)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError("CpuExperts has no gradient; train with moe_experts")
