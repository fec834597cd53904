"""Loads that reach the hardware's limits, for benchmarks to time. Not a public interface."""

from moekit.kernels.cpu_moe import _checks, _native
from moekit.kernels.cpu_moe._pool import CpuPool
from moekit.kernels.cpu_moe._spec import FORMATS

__all__: list[str] = []


class ReadProbe:
    """Reads `nbytes`, rounded up, in one of `variants` patterns. Every byte is 1."""

    variants: int = _native.READ_VARIANTS

    def __init__(self, pool: CpuPool, nbytes: int) -> None:
        self._native = _native.ReadProbe(pool._native, nbytes)
        self.nbytes: int = self._native.bytes()

    def __call__(self, variant: int) -> int:
        """Returns the sum of the 32-bit words read."""
        return int(self._native.read(variant))


def peak_ops(pool: CpuPool, isa: str, format: str) -> int:
    """Runs the instructions of a format's GEMM on registers alone, and returns the operations."""
    _checks.choice("format", format, FORMATS)
    return int(_native.peak_ops(pool._native, isa, FORMATS.index(format)))
