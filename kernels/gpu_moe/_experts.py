"""`moe_experts`: checks, autograd and the ops that torch.compile sees."""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from moekit.kernels.base.torch import modes, ops
from moekit.kernels.base.torch.checks import check_tensor
from moekit.kernels.formats import UNGATED, find_activation
from moekit.kernels.gpu_moe import _backends, _composite, _passes, _routing
from moekit.kernels.gpu_moe._checks import check_ids, check_like
from moekit.kernels.gpu_moe._routing import Routing, table_size
from moekit.kernels.gpu_moe.cuda import _decode


def moe_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    routing_weights: Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Returns the weighted sum of each token's experts, with the shape and dtype of `x`.

    `x` is [...,H], `gate_up` [E,2I,H] with the gate first, `down` [E,H,I], and the ids and routing
    weights [...,K]. The biases are [E,2I] and [E,H]. Ids -1 and E contribute nothing. `activation`
    is "silu", "gelu", "gelu_tanh", "gpt_oss", SiLU with settings as in "silu(limit=10)", or
    "relu2", which has no gate, so that 2I is I. A `backend` given by name never falls back.
    """
    _check(x, gate_up, down, expert_ids, routing_weights, gate_up_bias, down_bias, activation)
    shape, dtype, device_type = x.shape, x.dtype, "cuda" if x.is_cuda else x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        low = torch.get_autocast_dtype(device_type)
        with torch.autocast(device_type, enabled=False):
            return moe_experts(
                *(x.to(low), gate_up.to(low), down.to(low), expert_ids, routing_weights),
                activation=activation,
                gate_up_bias=gate_up_bias,
                down_bias=down_bias,
                backend=backend,
            ).to(dtype)
    if gate_up.dtype != dtype or down.dtype != dtype:
        raise TypeError(
            "outside autocast, x, gate_up and down must have one dtype; "
            f"got {dtype}, {gate_up.dtype} and {down.dtype}"
        )
    if len(shape) != 2:
        x = x.reshape(-1, shape[-1])
        expert_ids = expert_ids.reshape(-1, expert_ids.shape[-1])
        routing_weights = routing_weights.reshape(expert_ids.shape)
    gate_up_bias = None if gate_up_bias is None else gate_up_bias.to(dtype)
    down_bias = None if down_bias is None else down_bias.to(dtype)

    inputs = x, gate_up, down, routing_weights, gate_up_bias, down_bias
    keep = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    named, backend = backend, _backends.choose(backend, gate_up, down, expert_ids, keep)
    y: Tensor
    # A registered op costs more host time than a small layer's kernels, so eager calls skip it.
    if modes.needs_dispatcher(*inputs, expert_ids):
        if not (modes.has_tangent(*inputs) or modes.is_transformed()):
            y = _forward_op(*inputs, expert_ids, activation, backend, keep)[0]
        elif named in (None, "torch"):
            routing = _routing.sort_with_torch(expert_ids, down.shape[0])
            y = _composite.forward(*inputs, routing, activation)
        else:
            raise ValueError(f"the {named} back end has no forward mode and no torch.func rules")
    elif keep:
        y = _Experts.apply(*inputs, expert_ids, activation, backend, keep)
    elif backend == "decode":
        y = _decode.forward(*inputs, expert_ids, activation)
    else:
        y = _passes.forward(*inputs, expert_ids, activation, backend, False)[0]
    return y if len(shape) == 2 else ops.reshape_result(y, shape)


def _check(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    routing_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
) -> None:
    find_activation(activation)
    check_tensor("x", x)
    check_tensor("gate_up", gate_up)
    check_tensor("down", down)
    check_tensor("routing_weights", routing_weights)
    check_ids(expert_ids)
    if down.ndim != 3 or down.numel() == 0:
        raise ValueError(f"down must be [E,H,I] and not empty, got {list(down.shape)}")
    # A plain tuple is several times as quick to slice as a torch.Size.
    (experts, hidden, width), device, leading = down.shape, down.device, tuple(x.shape)[:-1]
    rows = width if activation == UNGATED else 2 * width
    check_like("gate_up", gate_up, (experts, rows, hidden), device)
    check_like("x", x, (*leading, hidden), device)
    check_like("expert_ids", expert_ids, (*leading, expert_ids.shape[-1]), device)
    check_like("routing_weights", routing_weights, expert_ids.shape, device)
    if gate_up_bias is not None:
        check_tensor("gate_up_bias", gate_up_bias)
        check_like("gate_up_bias", gate_up_bias, (experts, rows), device)
    if down_bias is not None:
        check_tensor("down_bias", down_bias)
        check_like("down_bias", down_bias, (experts, hidden), device)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.activation, ctx.backend, ctx.keep = inputs[7:]
    ctx.save_for_backward(*inputs[:6], *output[1:])


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _passes.forward(*inputs)
        _save(ctx, inputs, output)
        return output[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, dy)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    if not ctx.keep:
        raise RuntimeError("this graph was traced without gradients; trace it again with them")
    needs = list(ctx.needs_input_grad[:6])
    *inputs, pre, table = ctx.saved_tensors
    x, gate_up, down, weights, _, down_bias = inputs
    # Autograd is enabled here only under `create_graph=True`.
    if torch.is_grad_enabled() or modes.has_tangent(dy):
        routing = Routing(table, weights.shape[0], weights.shape[1], down.shape[0])
        grads = iter(_composite.backward(dy, inputs, routing, ctx.activation, needs))
    else:
        saved = x, gate_up, down, weights, down_bias, pre, table
        backward: Any = _backward_op if modes.needs_dispatcher(dy, *saved) else _passes.backward
        grads = iter(backward(dy, *saved, ctx.activation, ctx.backend, needs))
    return (*[next(grads) if need else None for need in needs], None, None, None, None)


_forward_op = custom_op("moekit::moe_experts", _passes.forward, mutates_args=())
_backward_op = custom_op("moekit::moe_experts_backward", _passes.backward, mutates_args=())


@_forward_op.register_fake
def _(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    backend, keep = rest[-2:]
    size = 0 if backend == "decode" else table_size(weights.numel(), down.shape[0])
    pre = x.new_empty(weights.numel() if keep else 0, gate_up.shape[1])
    return x.new_empty(x.shape), pre, x.new_empty(size, dtype=torch.int32)


@_backward_op.register_fake
def _(
    dy: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, *rest: Any
) -> list[Tensor]:
    likes = x, gate_up, down, weights, gate_up[..., 0], down[..., 0]
    return [t.new_empty(t.shape) for t, need in zip(likes, rest[-1], strict=True) if need]


def _set_up_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    _save(ctx, inputs, output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate_op(ctx: Any, dy: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    return (None,) * 10 if dy is None else _differentiate(ctx, dy)


_forward_op.register_autograd(_differentiate_op, setup_context=_set_up_op)
