"""How wrong a right quantised layer may be on a GPU, from the roundings that its kernels make.

The rules are those of `moekit.golden.cpu_moe.tolerances`.
"""

import math
from typing import Any

from moekit.golden.arrays import float_rounding
from moekit.golden.compare import Tolerance
from moekit.golden.cpu_moe import tolerances as cpu
from moekit.golden.gpu_experts.formats import FIELDS

# A float's rounding is relative, so a group's scale only keeps e4m3 within its range.
_TOKEN_ROUNDINGS = {"e4m3": float_rounding("float8_e4m3fn"), "int8": cpu.INT8_ROUNDING, "x": 0.0}
# In float32 the error comes from long sums and approximate exponentials, not from storing.
_FLOAT32_ERROR = 8 * 2.0**-23


def expected_error(format: str, dtype: Any, *, tokens: str | None = None) -> float:
    """Returns the typical row error against float64 on the layer's dequantised weights.

    `tokens` is what the kernels round the inputs of their products to: "e4m3", "int8", or "x" for
    no type coarser than `dtype`. By default it is the coarsest that any back end uses for `format`.
    """
    formats = format.split("+")
    if not FIELDS.keys() >= set(formats):
        raise ValueError(f"format must be one of {', '.join(FIELDS)}, got {format!r}")
    if tokens is None:
        tokens = "e4m3" if "fp8" in formats else "x" if set(formats) == {"bf16"} else "int8"
    if tokens not in _TOKEN_ROUNDINGS:
        raise ValueError(f"tokens must be one of {', '.join(_TOKEN_ROUNDINGS)}, got {tokens!r}")
    stored = max(float_rounding(dtype), _FLOAT32_ERROR)
    # A product may round both its input and its decoded weights to `dtype`. After the last, each
    # expert's share is stored, and then their sum.
    product = math.hypot(_TOKEN_ROUNDINGS[tokens], stored, stored)
    return math.hypot(cpu.LAYER_GAIN * product, stored, stored)


def layer_tolerance(
    format: str, dtype: Any, *, tokens: str | None = None, width: int = cpu.NARROW
) -> Tolerance:
    """Returns a layer's tolerance; see `expected_error`. `width` is the smaller of H and I."""
    return cpu.tolerance_for(expected_error(format, dtype, tokens=tokens), width)
