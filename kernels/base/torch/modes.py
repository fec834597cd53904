"""Tells whether torch must see a call. Tracers and transforms cannot see what native code does."""

import functools
import operator

import torch
from torch import Tensor
from torch._C import DispatchKeySet, _dispatch_tls_local_include_set
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_PLAIN = (Tensor, torch.nn.Parameter)
# Dispatch modes (make_fx, fake tensors), torch.export, torch.jit.trace and torch.func.
_KEYS = ("Python", "PreDispatch", "Tracer", "FuncTorchDynamicLayerFrontMode", "Functionalize")
_INTERCEPTING = functools.reduce(
    operator.or_, (DispatchKeySet(torch._C._dispatch_key_parse(key)).raw_repr() for key in _KEYS)
)


def is_intercepted() -> bool:
    """Whether a compiler, tracer, dispatch mode, torch.func or forward-mode autograd is at work."""
    return (
        is_dynamo_compiling()
        or _dispatch_tls_local_include_set().raw_repr() & _INTERCEPTING != 0
        or forward_ad._current_level >= 0
    )


def needs_dispatcher(*tensors: Tensor | None) -> bool:
    """Whether a call must go through its registered op, which takes longer than a small kernel.

    The dispatcher unwraps subclasses, and applies the sign that a negative view keeps in a flag.
    """
    if is_intercepted():
        return True
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or tensor.is_meta or tensor.is_neg()):
            return True
    return False


def is_transformed() -> bool:
    """Whether the call is inside a torch.func transform."""
    return torch._C._are_functorch_transforms_active()


def has_tangent(*tensors: Tensor | None) -> bool:
    """Whether forward-mode autograd may be following one of `tensors`."""
    if forward_ad._current_level < 0:
        return False
    # An inner transform hides the tangents of an outer one.
    return is_transformed() or any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
    )


def refuse_tangents(message: str, *tensors: Tensor | None) -> None:
    """torch takes the tangent of a registered op's result for zero, and says nothing."""
    if has_tangent(*tensors):
        raise NotImplementedError(message)


def refuse_tracing(name: str) -> None:
    """For work that has no registered op, and which a recorded graph would therefore leave out."""
    if is_dynamo_compiling() or not is_intercepted():
        return
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if torch._C._is_tracing() or get_proxy_mode() is not None:
        raise RuntimeError(f"{name} cannot be traced by make_fx, torch.export or torch.jit.trace")
