"""Reads NumPy arrays and torch tensors alike, without importing torch."""

import math
import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def is_tensor(values: Any) -> bool:
    return hasattr(values, "detach")


def to_dtype(dtype: Any) -> np.dtype[Any]:
    """Returns the NumPy type for a NumPy type, a torch type or a name such as "bfloat16"."""
    if isinstance(dtype, np.dtype | type):
        return np.dtype(dtype)
    name = str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


def float_rounding(dtype: Any) -> float:
    """Returns the RMS error of rounding to a float type, relative to the values."""
    # Uniform over one step, which is between eps / 2 and eps of the value: eps / sqrt(2) typically.
    return float(ml_dtypes.finfo(to_dtype(dtype)).eps) / math.sqrt(2 * 12)


def to_numpy(values: Any) -> Array:
    """Returns the same bits as a NumPy array. A CPU tensor is not copied."""
    if not is_tensor(values):
        return np.asarray(values)
    tensor = values.detach().cpu().resolve_conj().resolve_neg()
    dtype = to_dtype(tensor.dtype)
    if hasattr(ml_dtypes, dtype.name):
        # Whoever made the tensor has imported torch.
        tensor = tensor.view(getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}"))
    array: Array = tensor.numpy().view(dtype)
    return array


def to_float64(values: Any) -> Array:
    return to_numpy(values).astype(np.float64, copy=False)


def is_integer(dtype: np.dtype[Any]) -> bool:
    """True for integers and booleans; everything else, ml_dtypes' types included, is a float."""
    return dtype.kind in "biu"
