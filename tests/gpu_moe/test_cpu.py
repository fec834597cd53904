"""The CPU path, and the checks of arguments."""

import numpy as np
import pytest
import torch

from moekit.golden import loader
from moekit.golden.gpu_moe import CASES, with_gradients
from moekit.kernels import dispatch, moe_experts
from tests.gpu_moe import suites
from tests.gpu_moe.autograd_suite import AutogradSuite
from tests.gpu_moe.layers import assert_same_bits, infer, random_layer, to_tensors, train


class TestExperts(suites.ExpertsSuite):
    pass


class TestDispatch(suites.DispatchSuite):
    pass


@pytest.fixture
def tensors():
    return to_tensors(random_layer(5, 3, 2, 16, 8, biases=True), "cpu", torch.float32)


@pytest.mark.parametrize("activation", sorted({case.params["activation"] for case in CASES}))
def test_the_reference_gradients_are_the_slopes_of_its_output(activation):
    arrays = random_layer(6, 3, 2, 16, 8, activation=activation, biases=True)
    grads, rng, step = (
        with_gradients(**arrays, activation=activation),
        np.random.RandomState(1),
        1e-6,
    )
    for name in set(arrays) - {"dy", "expert_ids"}:
        direction = rng.standard_normal(arrays[name].shape)
        moved = [{name: arrays[name].astype(float) + s * direction} for s in (step, -step)]
        high, low = (with_gradients(**arrays | m, activation=activation)["y"] for m in moved)
        slope = ((high - low) * arrays["dy"].astype(float)).sum() / (2 * step)
        assert slope == pytest.approx((grads[f"d_{name}"] * direction).sum(), rel=1e-6), name


def test_the_gpt_oss_case_reaches_its_clamps():
    golden = to_tensors(loader.load("gpu_moe", "gpt_oss").tensors, "cpu", torch.float32)
    gate, up = (golden["x"] @ golden["gate_up"][0].T).chunk(2, dim=1)
    assert min(gate.max(), up.max(), -up.min()) > 8


def test_compiles_whole_and_with_new_sizes():
    compiled = torch.compile(moe_experts, fullgraph=True, backend="aot_eager")
    for tokens in (5, 7, 9):
        tensors = to_tensors(random_layer(tokens, 3, 2, 16, 8, biases=True), "cpu", torch.float32)
        assert_same_bits(train(tensors, compiled), train(tensors))


def test_the_registered_op_agrees_with_its_fake(tensors):
    names = "x", "gate_up", "down", "routing_weights", "gate_up_bias", "down_bias"
    floats = [tensors[name].requires_grad_() for name in names]
    arguments = (*floats, tensors["expert_ids"], "silu", "torch", True)
    checks = ("test_schema", "test_faketensor", "test_autograd_registration")
    report = torch.library.opcheck(torch.ops.moekit.moe_experts, arguments, test_utils=checks)
    assert set(report.values()) == {"SUCCESS"}


def test_meta_tensors_give_the_shape(tensors):
    assert infer({name: t.to("meta") for name, t in tensors.items()}).shape == (5, 16)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("x", lambda t: t[:, :-1], ValueError, r"x must have shape \[5, 16\]"),
        ("x", lambda t: t.numpy(), TypeError, "x must be a tensor"),
        ("x", lambda t: t.double(), TypeError, "x must be torch.bfloat16 or"),
        ("x", lambda t: t.half(), TypeError, "must have one dtype"),
        ("x", lambda t: t.to("meta"), ValueError, "x is on meta"),
        ("gate_up", lambda t: t[:, :8], ValueError, "gate_up must have shape"),
        ("down", lambda t: t[0], ValueError, r"down must be \[E,H,I\]"),
        ("expert_ids", lambda t: t.float(), TypeError, "expert_ids must be torch.int32"),
        ("expert_ids", lambda t: t[1:], ValueError, "expert_ids must have shape"),
        ("expert_ids", lambda t: t[:, :0], ValueError, "K > 0"),
        ("expert_ids", lambda t: t * 0 + 4, ValueError, "from -1 to 3, got 4"),
        ("expert_ids", lambda t: t * 0 - 2, ValueError, "from -1 to 3, got -2"),
        ("routing_weights", lambda t: t[:, :1], ValueError, "routing_weights must have shape"),
        ("gate_up_bias", lambda t: t[0], ValueError, "gate_up_bias must have shape"),
        ("down_bias", lambda t: t[1:], ValueError, "down_bias must have shape"),
        ("activation", lambda _: "relu", ValueError, "activation must be one of silu"),
        ("backend", lambda _: "cutlass", ValueError, "backend must be one of"),
        ("backend", lambda _: "hopper", ValueError, "CUDA tensors"),
    ],
)
def test_bad_arguments_are_named(tensors, name, change, error, message):
    with pytest.raises(error, match=message):
        infer({**tensors, name: change(tensors.get(name))})


def test_bad_arguments_of_a_plan_are_named(tensors):
    with pytest.raises(ValueError, match="num_experts must be a positive integer"):
        dispatch(tensors["expert_ids"], 0)
    plan = dispatch(tensors["expert_ids"], 3)
    with pytest.raises(ValueError, match="x must have shape"):
        plan.gather(tensors["x"][1:])
    with pytest.raises(ValueError, match=r"rows must have shape \[10, 16\]"):
        plan.combine(tensors["x"])
    with pytest.raises(ValueError, match="routing_weights must have shape"):
        plan.combine(torch.ones(10, 4), torch.ones(10))


class TestAutograd(AutogradSuite):
    pass
