"""torch.library ops, which never lose a gradient in silence, and handles to native state."""

import itertools
import secrets
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops import effects

from moekit.kernels.base.torch import modes

_OWNERS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()
# torch.library.custom_op would import the compiler at the first call, which takes seconds.
_LIBRARY = torch.library.Library("moekit", "FRAGMENT")


def new_handle(owner: Any) -> Tensor:
    """Names `owner` in a graph. As a tensor, it lets one compiled graph serve every such object."""
    # A traced graph can be saved, so its number must name nothing in another process.
    number, traced = next(_NUMBERS), 2**62 + secrets.randbits(62)
    _OWNERS[number] = _OWNERS[traced] = owner
    with torch.inference_mode(False):
        handle = torch.tensor(number, device="cpu")
    handle.traced = traced  # type: ignore[attr-defined]
    return handle


def in_graph(handle: Tensor) -> Tensor:
    """The handle as an op's argument. A mode of fake tensors refuses one from outside it."""
    if torch.compiler.is_dynamo_compiling() or not modes.is_intercepted():
        return handle
    number = handle.traced  # type: ignore[attr-defined]
    return torch.full((), number, dtype=torch.int64, device="cpu")


def owner_of(handle: Tensor | int) -> Any:
    owner = _OWNERS.get(int(handle))
    if owner is None:
        raise RuntimeError(
            "this graph was traced with a layer or pool that has been deleted, or that belongs to"
            " another process"
        )
    return owner


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    no_gradient: str | None = None,
    *,
    differentiable: bool = False,
) -> None:
    """Adds an op that takes a handle first. `run` gets its owner, and `fake` nothing for it."""
    define_function(
        schema,
        lambda handle, *arguments: run(owner_of(handle), *arguments),
        lambda handle, *arguments: fake(*arguments),
        no_gradient,
        differentiable=differentiable,
    )


def define_function(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    no_gradient: str | None = None,
    *,
    differentiable: bool = False,
    ordered: bool = False,
) -> None:
    """Adds an op. Any attempt to differentiate it raises the message `no_gradient`.

    For a `differentiable` op, the caller uses `torch.library.register_autograd` instead.
    A compiler neither drops nor reorders `ordered` ops, even if their results are not used.
    """
    name = _LIBRARY.define(schema)
    op = getattr(torch.ops.moekit, name).default
    message = no_gradient or f"{name} has no gradient"

    def autograd(keys: Any, *arguments: Any) -> Any:
        inputs = [argument for argument in arguments if isinstance(argument, Tensor)]
        modes.refuse_tangents(message, *inputs)
        with torch._C._AutoDispatchBelowAutograd():
            result = op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)
        return forbid_gradient(message, result, *inputs)

    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, fake, "Meta")
    if not differentiable:
        _LIBRARY.impl(name, autograd, "Autograd", with_keyset=True)
    if ordered:
        effects._register_effectful_op(op, effects._EffectType.ORDERED)
        torch.fx.node.has_side_effect(op)


def forbid_gradient(message: str, y: Tensor, *inputs: Tensor) -> Tensor:
    """Returns `y`, tied to its inputs so that a backward pass fails rather than skips the op."""
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
        return y
    if not isinstance(y, Tensor) or modes.is_transformed():
        raise RuntimeError(message)
    tied: Tensor = NoGradient.apply(message, y, *inputs)
    return tied


class NoGradient(torch.autograd.Function):
    """The node behind `forbid_gradient`."""

    @staticmethod
    def forward(ctx: Any, message: str, y: Tensor, *inputs: Tensor) -> Tensor:
        ctx.message = message
        ctx.likes = [(tensor.shape, tensor.dtype, tensor.device) for tensor in (y, *inputs)]
        ctx.mark_dirty(y)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not modes.is_intercepted():
            raise RuntimeError(ctx.message)
        # A compiler traces the backward pass beforehand, so the error has to be part of its graph.
        zero = torch.ops.moekit.no_gradient(gradient, ctx.message)
        return None, *(
            zero.to(device, dtype).expand(shape) if needed else None
            for (shape, dtype, device), needed in zip(
                ctx.likes, ctx.needs_input_grad[1:], strict=True
            )
        )


def _zero_or_raise(gradient: Tensor, message: str) -> Tensor:
    """A compiled backward pass sends zeros to the outputs that the loss does not use."""
    if gradient.any():
        raise RuntimeError(message)
    return gradient.new_zeros(())


define_function(
    "no_gradient(Tensor gradient, str message) -> Tensor",
    _zero_or_raise,
    lambda gradient, message: gradient.new_zeros(()),
)


def reshape_result(y: Tensor, shape: torch.Size | tuple[int, ...]) -> Tensor:
    """Reshapes a new, contiguous tensor without making it a view.

    An in-place op on a view loses the view's hooks, by which FSDP gathers the weights for backward.
    """
    reshaped: Tensor = torch.ops.aten._unsafe_view.default(y, shape)
    return reshaped
