"""Causal attention over a cache: the reference, its tolerance, and the cases."""

from moekit.golden.cpu_attention.cases import CASES
from moekit.golden.cpu_attention.reference import TOLERANCE, attend

__all__ = ["CASES", "TOLERANCE", "attend"]
