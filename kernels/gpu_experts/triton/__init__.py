"""The "triton" back end. Only its other modules import Triton."""

import importlib.util

from torch import Tensor

from moekit.kernels.gpu_experts._weights import Weights

_IS_INSTALLED = importlib.util.find_spec("triton") is not None


def declines(weights: Weights, x: Tensor) -> str | None:
    if not _IS_INSTALLED:
        return "needs Triton"
    if max(weights.gate_up.data.stride(0), weights.down.data.stride(0)) >= 2**31:
        return "needs each expert's matrices to be under 2 GiB"
    if not x.is_cuda:
        import triton

        if not triton.knobs.runtime.interpret:
            return "needs CUDA tensors, or TRITON_INTERPRET=1"
    return None


def forward(
    weights: Weights, x: Tensor, expert_ids: Tensor, routing_weights: Tensor, out: Tensor
) -> None:
    from moekit.kernels.gpu_experts.triton import _forward

    _forward.forward(weights, x, expert_ids, routing_weights, out)
