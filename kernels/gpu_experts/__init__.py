"""The quantised GPU expert layer, for inference."""

from moekit.kernels.formats.fp8 import Fp8Blocks
from moekit.kernels.gpu_experts._experts import GpuExperts
from moekit.kernels.gpu_experts._spec import expert_nbytes

__all__ = ["Fp8Blocks", "GpuExperts", "expert_nbytes"]
