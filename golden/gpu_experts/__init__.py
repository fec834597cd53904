"""The quantised GPU layer: its stored formats, its tolerances and its cases.

Its reference is `moekit.golden.cpu_moe.expert_layer`.
"""

from moekit.golden.gpu_experts.cases import CASES
from moekit.golden.gpu_experts.formats import dequantize
from moekit.golden.gpu_experts.tolerances import expected_error, layer_tolerance

__all__ = ["CASES", "dequantize", "expected_error", "layer_tolerance"]
