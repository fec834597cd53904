"""The runtime of every CPU op: the instruction sets and the thread pool."""

from moekit.kernels.base.cpu._isa import available_isas, cpu_features, find_isa, isa_report
from moekit.kernels.base.cpu._pool import CpuPool, default_pool, pool_or_default

__all__ = [
    "CpuPool",
    "available_isas",
    "cpu_features",
    "default_pool",
    "find_isa",
    "isa_report",
    "pool_or_default",
]
