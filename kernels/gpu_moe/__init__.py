"""The differentiable MoE layer: dispatch, expert GEMMs, routers and the module."""

from moekit.kernels.gpu_moe._dispatch import dispatch
from moekit.kernels.gpu_moe._experts import moe_experts
from moekit.kernels.gpu_moe._module import MoE
from moekit.kernels.gpu_moe._router import Router

__all__ = ["MoE", "Router", "dispatch", "moe_experts"]
