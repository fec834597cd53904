"""One call: its checks, its chunks, and the op that torch.compile sees."""

import functools
import json

import torch
from torch import Tensor

from moekit.kernels.base.torch import ops
from moekit.kernels.base.torch.checks import (
    INTEGERS,
    check_device,
    check_expert_call,
    check_out,
    check_tensor,
)
from moekit.kernels.cpu_moe import Spec
from moekit.kernels.gpu_experts import _backends, _spec
from moekit.kernels.gpu_experts._weights import Weights

NO_GRADIENT = "GpuExperts has no gradient; train with moe_experts"
# The op takes the layer's tensors, not a handle, so that its graph holds nothing of the host's.
OP_TENSORS = ("gate_up", "gate_up_scales", "gate_up_bias", "down", "down_scales", "down_bias")
ALIGNMENT = 16


def check(
    hidden_size: int,
    device: torch.device,
    x: Tensor,
    ids: Tensor,
    routing_weights: Tensor,
    out: Tensor | None,
    accumulate: bool,
) -> None:
    check_tensor("x", x)
    check_tensor("expert_ids", ids, INTEGERS)
    check_tensor("routing_weights", routing_weights)
    check_device("x", x, device)
    check_device("expert_ids", ids, device)
    check_device("routing_weights", routing_weights, device)
    check_expert_call(hidden_size, x, ids, routing_weights)
    check_out(x, out, accumulate)


def _overlap(first: Tensor, second: Tensor) -> bool:
    return -second.nbytes < second.data_ptr() - first.data_ptr() < first.nbytes


def _run_chunk(
    weights: Weights, backend: str | None, x: Tensor, ids: Tensor, routing: Tensor, out: Tensor
) -> None:
    if x.data_ptr() % ALIGNMENT:
        x = x.clone()
    y = torch.empty_like(x) if out.data_ptr() % ALIGNMENT else out
    _backends.choose(backend, weights, x).forward(weights, x, ids, routing, y)
    if y is not out:
        out.copy_(y)


def run(
    weights: Weights,
    backend: str | None,
    max_len: int,
    x: Tensor,
    ids: Tensor,
    routing: Tensor,
    out: Tensor | None = None,
) -> Tensor:
    """Writes to `out` if it can, and otherwise returns a new tensor."""
    x, ids, routing = x.contiguous(), ids.contiguous(), routing.contiguous()
    if out is None or _overlap(out, x) or _overlap(out, routing):
        out = torch.empty_like(x)
    if not ids.numel():
        return out.zero_()
    if routing.dtype is not x.dtype and routing.dtype is not torch.float32:
        routing = routing.float()
    tensors = [x, ids, routing, out]
    if x.ndim != 2:
        tensors = [tensor.view(-1, tensor.shape[-1]) for tensor in tensors]
    if tensors[0].shape[0] <= max_len:
        _run_chunk(weights, backend, *tensors)
    else:
        for chunk in zip(*(tensor.split(max_len) for tensor in tensors), strict=True):
            _run_chunk(weights, backend, *chunk)
    return out


@functools.cache
def _parse(layer: str) -> Spec:
    return _spec.make_spec(**json.loads(layer))


def _run_op(
    x: Tensor,
    ids: Tensor,
    routing: Tensor,
    tensors: list[Tensor | None],
    layer: str,
    backend: str | None,
    max_len: int,
) -> Tensor:
    weights = _spec.as_weights(_parse(layer), dict(zip(OP_TENSORS, tensors, strict=True)))
    return run(weights, backend, max_len, x, ids, routing)


ops.define_function(
    "gpu_experts(Tensor x, Tensor ids, Tensor routing_weights, Tensor?[] tensors, str layer,"
    " str? backend, int max_len) -> Tensor",
    _run_op,
    lambda x, *_: x.new_empty(x.shape),
    NO_GRADIENT,
)
