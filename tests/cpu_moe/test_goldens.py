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


@pytest.mark.parametrize("case", ["silu_cap", "relu2"])
def test_a_saved_layer_keeps_its_activation(case, tmp_path):
    golden = load("expert_layer", case)
    t = {name: to_torch(array) for name, array in golden.tensors.items()}
    options = {"activation": golden.params["activation"], "up_bias": t.get("up_bias")}
    layer = CpuExperts.from_weights(t.get("gate"), t["up"], t["down"], **options)
    layer.save(tmp_path / "layer")
    inputs = t["x"], t["expert_ids"], t["routing_weights"]
    assert CpuExperts.load(tmp_path / "layer")(*inputs).equal(layer(*inputs))


@pytest.mark.parametrize(
    ("activation", "message"),
    [
        ("relu2", "gate must be None"),
        ("gelu(limit=7)", "activation must be one of"),
        ("silu(clamp=7)", "may set each of scale, limit"),
        ("silu(limit=7,limit=8)", "once"),
        ("silu(limit=0)", "limit must be a number from"),
        ("silu(up_cap=nan)", "up_cap must be a number from"),
        ("silu(scale)", "scale must be a number from"),
    ],
)
def test_a_bad_activation_is_refused(activation, message):
    t = {name: to_torch(array) for name, array in load("expert_layer", "gelu").tensors.items()}
    with pytest.raises(ValueError, match=message):
        CpuExperts.from_weights(t["gate"], t["up"], t["down"], activation=activation)
