"""A small layer's passes as one native call each, with one allocation for all their scratch."""

import torch
from torch import Tensor

from moekit.kernels.base.cuda.library import address
from moekit.kernels.formats import DTYPE_CODES, UNGATED
from moekit.kernels.gpu_moe import _routing
from moekit.kernels.gpu_moe.cuda._hopper import TILE_COLUMNS
from moekit.kernels.gpu_moe.cuda._library import LIBRARY, activation_fields, dense

# A larger layer does not wait for the host, and its peak is lower if each step frees its inputs.
_MAX_SCRATCH_VALUES = 2**26


def takes(down: Tensor, slots: int, activation: str) -> bool:
    experts, hidden_size, width = down.shape
    return (
        0 < slots * (3 * width + hidden_size) <= _MAX_SCRATCH_VALUES
        and experts <= _routing.MAX_NATIVE_EXPERTS
        and activation != UNGATED
    )


def forward(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    expert_ids: Tensor,
    activation: str,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    x, gate_up, down = dense(x), dense(gate_up), dense(down)
    ids, weights = expert_ids.contiguous(), weights.contiguous()
    gate_up_bias = None if gate_up_bias is None else dense(gate_up_bias)
    down_bias = None if down_bias is None else dense(down_bias)
    (tokens, top_k), (experts, hidden_size, width) = ids.shape, down.shape
    slots = tokens * top_k
    table = x.new_empty(_routing.table_size(slots, experts), dtype=torch.int32)
    y, pre = x.new_empty(tokens, hidden_size), x.new_empty(slots if keep else 0, 2 * width)
    scratch = x.new_empty(slots * (width + hidden_size) + 2 * _routing.scratch_size(slots, experts))
    hidden = scratch.data_ptr()
    outputs = hidden + 2 * slots * width
    LIBRARY.call(
        "forward", x.get_device(), x=x.data_ptr(), gate_up=gate_up.data_ptr(), down=down.data_ptr(),
        weights=weights.data_ptr(), gate_up_bias=address(gate_up_bias),
        down_bias=address(down_bias), expert_ids=ids.data_ptr(), table=table.data_ptr(),
        pre=pre.data_ptr() if keep else 0, y=y.data_ptr(), hidden=hidden, outputs=outputs,
        counts=outputs + 2 * slots * hidden_size, dtype=DTYPE_CODES[x.dtype],
        weights_dtype=DTYPE_CODES[weights.dtype], tokens=tokens, top_k=top_k, experts=experts,
        hidden_size=hidden_size, width=width, id_bytes=ids.itemsize,
        **activation_fields(activation),
    )  # fmt: skip
    return y, pre, table


def backward(
    dy: Tensor,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    pre: Tensor,
    table: Tensor,
    activation: str,
    needs: list[bool],
) -> list[Tensor]:
    """For a layer whose biases need no gradient, and which has none for down."""
    dy, x, gate_up, down, pre = dense(dy), dense(x), dense(gate_up), dense(down), dense(pre)
    weights = weights.contiguous()
    (tokens, top_k), (experts, hidden_size, width) = weights.shape, down.shape
    slots, longest = tokens * top_k, max(width, hidden_size)
    dx = torch.empty_like(x) if needs[0] else None
    d_gate_up = torch.empty_like(gate_up) if needs[1] else None
    d_down = torch.empty_like(down) if needs[2] else None
    d_weights = torch.empty_like(weights)
    scratch = x.new_empty(slots * (2 * width + longest + 2 * -(-width // TILE_COLUMNS)))
    d_pre = scratch.data_ptr()
    rows = d_pre + 4 * slots * width
    LIBRARY.call(
        "backward", x.get_device(), dy=dy.data_ptr(), x=x.data_ptr(), gate_up=gate_up.data_ptr(),
        down=down.data_ptr(), weights=weights.data_ptr(), table=table.data_ptr(),
        pre=pre.data_ptr(), dx=address(dx), d_gate_up=address(d_gate_up), d_down=address(d_down),
        d_weights=d_weights.data_ptr(), d_pre=d_pre, rows=rows,
        partial_dots=rows + 2 * slots * longest, dtype=DTYPE_CODES[x.dtype],
        weights_dtype=DTYPE_CODES[weights.dtype], tokens=tokens, top_k=top_k, experts=experts,
        hidden_size=hidden_size, width=width, **activation_fields(activation),
    )  # fmt: skip
    grads = dx, d_gate_up, d_down, d_weights if needs[3] else None
    return [grad for grad in grads if grad is not None]
