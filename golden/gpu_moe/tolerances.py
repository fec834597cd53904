"""How wrong the layer's output and gradients may be, from the roundings on the way to them."""

import math
from typing import Any

from moekit.golden.arrays import float_rounding
from moekit.golden.compare import Tolerance

# The longest way, to the gradient of x, rounds the gate (which the activation amplifies by about
# 1.4), the up projection, dy @ down, the pre-activations' gradient, each share and the sum.
_GAIN = math.sqrt(1.4**2 + 5)
# In float32 the error comes from long sums and approximate exponentials, not from storing.
_FLOAT32_ERROR = 8 * 2.0**-23
# In standard deviations: the worst of many wide rows, and the worst of many single values.
_WORST_ROW, _WORST_VALUE = 2.0, 8.0


def tolerance(name: str, dtype: Any) -> Tolerance:
    """Returns the tolerance for a result of `with_gradients`, computed in `dtype`."""
    typical = _GAIN * max(float_rounding(dtype), _FLOAT32_ERROR)
    if name in ("y", "d_x"):
        return Tolerance(_WORST_ROW * typical, _WORST_VALUE * typical)
    # A row of the others can hang on one value (an expert with one token; K = 1), which may cancel
    # to nothing while its error does not.
    return Tolerance(_WORST_VALUE * typical, _WORST_VALUE * typical, floor=1.0)
