"""The public ops. Each is imported on first use, so one op never needs another's dependencies."""

# ruff: noqa: F401
import importlib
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
