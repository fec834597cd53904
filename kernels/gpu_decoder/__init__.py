"""The step that runs a described decoder on a GPU: a few fused kernels around each product."""

from moekit.kernels.gpu_decoder._attention import Prompt, Slots
from moekit.kernels.gpu_decoder._cuda_ops import ops_for
from moekit.kernels.gpu_decoder._step import GpuDecoder, run_block
from moekit.kernels.gpu_decoder._torch_ops import TorchOps

__all__ = ["GpuDecoder", "Prompt", "Slots", "TorchOps", "ops_for", "run_block"]
