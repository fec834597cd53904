"""Prints the expert layer's tolerances as a C++ table, so that they are derived in one place."""

import itertools

from moekit.golden.cpu_moe import layer_tolerance

# In the order of the C++ enums.
FORMATS = (
    "bf16",
    "int8",
    "int4",
    "group4",
    "group4_wide",
    "group4_offset",
    "group4_zero",
    "group4_k",
)
DTYPES = ("float32", "float16", "bfloat16")
AGAINST = ("dequantized", "original")

print("#pragma once")
print('#include "tests/golden/compare.h"')
print("// [format][dtype][against the original weights][a side is below 64]")
print(f"constexpr moekit::testing::Tolerance kLayerTolerances[{len(FORMATS)}][3][2][2] = {{")
for format, dtype, against, width in itertools.product(FORMATS, DTYPES, AGAINST, (64, 1)):
    tolerance = layer_tolerance(format, dtype, against=against, width=width)
    print(f"    {tolerance.row}, {tolerance.element}, {tolerance.floor},")
print("};")
