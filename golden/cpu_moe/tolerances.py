"""How wrong a right expert layer may be, derived from the roundings that each format makes.

Independent roundings add in squares. Every error here is an RMS, relative to the rounded values.
"""

import math
from typing import Any

from moekit.golden.arrays import float_rounding
from moekit.golden.compare import DEFAULT_FLOOR, Tolerance

# After the rotation a row is near Gaussian, and its largest value, which maps to 127, near 4 sigma.
INT8_ROUNDING = 4 / 127 / math.sqrt(12)
# The best 16-level quantiser of a Gaussian (Lloyd-Max) leaves 0.95% of the variance.
_INT4_ROUNDING = math.sqrt(0.0095)

# Format -> the rounding of (a weight, an activation).
_ROUNDINGS = {
    "bf16": (float_rounding("bfloat16"), float_rounding("bfloat16")),
    "int8": (INT8_ROUNDING, INT8_ROUNDING),
    "int4": (_INT4_ROUNDING, INT8_ROUNDING),
    # A scale for each 32 values rounds about as finely as a rotation and one scale a row.
    **dict.fromkeys(
        ("group4", "group4_wide", "group4_offset", "group4_zero", "group4_k"),
        (_INT4_ROUNDING, INT8_ROUNDING),
    ),
}

# An error enters at each of three products. Up and down pass theirs on unchanged. The activations
# grow between linearly and quadratically, which multiplies the gate's by about 1.4.
LAYER_GAIN = math.sqrt(1.4**2 + 1 + 1)
# The worst of thousands of rows, against the typical one.
_ROW_MARGIN = 2.0
# The worst of 1e8 Gaussian errors is under 6 sigma: three times the row's limit of 2 sigma. One
# more allows for its falling in a bad row.
_ELEMENT_MARGIN = 4.0
# Below this many values in a row of the output or the intermediate, a row's size is left to chance.
NARROW = 64


def expected_error(format: str, dtype: Any = "float32", *, against: str = "dequantized") -> float:
    """Returns the typical row error of a layer in `format` whose output has type `dtype`.

    `against` names the weights that the reference was given: "dequantized" for those that the layer
    really computes with, or "original" for those it was built from. A layer of two formats, "A+B",
    is allowed the error of the coarser.
    """
    parts = format.split("+")
    if len(parts) > 2 or not _ROUNDINGS.keys() >= set(parts):
        raise ValueError(f"format must be one of {', '.join(_ROUNDINGS)}, got {format!r}")
    if against not in ("dequantized", "original"):
        raise ValueError(f"against must be 'dequantized' or 'original', got {against!r}")
    weight, activation = max(_ROUNDINGS[part] for part in parts)
    product = math.hypot(activation, weight if against == "original" else 0.0)
    return math.hypot(LAYER_GAIN * product, float_rounding(dtype))


def layer_tolerance(
    format: str, dtype: Any = "float32", *, against: str = "dequantized", width: int = NARROW
) -> Tolerance:
    """Returns the tolerance for a layer; see `expected_error`. `width` is the smaller of H and I.

    Judge a kernel against the dequantized weights. Against the original ones, int4's own error is
    as large as that of a dropped expert, so that check speaks only of the quantiser.
    """
    return tolerance_for(expected_error(format, dtype, against=against), width)


def tolerance_for(error: float, width: int) -> Tolerance:
    """Returns the limits for a layer whose typical row error is `error`."""
    row = _ROW_MARGIN * error
    if width >= NARROW:
        return Tolerance(row, _ELEMENT_MARGIN * row, DEFAULT_FLOOR)
    # A narrow row may cancel to nothing while its error does not, so it is measured by the tensor's
    # size; and it averages so few errors that it spreads like a single element.
    return Tolerance(min(_ELEMENT_MARGIN * row, 0.5), _ELEMENT_MARGIN * row, floor=1.0)
