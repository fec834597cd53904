"""The quantised all-reduce's named cases, in the files that CANN's tests read."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from moekit._machine import require_memory
from moekit.golden.arrays import Array, is_integer, to_dtype
from moekit.golden.case import Case
from moekit.golden.collectives import reference

TYPES = {
    "int": "int32",
    "int32_t": "int32",
    "int8_t": "int8",
    "float16_t": "float16",
    "float32_t": "float32",
    "bfloat16_t": "bfloat16",
    "fp8_e5m2_t": "float8_e5m2",
    "fp8_e4m3_t": "float8_e4m3fn",
    "fp8_e8m0_t": "float8_e8m0fnu",
}
_MAX_RANKS = 4096


def _dtype(argument: str, name: str) -> np.dtype[Any]:
    if name not in TYPES:
        raise ValueError(f"{argument} must be one of {', '.join(TYPES)}, got {name!r}")
    return to_dtype(TYPES[name])


def _clipped(argument: str, bounds: Sequence[float], dtype: np.dtype[Any]) -> tuple[float, float]:
    numbers = len(bounds) == 2 and all(type(bound) in (int, float) for bound in bounds)
    if not (numbers and bounds[0] <= bounds[1]):
        raise ValueError(f"{argument} must be two numbers, the lower first, got {list(bounds)}")
    smallest, largest = reference.finite_range(dtype)
    low, high = (min(max(bound, smallest), largest) for bound in bounds)
    if not is_integer(dtype):
        return low, high
    if math.ceil(low) > math.floor(high):
        raise ValueError(f"{argument} {list(bounds)} holds no integer")
    return math.ceil(low), math.floor(high)


def _uniform(
    rng: np.random.RandomState, bounds: tuple[float, float], shape: list[int], dtype: np.dtype[Any]
) -> Array:
    if is_integer(dtype):
        return rng.randint(int(bounds[0]), int(bounds[1]) + 1, shape, np.int64).astype(dtype)
    return reference.round_to(rng.uniform(*bounds, shape), dtype)


def build(
    rng: np.random.RandomState,
    *,
    bs: int,
    hidden_size: int,
    x_range: Sequence[float],
    x_type: str,
    scale_range: Sequence[float],
    scale_type: str,
    output_type: str,
    ranksize: int,
    reduce_op: str,
    mxfp: bool,
) -> dict[str, Array]:
    """Draws every rank's values and scales, and reduces them."""
    group = reference.MX_GROUP if mxfp else reference.GROUP
    if bs < 1:
        raise ValueError(f"bs must be positive, got {bs}")
    if hidden_size < 1 or hidden_size % group:
        raise ValueError(f"hidden_size must be a positive multiple of {group}, got {hidden_size}")
    if not 1 <= ranksize <= _MAX_RANKS:
        raise ValueError(f"ranksize must be from 1 to {_MAX_RANKS}, got {ranksize}")
    if reduce_op.lower() not in reference.OPS:
        raise ValueError(f"reduce_op must be one of {', '.join(reference.OPS)}, got {reduce_op!r}")
    x_dtype, scale_dtype = _dtype("x_type", x_type), _dtype("scale_type", scale_type)
    out_dtype = _dtype("output_type", output_type)
    x_bounds = _clipped("the range of x", x_range, x_dtype)
    scale_bounds = _clipped("the range of the scales", scale_range, scale_dtype)
    paired = mxfp and hidden_size % 64 == 0
    scale_shape = [bs, hidden_size // 64, 2] if paired else [bs, hidden_size // group]
    inputs = ranksize * bs * (hidden_size * x_dtype.itemsize + hidden_size // group * 4)
    require_memory(inputs + 40 * bs * hidden_size, "the case")

    xs, scales = [], []
    for _ in range(ranksize):
        xs.append(_uniform(rng, x_bounds, [bs, hidden_size], x_dtype))
        scales.append(_uniform(rng, scale_bounds, scale_shape, scale_dtype))
    output = reference.quant_all_reduce(xs, scales, reduce_op.lower(), out_dtype)
    tensors = {}
    for rank in range(ranksize):
        tensors[f"input_x_{rank}"] = xs[rank]
        tensors[f"input_scale_{rank}"] = scales[rank]
        tensors[f"output_cpu_{rank}"] = output
    return tensors


# The type and range of x, then of the scales. Their products stay within float16's range.
_MODES: dict[str, tuple[str, list[float], str, list[float]]] = {
    "int8": ("int8_t", [-128, 127], "float32_t", [0.001, 0.1]),
    "e4m3": ("fp8_e4m3_t", [-448, 448], "float32_t", [0.001, 0.1]),
    "e5m2": ("fp8_e5m2_t", [-57344, 57344], "float32_t", [0.001, 0.1]),
    "mx_e4m3": ("fp8_e4m3_t", [-448, 448], "fp8_e8m0_t", [0.001, 4]),
    "mx_e5m2": ("fp8_e5m2_t", [-57344, 57344], "fp8_e8m0_t", [0.001, 0.1]),
}


def _case(seed: int, mode: str, op: str, ranks: int, output: str, bs: int, hidden: int) -> Case:
    params: dict[str, Any] = dict(
        zip(("x_type", "x_range", "scale_type", "scale_range"), _MODES[mode], strict=True)
    )
    params |= {"bs": bs, "hidden_size": hidden, "output_type": f"{output}_t", "ranksize": ranks}
    params |= {"reduce_op": op, "mxfp": mode.startswith("mx")}
    return Case(f"{mode}_{op}_{ranks}", seed, build, params, f"{ranks} ranks, to {output}")


# Each mode meets each op, rank count and output type. Never change a released row: add one.
CASES = (
    _case(1, "int8", "sum", 8, "bfloat16", 16, 5120),
    _case(2, "int8", "max", 2, "float16", 3, 384),
    _case(3, "int8", "min", 4, "float32", 1, 128),
    _case(4, "e4m3", "sum", 4, "float16", 7, 1024),
    _case(5, "e4m3", "max", 8, "float32", 5, 640),
    _case(6, "e4m3", "min", 2, "bfloat16", 4, 256),
    _case(7, "e5m2", "sum", 2, "float32", 9, 896),
    _case(8, "e5m2", "max", 4, "bfloat16", 2, 1152),
    _case(9, "e5m2", "min", 8, "float16", 3, 128),
    _case(10, "mx_e4m3", "sum", 8, "float32", 4, 7168),
    _case(11, "mx_e4m3", "max", 2, "bfloat16", 5, 96),
    _case(12, "mx_e4m3", "min", 4, "float16", 3, 2880),
    _case(13, "mx_e5m2", "sum", 4, "bfloat16", 11, 160),
    _case(14, "mx_e5m2", "max", 8, "float16", 6, 512),
    _case(15, "mx_e5m2", "min", 2, "float32", 1, 32),
)
