"""The all-reduce without a process group. Its arithmetic is float32 by definition."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from moekit.golden.arrays import Array, is_integer, to_dtype, to_numpy

GROUP = 128
MX_GROUP = 32
OPS = ("sum", "max", "min")
E8M0 = to_dtype("float8_e8m0fnu")

# A format's codes, and whether its scales are MX exponents.
FORMATS = {
    "int8": ("int8", False),
    "fp8": ("float8_e4m3fn", False),
    "fp8_e5m2": ("float8_e5m2", False),
    "mxfp8": ("float8_e4m3fn", True),
    "mxfp8_e5m2": ("float8_e5m2", True),
}


def finite_range(dtype: np.dtype[Any]) -> tuple[float, float]:
    limits = np.iinfo(dtype) if is_integer(dtype) else ml_dtypes.finfo(dtype)
    return float(limits.min), float(limits.max)


@np.errstate(over="ignore", invalid="ignore")
def round_to(values: Array, dtype: Any) -> Array:
    """Rounds to nearest. Integers and 8-bit floats saturate; wider floats overflow to infinity."""
    dtype = to_dtype(dtype)
    if is_integer(dtype) or dtype.itemsize == 1:
        # Clamped first, because ml_dtypes turns an e4m3 that is too large into NaN.
        values = np.clip(values.astype(np.float64), *finite_range(dtype))
    if is_integer(dtype):
        return np.rint(np.nan_to_num(values)).astype(dtype)
    if dtype == E8M0:
        values = np.exp2(np.rint(np.log2(values)))
    return values.astype(np.float32).astype(dtype)


@np.errstate(over="ignore", invalid="ignore")
def dequantize(x: Any, scales: Any) -> Array:
    """Returns `x * scale` in float32. The number of scales gives the size of a group."""
    x, scales = to_numpy(x), to_numpy(scales)
    if x.size == 0:
        return x.astype(np.float32)
    groups = x.astype(np.float32).reshape(scales.size, -1)
    return (groups * scales.astype(np.float32).reshape(-1, 1)).reshape(x.shape)


@np.errstate(over="ignore", invalid="ignore")
def quant_all_reduce(
    xs: Sequence[Any], scales: Sequence[Any], op: str = "sum", out_dtype: Any = "bfloat16"
) -> Array:
    """Returns what every rank ends with, given each rank's values and scales.

    In `max` and `min`, NaN wins, and of 0.0 and -0.0 the lower rank's does.
    """
    if op not in OPS:
        raise ValueError(f"op must be one of {', '.join(OPS)}, got {op!r}")
    result = dequantize(xs[0], scales[0])
    for rank_x, rank_scales in zip(xs[1:], scales[1:], strict=True):
        values = dequantize(rank_x, rank_scales)
        if op == "sum":
            result = result + values
        else:
            wins = values > result if op == "max" else values < result
            result = np.where(wins | np.isnan(values), values, result)
    # CPUs differ in the sign of the NaN that they make.
    return round_to(np.where(np.isnan(result), np.float32("nan"), result), out_dtype)


@np.errstate(over="ignore", invalid="ignore")
def quantize(x: Any, format: str) -> tuple[Array, Array]:
    """Returns the codes `[..., H]` and scales `[..., H / group]` of `x`, whose groups are whole.

    A group that holds NaN or infinity gets zeros and a NaN scale.
    """
    name, mx = FORMATS[format]
    code, x = to_dtype(name), to_numpy(x).astype(np.float32)
    size = MX_GROUP if mx else GROUP
    groups = x.reshape(*x.shape[:-1], x.shape[-1] // size, size)
    finite = np.isfinite(groups).all(axis=-1, keepdims=True)
    groups = np.where(finite, groups, np.float32(0))
    amax, largest = np.abs(groups).max(axis=-1, keepdims=True), finite_range(code)[1]
    smallest = np.finfo(np.float32).smallest_normal
    if mx:
        exponent = np.frexp(np.maximum(amax, smallest))[1] - np.frexp(largest)[1]
        scales = np.ldexp(np.float32(1), np.maximum(exponent, -127))
    else:
        scales = np.maximum(amax * np.float32(1 / largest), smallest)
    codes = round_to(groups * (np.float32(1) / scales), code).reshape(x.shape)
    scales = np.where(finite, scales, np.float32("nan"))[..., 0]
    return codes, scales.astype(E8M0 if mx else np.float32)
