"""The expert layer's gradients, the dispatch plan and the routers, in float64."""

import math
from typing import Any

import numpy as np

from moekit.golden.arrays import Array, to_float64, to_numpy
from moekit.golden.cpu_moe import ACTIVATIONS, expert_layer, stacked
from moekit.golden.cpu_moe.reference import CustomSilu, find_activation

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _cap_and_slope(values: Array, cap: float | None) -> tuple[Any, Any]:
    if cap is None:
        return values, 1.0
    return cap * np.tanh(values / cap), 1 - np.tanh(values / cap) ** 2


def _custom_slopes(form: CustomSilu, gate: Array, up: Array) -> list[Array]:
    clamped = np.minimum(gate, form.gate_limit)
    share = (1 + np.tanh(form.scale * clamped / 2)) / 2
    g, g_slope = _cap_and_slope(clamped, form.gate_cap)
    u, u_slope = _cap_and_slope(np.clip(up, -form.limit, form.limit), form.up_cap)
    by_gate = share * (g_slope + form.scale * g * (1 - share)) * (u + form.up_offset)
    return [by_gate * (gate <= form.gate_limit), g * share * u_slope * (np.abs(up) <= form.limit)]


def _slopes(activation: str, gate: Array, up: Array) -> list[Array]:
    """Returns the activation's derivatives by the gate, if any, and by the up projection."""
    if activation == "relu2":
        return [2 * np.maximum(up, 0.0)]
    if activation not in ACTIVATIONS:
        return _custom_slopes(CustomSilu(activation), gate, up)
    if activation == "gpt_oss":
        share = 1 / (1 + np.exp(-1.702 * np.minimum(gate, 7.0)))
        by_gate = share * (1 + 1.702 * gate * (1 - share)) * (np.clip(up, -7.0, 7.0) + 1)
        return [by_gate * (gate <= 7), np.minimum(gate, 7.0) * share * (np.abs(up) <= 7)]
    if activation == "silu":
        slope = (1 + (gate + np.sinh(gate)) / (1 + np.cosh(gate))) / 2
    elif activation == "gelu":
        slope = _erfc(-gate / math.sqrt(2)) / 2 + gate * np.exp(-(gate**2) / 2) / math.sqrt(
            math.tau
        )
    else:
        scale = math.sqrt(2 / math.pi)
        tanh = np.tanh(scale * (gate + 0.044715 * gate**3))
        slope = (1 + tanh + gate * (1 - tanh**2) * scale * (1 + 3 * 0.044715 * gate**2)) / 2
    return [slope * up, ACTIVATIONS[activation](gate, np.ones_like(up))]


def with_gradients(
    x: Any,
    gate_up: Any,
    down: Any,
    expert_ids: Any,
    routing_weights: Any,
    dy: Any,
    *,
    activation: str = "silu",
    gate_up_bias: Any = None,
    down_bias: Any = None,
) -> dict[str, Array]:
    """Returns `y`, and as `d_NAME` the gradient of `sum(y * dy)` by each float argument.

    `x` is [T,H].
    """
    x, gate_up, down, weights, dy = map(to_float64, (x, gate_up, down, routing_weights, dy))
    ids, experts = to_numpy(expert_ids), len(down)
    first_bias = np.zeros(gate_up.shape[:2]) if gate_up_bias is None else to_float64(gate_up_bias)
    last_bias = np.zeros(down.shape[:2]) if down_bias is None else to_float64(down_bias)
    dx, d_gate_up, d_down, d_weights, d_first_bias, d_last_bias = map(
        np.zeros_like, (x, gate_up, down, weights, first_bias, last_bias)
    )
    activate = find_activation(activation)

    def halves(values: Array) -> list[Any]:
        return [None, values] if activation == "relu2" else np.split(values, 2, axis=1)

    for expert in range(experts):
        token, choice = np.nonzero(ids == expert)
        gate, up = halves(x[token] @ gate_up[expert].T + first_bias[expert])
        hidden = activate(gate, up)
        output = hidden @ down[expert].T + last_bias[expert]
        d_weights[token, choice] = (output * dy[token]).sum(axis=1)
        d_output = weights[token, choice, None] * dy[token]
        d_down[expert], d_last_bias[expert] = d_output.T @ hidden, d_output.sum(axis=0)
        d_hidden = d_output @ down[expert]
        d_pre = np.hstack([d_hidden * slope for slope in _slopes(activation, gate, up)])
        d_gate_up[expert], d_first_bias[expert] = d_pre.T @ x[token], d_pre.sum(axis=0)
        np.add.at(dx, token, d_pre @ gate_up[expert])

    gate_bias, up_bias = halves(first_bias)
    gates, ups = halves(gate_up)
    y = expert_layer(
        *(x, ids, weights, stacked(gates, ups, down), experts),
        activation=activation,
        gate_bias=gate_bias,
        up_bias=up_bias,
        down_bias=last_bias,
    )
    results = {"y": y, "d_x": dx, "d_gate_up": d_gate_up, "d_down": d_down}
    results["d_routing_weights"] = d_weights
    if gate_up_bias is not None:
        results["d_gate_up_bias"] = d_first_bias
    if down_bias is not None:
        results["d_down_bias"] = d_last_bias
    return results


def sort_slots(expert_ids: Any, num_experts: int) -> dict[str, Array]:
    """Returns a dispatch plan's four arrays. Slots with an id out of range come last."""
    ids = to_numpy(expert_ids).ravel()
    groups = [np.flatnonzero(ids == expert) for expert in range(num_experts)]
    counts = np.array([len(group) for group in groups])
    order = np.concatenate([*groups, np.flatnonzero((ids < 0) | (ids >= num_experts))])
    offsets = np.cumsum([0, *counts])
    plan = {"counts": counts, "offsets": offsets, "order": order, "inverse": np.argsort(order)}
    return {name: values.astype(np.int32) for name, values in plan.items()}


def _softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    shares: Array = powers / powers.sum(axis=-1, keepdims=True)
    return shares


def _best(values: Array, count: int) -> Array:
    return np.argsort(-values, axis=-1, kind="stable")[..., :count]


def route(
    logits: Any,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    num_groups: int = 1,
    top_groups: int = 1,
    selection_bias: Any = 0.0,
) -> tuple[Array, Array, Array]:
    """Returns ids and weights [T,K], best first, and the probabilities [T,E], for logits [T,E]."""
    logits = to_float64(logits)
    scores = 1 / (1 + np.exp(-logits)) if scoring == "sigmoid" else _softmax(logits)
    groups = (scores + to_float64(selection_bias)).reshape(len(logits), num_groups, -1)
    for token_groups in groups:
        votes = np.sort(token_groups, axis=1)[:, -2:].sum(axis=1)
        token_groups[_best(votes, num_groups)[top_groups:]] = -np.inf
    ids = _best(groups.reshape(logits.shape), top_k)
    if scoring == "topk_softmax":
        weights = _softmax(np.take_along_axis(logits, ids, axis=1))
    else:
        weights = np.take_along_axis(scores, ids, axis=1)
        weights = weights / weights.sum(axis=1, keepdims=True) if renormalize else weights
    return ids, scale * weights, scores / scores.sum(axis=1, keepdims=True)


def balancing_loss(ids: Array, probabilities: Array, coef: float) -> float:
    tokens, experts = probabilities.shape
    loads = np.bincount(ids.ravel(), minlength=experts) / tokens
    return float(coef * experts * loads @ probabilities.mean(axis=0))
