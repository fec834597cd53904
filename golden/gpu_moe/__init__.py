"""The trainable layer: float64 gradients and routers, their tolerances, and the cases."""

from moekit.golden.gpu_moe.cases import CASES
from moekit.golden.gpu_moe.reference import balancing_loss, route, sort_slots, with_gradients
from moekit.golden.gpu_moe.tolerances import tolerance

__all__ = ["CASES", "balancing_loss", "route", "sort_slots", "tolerance", "with_gradients"]
