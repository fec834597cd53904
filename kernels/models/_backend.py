"""`experts_implementation="moekit"`: `moe_experts` on the parameters of a stock model."""

from typing import Any

import torch
import transformers
from packaging.version import Version

from moekit.kernels.gpu_moe import moe_experts
from moekit.kernels.models._gating import find_gating

_OLDEST_TRANSFORMERS = (5, 17)


def register() -> None:
    if Version(transformers.__version__).release < _OLDEST_TRANSFORMERS:
        raise ImportError(
            f"loading models needs transformers 5.17 or later, found {transformers.__version__}"
        )
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("moekit", experts_forward)


@torch.compiler.assume_constant_result
def _gating(module: Any) -> tuple[str, bool]:
    if "_moekit_gating" not in vars(module):
        gating = find_gating(module)
        module._moekit_gating = gating.activation, gating.interleaved
    return module._moekit_gating


def _gate_first(rows: torch.Tensor) -> torch.Tensor:
    return rows.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)


def experts_forward(
    self: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    activation, interleaved = _gating(self)
    gate_up, down = self.gate_up_proj, self.down_proj
    gate_up_bias = self.gate_up_proj_bias if self.has_bias else None
    if self.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    if interleaved:
        gate_up = _gate_first(gate_up)
        gate_up_bias = None if gate_up_bias is None else _gate_first(gate_up_bias)
    return moe_experts(
        hidden_states,
        gate_up,
        down,
        top_k_index,
        top_k_weights,
        activation=activation,
        gate_up_bias=gate_up_bias,
        down_bias=self.down_proj_bias if self.has_bias else None,
    )
