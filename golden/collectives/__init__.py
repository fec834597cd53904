"""The quantised all-reduce: its float32 reference, the quantisers, tolerances and cases."""

from moekit.golden.collectives.cases import CASES
from moekit.golden.collectives.reference import dequantize, quant_all_reduce, quantize
from moekit.golden.collectives.tolerances import expected_error, sum_tolerance

__all__ = ["CASES", "dequantize", "expected_error", "quant_all_reduce", "quantize", "sum_tolerance"]
