"""The public ops. Each is imported on first use, so one op never needs another's dependencies."""

# ruff: noqa: F401
import importlib.machinery
import importlib.util
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moekit.kernels.base.cpu import CpuPool
    from moekit.kernels.collectives import (
        ExpertParallelMoE,
        compressed_all_reduce,
        compression_hook,
        quant_all_reduce,
    )
    from moekit.kernels.cpu_moe import CpuExperts
    from moekit.kernels.gpu_experts import GpuExperts
    from moekit.kernels.gpu_moe import MoE, Router, dispatch, moe_experts
    from moekit.kernels.models import load_model
    from moekit.kernels.sparse_kv import choose_blocks, select_kv, selected_attention

_PACKAGES = {
    "collectives": (
        "ExpertParallelMoE",
        "compressed_all_reduce",
        "compression_hook",
        "quant_all_reduce",
    ),
    "base.cpu": ("CpuPool",),
    "cpu_moe": ("CpuExperts",),
    "gpu_experts": ("GpuExperts",),
    "gpu_moe": ("MoE", "Router", "dispatch", "moe_experts"),
    "models": ("load_model",),
    "sparse_kv": ("choose_blocks", "select_kv", "selected_attention"),
}
__all__ = sorted(name for names in _PACKAGES.values() for name in names)


def __getattr__(name: str) -> Any:
    for package, names in _PACKAGES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{package}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _give_way() -> None:
    """Puts the `kernels` that this folder hides in its place, if there is one."""
    root = os.path.dirname(os.path.dirname(__file__))
    path = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(root)]
    spec = importlib.machinery.PathFinder.find_spec(__name__, path)
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


# Python was started in the checkout, and transformers wants Hugging Face's package of this name.
if __name__ == "kernels":
    _give_way()
