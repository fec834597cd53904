"""The reference against a second, token-by-token reading of the contract in torch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from moekit.golden import registry
from moekit.golden.compare import Tolerance, assert_close, compare
from moekit.golden.cpu_moe import ACTIVATIONS, expert_layer, layer_tolerance, stacked
from moekit.golden.loader import load, to_torch

FLOAT32_ROUNDING = Tolerance(row=2**-24, element=2**-24)


def gpt_oss(gate, up):
    gate = gate.clamp(max=7)
    return (up.clamp(-7, 7) + 1) * gate * torch.sigmoid(1.702 * gate)


TORCH_ACTIVATIONS = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu": lambda gate, up: functional.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "gpt_oss": gpt_oss,
    "silu(limit=6,gate_limit=5)": lambda g, u: functional.silu(g.clamp(max=5)) * u.clamp(-6, 6),
    "silu(scale=1.5,up_offset=0.5,gate_cap=4,up_cap=6)": lambda gate, up: (
        4 * (gate / 4).tanh() * (1.5 * gate).sigmoid() * (6 * (up / 6).tanh() + 0.5)
    ),
    "relu2": lambda _, up: functional.relu(up) ** 2,
}


def token_by_token(golden):
    t = {name: to_torch(array).double() for name, array in golden.tensors.items()}
    slots = list(golden.tensors.get("expert_map", range(len(t["up"]))))
    y = t.get("accumulate_into", torch.zeros_like(t["x"]))

    def project(name, expert, values):
        bias = t[f"{name}_bias"][expert] if f"{name}_bias" in t else 0
        return t[name][expert] @ values + bias if name in t else None

    for (token, choice), slot in np.ndenumerate(golden["expert_ids"]):
        if slot not in (-1, len(slots)):
            expert, x = slots[slot], t["x"][token]
            activation = TORCH_ACTIVATIONS[golden.params["activation"]]
            hidden = activation(project("gate", expert, x), project("up", expert, x))
            y[token] += t["routing_weights"][token, choice] * project("down", expert, hidden)
    return y


@pytest.mark.parametrize("case", registry.cases("expert_layer"))
def test_case_agrees_with_torch(case):
    golden = load("expert_layer", case)
    assert_close(golden["y"], token_by_token(golden), FLOAT32_ROUNDING, dtype="float32")


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_over_a_wide_range(name):
    gate, up = np.meshgrid(np.linspace(-1000, 1000, 4001), [-9.0, -0.5, 3.0, 9.0])
    expected = TORCH_ACTIVATIONS[name](torch.tensor(gate), torch.tensor(up))
    np.testing.assert_allclose(ACTIVATIONS[name](gate, up), expected, rtol=1e-12, atol=1e-14)


def test_each_expert_in_use_is_fetched_once():
    golden, fetched = load("expert_layer", "decode"), []

    def fetch(expert):
        fetched.append(expert)
        return golden["gate"][expert], golden["up"][expert], golden["down"][expert]

    x = np.ones((1, 2, 256))
    y = expert_layer(x, [[[0, 2], [1, 4]]], np.ones((1, 2, 2)), fetch, 8, expert_map=[6, 1, 6, 7])
    assert sorted(fetched) == [1, 6]
    assert y.shape == x.shape


@pytest.mark.parametrize("bad", [-2, 5])
def test_ids_out_of_range_are_refused(bad):
    with pytest.raises(ValueError, match="expert_ids"):
        expert_layer(np.ones((1, 2)), [[bad]], [[1.0]], None, 4)


@pytest.mark.parametrize("format", ["bf16", "int8", "int4"])
def test_tolerances_catch_one_dropped_expert_of_eight(format):
    golden = load("expert_layer", "prefill")
    layer = stacked(golden["gate"], golden["up"], golden["down"])
    ids, weights = np.tile(np.arange(8), (150, 1)), np.ones((150, 8))
    reference = expert_layer(golden["x"], ids, weights, layer, 8)
    ids[149, 7] = -1
    dropped = expert_layer(golden["x"], ids, weights, layer, 8)
    result = compare(dropped, reference, layer_tolerance(format, "bfloat16"))
    assert not result.ok
    assert result.worst_row == (149,)


def test_a_layer_of_two_formats_gets_the_tolerance_of_the_coarser():
    for format in ("group4_k+bf16", "int8+int4"):
        assert layer_tolerance(format) == layer_tolerance("int8")
        for_original = layer_tolerance(format, against="original")
        assert for_original == layer_tolerance("int4", against="original")
    for format in ("int8+", "int8+int8+int8"):
        with pytest.raises(ValueError, match="format must be one of"):
            layer_tolerance(format)
