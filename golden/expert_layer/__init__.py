"""The expert layer: its float64 reference, its tolerances and its cases."""

from moekit.golden.expert_layer.cases import CASES
from moekit.golden.expert_layer.reference import ACTIVATIONS, expert_layer, stacked
from moekit.golden.expert_layer.tolerances import expected_error, layer_tolerance

__all__ = ["ACTIVATIONS", "CASES", "expected_error", "expert_layer", "layer_tolerance", "stacked"]
