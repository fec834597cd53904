"""Runs a transformers model's layers on `kernels.decoder`, wherever that gives the same answer."""

from moekit.kernels.models.native._model import install

__all__ = ["install"]
