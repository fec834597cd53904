"""Liger's fused MoE (`pip install liger-kernel`).

Its autotuner compiles some 240 kernels for each new shape, which takes minutes. liger_configs.json
holds [block sizes, warps, stages] for two shapes on Hopper: for each kernel, the fastest of 13 of
its own candidates.
"""

import functools
import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moekit.bench.shapes import Shape


@functools.cache
def _tuners() -> dict[str, tuple[Any, list[Any]]]:
    """Each autotuned kernel, with all of its candidates."""
    from liger_kernel.ops import fused_moe_kernels
    from triton.runtime import Autotuner

    kernels = vars(fused_moe_kernels).items()
    return {name: (k, list(k.configs)) for name, k in kernels if isinstance(k, Autotuner)}


def configure(shape: Shape, *, search: bool) -> str:
    """Sets the kernels up for a shape, and returns how they are tuned."""
    import triton

    if os.environ.get("LIGER_FUSED_MOE_AUTOTUNE", "1").lower() in ("0", "false", "no"):
        return "untuned"
    table = json.loads(Path(__file__).with_name("liger_configs.json").read_text())
    stored = table.get(f"H={shape.hidden_size} I={shape.intermediate_size}", {})
    usable = not search and stored.keys() == _tuners().keys()
    usable = usable and torch.cuda.get_device_capability() == (9, 0)
    for name, (kernel, candidates) in _tuners().items():
        kernel.configs = [triton.Config(*stored[name])] if usable else candidates
    return "stored" if usable else "searched"


def layer(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    y: Tensor = LigerFusedMoEFunction.apply(x, gate_up, down, ids.int(), weights)
    return y
