"""The expert layer: its float64 reference, its tolerances and its cases."""

from moekit.golden.cpu_moe.cases import CASES
from moekit.golden.cpu_moe.reference import ACTIVATIONS, expert_layer, stacked
from moekit.golden.cpu_moe.tolerances import expected_error, layer_tolerance

__all__ = ["ACTIVATIONS", "CASES", "expected_error", "expert_layer", "layer_tolerance", "stacked"]
