"""A back end in plain torch, with which all that surrounds the kernels is tested without a GPU.

It makes every rounding that the tolerances allow for fp8.
"""

import pytest
import torch
import torch.nn.functional as F

from moekit.kernels.cpu_moe import Spec, unpack_expert
from moekit.kernels.formats import fp8
from moekit.kernels.formats.gating import activate_fused
from moekit.kernels.gpu_experts import _backends

# The number of tokens in each call.
calls = []


@pytest.fixture(autouse=True)
def only_the_plain_backend(monkeypatch):
    monkeypatch.setattr(_backends, "BACKENDS", {"plain": __name__})
    calls.clear()


def declines(weights, x):
    return None if x.is_cpu else "runs only on the CPU"


def _matrices(weights, expert):
    inward, down = weights.gate_up, weights.down
    if down.format == "fp8":
        values = (m.data[expert, :, : m.columns].chunk(m.parts) for m in (inward, down))
        stored = map(zip, values, (inward.scales[expert], down.scales[expert]))
        parts = [fp8.dequantize(fp8.Fp8Blocks(*part)) for matrix in stored for part in matrix]
    else:
        types = [str(m.scale_type).removeprefix("torch.") for m in (inward, down)]
        spec = Spec(
            *(f"{inward.format}+{down.format}", 1, down.rows, down.columns, weights.activation),
            *(inward.table, types[0], down.table, types[1]),
        )
        parts = unpack_expert(spec, inward.data[expert], down.data[expert])
    return torch.cat(parts[:-1]), parts[-1]


def _project(x, matrix, values, expert):
    rounded = x.float()
    if matrix.format == "fp8":
        groups = F.pad(rounded, (0, -x.shape[1] % 128)).unflatten(1, (-1, 128))
        scales = (groups.abs().amax(2, keepdim=True) / 448).clamp(min=1e-30)
        rounded = ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(1)
    bias = None if matrix.bias is None else matrix.bias[expert]
    return F.linear(rounded[:, : x.shape[1]], values.to(x.dtype).float(), bias)


def forward(weights, x, expert_ids, routing_weights, out):
    assert all(t.is_contiguous() and t.numel() for t in (x, expert_ids, routing_weights, out))
    assert x.data_ptr() % 16 == out.data_ptr() % 16 == 0
    assert routing_weights.dtype in (x.dtype, torch.float32)
    calls.append(len(x))
    out.fill_(torch.nan)  # This would spoil an input that overlapped it.
    y = torch.zeros(x.shape)
    for expert in set(expert_ids.unique().tolist()) & set(range(weights.num_experts)):
        token, choice = (expert_ids == expert).nonzero().T
        inward, down = _matrices(weights, expert)
        pre = _project(x[token], weights.gate_up, inward, expert)
        hidden = activate_fused(pre, weights.activation).to(x.dtype)
        share = _project(hidden, weights.down, down, expert).to(x.dtype)
        y.index_add_(0, token, share.float() * routing_weights[token, choice, None])
    out.copy_(y)
