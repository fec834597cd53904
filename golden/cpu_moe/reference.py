"""The expert layer in float64, written to be read rather than to be fast."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from moekit.golden.arrays import Array, to_float64, to_numpy

# Source expert -> (gate [I,H], up [I,H], down [H,I]), as arrays or tensors of any float type.
# The gate is None for "relu2".
ExpertWeights = Callable[[int], Sequence[Any]]

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _sigmoid(values: Array) -> Array:
    sigmoid: Array = np.exp(-np.logaddexp(0.0, -values))
    return sigmoid


def _silu(gate: Array, up: Array) -> Any:
    return gate * _sigmoid(gate) * up


def _gelu(gate: Array, up: Array) -> Any:
    # 1 + erf(z) cancels for negative z; erfc(-z) is the same number and does not.
    return gate * 0.5 * _erfc(-gate / math.sqrt(2)) * up


def _gelu_tanh(gate: Array, up: Array) -> Any:
    # Likewise (1 + tanh(z)) / 2 is sigmoid(2z).
    return gate * _sigmoid(2 * math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)) * up


def _gpt_oss(gate: Array, up: Array) -> Any:
    gate = np.minimum(gate, 7.0)
    return (np.clip(up, -7.0, 7.0) + 1) * gate * _sigmoid(1.702 * gate)


# Each maps the gate and up projections to the intermediate.
ACTIVATIONS: dict[str, Callable[[Array, Array], Array]] = {
    "silu": _silu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "gpt_oss": _gpt_oss,
}


class CustomSilu:
    """A name such as "silu(limit=10)", as a function of the gate and up projections."""

    def __init__(self, name: str) -> None:
        pairs = (setting.split("=") for setting in name.removeprefix("silu(")[:-1].split(","))
        given = {key.strip(): float(number) for key, number in pairs}
        self.scale, self.up_offset = given.pop("scale", 1.0), given.pop("up_offset", 0.0)
        self.limit = given.pop("limit", math.inf)
        self.gate_limit = given.pop("gate_limit", self.limit)
        self.gate_cap, self.up_cap = given.pop("gate_cap", None), given.pop("up_cap", None)
        if given:
            raise ValueError(f"activation {name!r} has the unknown setting {min(given)}")

    def __call__(self, gate: Array, up: Array) -> Any:
        gate, up = np.minimum(gate, self.gate_limit), np.clip(up, -self.limit, self.limit)
        share = _sigmoid(self.scale * gate)
        return _capped(gate, self.gate_cap) * share * (_capped(up, self.up_cap) + self.up_offset)


def _capped(values: Array, cap: float | None) -> Any:
    return values if cap is None else cap * np.tanh(values / cap)


def find_activation(name: str) -> Callable[[Any, Array], Array]:
    """One of `ACTIVATIONS`, SiLU with settings, or "relu2", which has no gate and ignores it."""
    if name in ACTIVATIONS:
        return ACTIVATIONS[name]
    if name == "relu2":
        return lambda _, up: np.maximum(up, 0.0) ** 2
    if re.fullmatch(r"silu\([^=,]+=[^=,]+(,[^=,]+=[^=,]+)*\)", str(name)):
        return CustomSilu(name)
    names = ", ".join([*ACTIVATIONS, "relu2"])
    raise ValueError(f"activation must be one of {names} or silu(SETTING=NUMBER), got {name!r}")


def stacked(gate: Any, up: Any, down: Any) -> ExpertWeights:
    """Serves experts from `gate` and `up` of shape [E,I,H] and `down` of shape [E,H,I]."""
    return lambda expert: (None if gate is None else gate[expert], up[expert], down[expert])


def _project(inputs: Array, weight: Any, bias: Any, expert: int) -> Array:
    product: Array = inputs @ to_float64(weight).T
    return product if bias is None else product + to_float64(bias[expert])


@np.errstate(invalid="ignore", over="ignore")
def expert_layer(
    x: Any,
    expert_ids: Any,
    routing_weights: Any,
    weights: ExpertWeights,
    num_experts: int,
    *,
    activation: str = "silu",
    gate_bias: Any = None,
    up_bias: Any = None,
    down_bias: Any = None,
    expert_map: Any = None,
    accumulate_into: Any = None,
) -> Array:
    """Returns the layer's output in float64, with the shape of `x`. No argument is changed.

    `x` is [...,H]; `expert_ids` and `routing_weights` are [...,K]. `weights` is called once for
    each expert in use, and one matrix at a time is widened, so a layer of any size can be checked.

    `num_experts`, `weights` and the biases speak of source experts. With `expert_map`, ids name its
    slots. An id of -1 or the number of slots contributes nothing, whatever its weight.
    """
    activate = find_activation(activation)
    x, ids, routing = to_float64(x), to_numpy(expert_ids), to_float64(routing_weights)
    if ids.shape != routing.shape or ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"x {x.shape}, expert_ids {ids.shape} and routing_weights {routing.shape} do not agree"
        )
    count = math.prod(x.shape[:-1])
    tokens = x.reshape(count, x.shape[-1])
    ids, routing = ids.reshape(count, ids.shape[-1]), routing.reshape(count, ids.shape[-1])
    sources = _source_experts(ids, num_experts, expert_map)

    y = np.zeros_like(tokens)
    for expert in np.unique(sources[sources >= 0]).tolist():
        token, choice = np.nonzero(sources == expert)
        gate, up, down = weights(expert)
        intermediate = activate(
            None if gate is None else _project(tokens[token], gate, gate_bias, expert),
            _project(tokens[token], up, up_bias, expert),
        )
        output = _project(intermediate, down, down_bias, expert)
        # A token may name one expert twice, which `y[token] +=` would count once.
        np.add.at(y, token, routing[token, choice, None] * output)

    if accumulate_into is not None:
        y += to_float64(accumulate_into).reshape(y.shape)
    return y.reshape(x.shape)


def _source_experts(ids: Array, num_experts: int, expert_map: Any) -> Array:
    """Returns the source expert that each id stands for, or -1 for "not here"."""
    slots = np.arange(num_experts) if expert_map is None else to_numpy(expert_map)
    if ((slots < 0) | (slots >= num_experts)).any():
        raise ValueError(f"expert_map must hold experts from 0 to {num_experts - 1}")
    if ((ids < -1) | (ids > len(slots))).any():
        raise ValueError(f"expert_ids must be from -1 to {len(slots)}")
    # Both -1 and len(slots) index the appended entry.
    sources: Array = np.append(slots, -1)[ids]
    return sources
