"""How wrong a right compressed sum of Gaussian values may be. Errors are relative RMS."""

import math
from typing import Any

from moekit.golden.arrays import float_rounding
from moekit.golden.collectives.reference import FORMATS
from moekit.golden.compare import Tolerance

# The largest of 128 Gaussian values, which maps to 127, is near 2.8 sigma.
_INT8_ROUNDING = 2.8 / 127 / math.sqrt(12)
# An MX scale is rounded down, so a group's largest values may saturate and lose up to an eighth.
_MX_SATURATION = 0.015
# The worst of many rows of at least 128 values, against the typical one.
_ROW_MARGIN = 2.0
# Errors are summed over ranks, so an element near zero may carry those of several large values.
_ELEMENT_MARGIN = 6.0


def expected_error(format: str | None, dtype: Any = "float32", *, roundings: float = 1) -> float:
    """The typical error of a result in `dtype` after `roundings` quantisations to `format`.

    Every rank's quantising its own values counts as one, whatever the number of ranks. With no
    format, the roundings are to `dtype`.
    """
    if format is None:
        return math.sqrt(roundings) * float_rounding(dtype)
    code, mx = FORMATS[format]
    once = _INT8_ROUNDING if code == "int8" else float_rounding(code)
    once = math.hypot(once, _MX_SATURATION if mx else 0.0)
    return math.hypot(math.sqrt(roundings) * once, float_rounding(dtype))


def sum_tolerance(format: str | None, dtype: Any = "float32", *, roundings: float = 1) -> Tolerance:
    row = _ROW_MARGIN * expected_error(format, dtype, roundings=roundings)
    return Tolerance(row, _ELEMENT_MARGIN * row)
