"""`experts_implementation="moekit"`: `moe_experts` on the parameters of a stock model."""

from typing import Any

import torch
import transformers
from packaging.version import Version

from moekit.kernels.gpu_moe import moe_experts
from moekit.kernels.models._architectures import normed_sum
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
    gating = find_gating(module)
    module._moekit_gating = gating.activation, gating.interleaved
    return module._moekit_gating


def _gate_first(rows: torch.Tensor) -> torch.Tensor:
    return rows.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)


def experts_forward(
    self: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    # torch 2.11 cannot compile the call, so it is left out once its result is known.
    activation, interleaved = getattr(self, "_moekit_gating", None) or _gating(self)
    inward = "gate_up_proj" if self.has_gate else "up_proj"
    gate_up, down = getattr(self, inward), self.down_proj
    gate_up_bias = getattr(self, f"{inward}_bias") if self.has_bias else None
    if self.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    if interleaved:
        gate_up = _gate_first(gate_up)
        gate_up_bias = None if gate_up_bias is None else _gate_first(gate_up_bias)
    biases = gate_up_bias, self.down_proj_bias if self.has_bias else None

    def experts(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return moe_experts(
            *(x, gate_up, down, ids, weights),
            activation=activation,
            gate_up_bias=biases[0],
            down_bias=biases[1],
        )

    call = hidden_states, top_k_index, top_k_weights
    if getattr(self, "has_post_expert_norm", False):
        return normed_sum(experts, self._apply_post_expert_norm, self.num_experts, *call)
    return experts(*call)
