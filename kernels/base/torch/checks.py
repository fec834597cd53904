"""Argument checks. Native code takes raw addresses, so nothing reaches it without one."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from moekit.kernels.base.torch import modes

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int32, torch.int64)
INT_MAX = 2**31 - 1


def check_tensor(name: str, value: object, dtypes: Collection[torch.dtype] = FLOATS) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {value.dtype}")


def check_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {device}")


def checked_device(device: Any) -> torch.device:
    """The CPU or a CUDA device that is there. A number names a CUDA device."""
    try:
        found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        found = None
    if found is None or found.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be the CPU or a CUDA device, got {device!r}")
    if found.type == "cuda" and (found.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device is {found}, but torch sees {count} GPUs")
    return found


def check_integer(name: str, value: Any, lowest: int, highest: int = INT_MAX) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if not lowest <= number <= highest:
        raise ValueError(f"{name} must be from {lowest} to {highest}, got {number}")
    return number


def check_choice(name: str, value: Any, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, got {value!r}")


def check_cpu_tensor(name: str, value: Any, dtypes: Collection[torch.dtype] = FLOATS) -> None:
    check_tensor(name, value, dtypes)
    if not value.is_cpu:
        raise ValueError(f"{name} must be on the CPU, but is on {value.device}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor")


def check_expert_call(hidden_size: int, x: Tensor, ids: Tensor, weights: Tensor) -> None:
    """The shapes of a packed expert layer's inputs."""
    x_shape, ids_shape = tuple(x.shape), tuple(ids.shape)
    if not x_shape or x_shape[-1] != hidden_size:
        raise ValueError(f"x must have shape [..., {hidden_size}], got {list(x_shape)}")
    if not ids_shape or ids_shape[:-1] != x_shape[:-1]:
        expected = ", ".join([*map(str, x_shape[:-1]), "K"])
        raise ValueError(f"expert_ids must have shape [{expected}], got {list(ids_shape)}")
    check_shape("routing_weights", weights, ids_shape)


def check_out(x: Tensor, out: Tensor | None, accumulate: bool) -> None:
    if out is not None:
        check_tensor("out", out, (x.dtype,))
        check_device("out", out, x.device)
        check_shape("out", out, x.shape)
        if not out.is_contiguous():
            raise ValueError("out must be contiguous")
        if out.requires_grad and out.is_leaf and torch.is_grad_enabled():
            raise ValueError("out must not be a leaf that requires a gradient")
    elif accumulate:
        raise ValueError("accumulate needs out")


def address(name: str, value: Tensor) -> int:
    """A DTensor or an offloaded parameter has no memory, and a negative view's lacks the sign."""
    if modes.is_intercepted():
        modes.refuse_tracing(f"native code's use of {name}")
        modes.refuse_tangents(f"native code has no derivative by {name}", value)
    if value.is_neg():
        raise ValueError(f"{name} is a negative view; call resolve_neg() on it")
    pointer = value.data_ptr()
    if not pointer and value.numel():
        raise ValueError(f"{name} has no memory of its own")
    return pointer
