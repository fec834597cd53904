"""Runs the CPU's experts for a model on a GPU: by handing tokens over, or by streaming weights."""

import weakref

import torch

from moekit.kernels.models.offload._lifetime import wait_for_stream
from moekit.kernels.models.offload._offload import Offload, check_share
from moekit.kernels.models.offload._streaming import CpuLayer, buffer_bytes

__all__ = ["CpuLayer", "Offload", "buffer_bytes", "check", "check_share", "wait_for_stream"]

_found: "weakref.WeakKeyDictionary[torch.nn.Module, set[Offload]]" = weakref.WeakKeyDictionary()


def check(model: torch.nn.Module) -> None:
    """Raises if the CPU's experts failed in work that the GPU has finished. It does not wait.

    An eager call of the model does this itself. After replaying a CUDA graph, wait for it and call
    this before using its output, which is NaN after a failure.
    """
    if (found := _found.get(model)) is None:
        values = (vars(module).get("offload") for module in model.modules())
        found = _found[model] = {value for value in values if isinstance(value, Offload)}
    for offload in found:
        offload.check()
