"""The forward pass for a few tokens, as matrix-vector products with no sort: see decode.cu."""

import torch
from torch import Tensor

from moekit.kernels.formats import ACTIVATIONS, DTYPE_CODES
from moekit.kernels.gpu_moe.cuda import _library
from moekit.kernels.gpu_moe.cuda._library import LIBRARY, dense

_MAX_SLOTS = 32
_MIN_EXPERTS_PER_SLOT = 2


def declines(gate_up: Tensor, down: Tensor, ids: Tensor, keep: bool, is_named: bool) -> str | None:
    if keep:
        return "gives no gradients; use torch.no_grad()"
    if reason := _library.declines(gate_up, down, is_named):
        return reason
    if is_named or ids.shape[0] == 1:
        return None
    few = min(_MAX_SLOTS, down.shape[0] // _MIN_EXPERTS_PER_SLOT)
    return None if ids.numel() <= few else "would read an expert again for each of its many slots"


def forward(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    expert_ids: Tensor,
    activation: str,
) -> Tensor:
    x, gate_up, down = dense(x), dense(gate_up), dense(down)
    ids, weights = expert_ids.contiguous(), weights.contiguous()
    biases = [None if bias is None else bias.contiguous() for bias in (gate_up_bias, down_bias)]
    (tokens, top_k), (experts, hidden_size, width) = ids.shape, down.shape
    hidden, y = x.new_empty(tokens * top_k, width), torch.empty_like(x)
    LIBRARY.call(
        "decode", x.get_device(), x=x, gate_up=gate_up, down=down, gate_up_bias=biases[0],
        down_bias=biases[1], expert_ids=ids, weights=weights, hidden=hidden, y=y,
        dtype=DTYPE_CODES[x.dtype], weights_dtype=DTYPE_CODES[weights.dtype],
        activation=ACTIVATIONS[activation].code, id_bytes=ids.itemsize, tokens=tokens, top_k=top_k,
        experts=experts, hidden_size=hidden_size, width=width,
    )  # fmt: skip
    return y
