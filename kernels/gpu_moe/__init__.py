"""The differentiable MoE layer: dispatch, expert GEMMs, routers and the module."""

from moekit.kernels.gpu_moe._dispatch import dispatch
from moekit.kernels.gpu_moe._experts import moe_experts

__all__ = ["dispatch", "moe_experts"]
