"""Loads that reach the hardware's limits, for benchmarks to time. Not a public interface."""

from moekit.kernels._native import cpu_matmul as _native
from moekit.kernels.base.cpu import CpuPool
from moekit.kernels.base.torch.checks import check_choice
from moekit.kernels.formats import WEIGHT_FORMATS

__all__: list[str] = []


class ReadProbe:
    """Reads `nbytes`, rounded up, in one of `variants` patterns. Every byte is 1."""

    variants: int = _native.READ_VARIANTS

    def __init__(self, pool: CpuPool, nbytes: int) -> None:
        self._native = _native.ReadProbe(pool.native, nbytes)
        self.nbytes: int = self._native.bytes()

    def __call__(self, variant: int) -> int:
        """Returns the sum of the 32-bit words read."""
        return int(self._native.read(variant))


def peak_ops(pool: CpuPool, isa: str, format: str) -> int:
    """Runs the instructions of a format's GEMM on registers alone, and returns the operations."""
    check_choice("format", format, WEIGHT_FORMATS)
    return int(_native.peak_ops(pool.native, isa, WEIGHT_FORMATS[format].code))
