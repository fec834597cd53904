"""The quantised GPU expert layer, for inference."""

from moekit.kernels.formats.fp8 import Fp8Blocks
from moekit.kernels.gpu_experts._experts import GpuExperts

__all__ = ["Fp8Blocks", "GpuExperts"]
