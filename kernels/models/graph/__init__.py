"""Runs a model on a GPU with little work for the host: a token's step replays from a CUDA graph."""

from moekit.kernels.models.graph._forward import install
from moekit.kernels.models.graph._memory import reserved_bytes

__all__ = ["install", "reserved_bytes"]
