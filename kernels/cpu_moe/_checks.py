"""Argument checks. Native code takes raw addresses, so nothing reaches it without one."""

import operator
from collections.abc import Collection
from typing import Any

import torch

from moekit.kernels.base.torch.checks import check_tensor

# In the order of layout.h.
FLOAT_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
INT_MAX = 2**31 - 1


def integer(name: str, value: Any, lowest: int, highest: int = INT_MAX) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if not lowest <= number <= highest:
        raise ValueError(f"{name} must be from {lowest} to {highest}, got {number}")
    return number


def choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def cpu_tensor(name: str, value: Any, dtypes: Collection[torch.dtype] = FLOAT_TYPES) -> None:
    check_tensor(name, value, dtypes)
    if not value.is_cpu:
        raise ValueError(f"{name} must be on the CPU, but is on {value.device}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor")


def address(name: str, value: torch.Tensor) -> int:
    """A wrapper such as a DTensor, or a parameter that was offloaded, has no memory of its own."""
    pointer = value.data_ptr()
    if not pointer and value.numel():
        raise ValueError(f"{name} has no memory of its own")
    return pointer
