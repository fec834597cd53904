"""The forward pass for a few tokens, as matrix-vector products with no sort: see decode.cu."""

import torch
from torch import Tensor

from moekit.kernels.base.cuda.library import address
from moekit.kernels.formats import DTYPE_CODES
from moekit.kernels.gpu_moe.cuda import _library
from moekit.kernels.gpu_moe.cuda._library import LIBRARY, activation_fields, dense

_MAX_SLOTS = 32
_MIN_EXPERTS_PER_SLOT = 2


def declines(gate_up: Tensor, down: Tensor, ids: Tensor, keep: bool, is_named: bool) -> str | None:
    if keep:
        return "gives no gradients; use torch.no_grad()"
    if not (is_named or ids.shape[0] == 1):
        slots = ids.numel()
        if slots > _MAX_SLOTS or slots * _MIN_EXPERTS_PER_SLOT > down.shape[0]:
            return "would read an expert again for each of its many slots"
    return _library.declines(gate_up, down, is_named)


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
    gate_up_bias = None if gate_up_bias is None else gate_up_bias.contiguous()
    down_bias = None if down_bias is None else down_bias.contiguous()
    (tokens, top_k), (experts, hidden_size, width) = ids.shape, down.shape
    hidden, y = x.new_empty(tokens * top_k, width), torch.empty_like(x)
    LIBRARY.call(
        "decode", x.get_device(), x=x.data_ptr(), gate_up=gate_up.data_ptr(), down=down.data_ptr(),
        gate_up_bias=address(gate_up_bias), down_bias=address(down_bias), expert_ids=ids.data_ptr(),
        weights=weights.data_ptr(), hidden=hidden.data_ptr(), y=y.data_ptr(),
        dtype=DTYPE_CODES[x.dtype], weights_dtype=DTYPE_CODES[weights.dtype],
        **activation_fields(activation), id_bytes=ids.itemsize, tokens=tokens, top_k=top_k,
        experts=experts, hidden_size=hidden_size, width=width,
    )  # fmt: skip
    return y
