"""torch.library ops on objects that own native state, such as a packed layer or a pool."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch

_OWNERS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()
# torch.library.custom_op would import the compiler at the first call, which takes seconds.
_LIBRARY = torch.library.Library("moekit", "FRAGMENT")


def new_handle(owner: Any) -> torch.Tensor:
    """Names `owner` in a graph. As a tensor, it lets one compiled graph serve every such object."""
    number = next(_NUMBERS)
    _OWNERS[number] = owner
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def owner_of(handle: torch.Tensor | int) -> Any:
    return _OWNERS[int(handle)]


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Adds an op that takes a handle first. `run` gets its owner, and `fake` nothing for it."""
    name = _LIBRARY.define(schema)
    for device in ("CPU", "CUDA"):
        _LIBRARY.impl(name, lambda handle, *arguments: run(owner_of(handle), *arguments), device)
    _LIBRARY.impl(name, lambda handle, *arguments: fake(*arguments), "Meta")


class NoGradient(torch.autograd.Function):
    """Ties a result to its inputs, so that a backward pass fails rather than skips the op."""

    @staticmethod
    def forward(ctx: Any, message: str, y: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.message = message
        ctx.mark_dirty(y)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError(ctx.message)
