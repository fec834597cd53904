import pytest

from moekit.golden import registry
from moekit.golden.compare import assert_close
from moekit.golden.cpu_moe import layer_tolerance
from moekit.golden.loader import load, to_torch
from moekit.kernels import CpuExperts
from tests.cpu_moe.layers import assert_right


@pytest.mark.parametrize("case", registry.cases("expert_layer"))
def test_golden(case, format, isa):
    golden = load("expert_layer", case)
    t = {name: to_torch(array) for name, array in golden.tensors.items()}
    activation = golden.params["activation"]
    biases = {name: t[name] for name in ("gate_bias", "up_bias", "down_bias") if name in t}
    expert_map, start = t.get("expert_map"), t.get("accumulate_into")
    inputs = t["x"], t["expert_ids"], t["routing_weights"]

    weights = t.get("gate"), t["up"], t["down"]
    layer = CpuExperts.from_weights(
        *weights, format=format, isa=isa, activation=activation, expert_map=expert_map, **biases
    )
    y = layer(*inputs) if start is None else layer(*inputs, out=start.clone(), accumulate=True)

    dtype = t["x"].dtype
    assert_close(y, golden["y"], layer_tolerance(format, dtype, against="original"), dtype=dtype)
    # That tolerance includes the weights' rounding. This one leaves a kernel far less room.
    if expert_map is not None:
        biases = {name: bias[expert_map] for name, bias in biases.items()}
    assert_right(y, layer, *inputs, activation=activation, accumulate_into=start, **biases)
