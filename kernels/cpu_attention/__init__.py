"""Causal attention on the CPU, and the paged cache that it reads."""

from moekit.kernels.cpu_attention._attend import attend
from moekit.kernels.cpu_attention._cache import KvCache

__all__ = ["KvCache", "attend"]
