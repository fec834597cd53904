"""Router and MoE on the CPU."""

import pytest
import torch

from moekit.kernels import MoE, Router
from tests.gpu_moe import module_suite


class TestModule(module_suite.ModuleSuite):
    pass


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MoE(8, 0, 4, 2), "intermediate_size must be a positive"),
        (lambda: MoE(8, 8, 4, 5), "top_k is 5, but only 4"),
        (lambda: MoE(8, 8, 4, 2, activation="relu"), "activation must be one of"),
        (lambda: MoE(8, 8, 4, 2, num_shared_experts=-1), "num_shared_experts must be"),
        (lambda: MoE(8, 8, 4, 2, router=Router(8, 6, 2)), r"are \(8, 6, 2\), not \(8, 4, 2\)"),
        (lambda: MoE(8, 8, 4, 2)(torch.ones(3, 7)), r"x must be \[...,8\]"),
        (lambda: Router(8, 4, 2, scoring="relu"), "scoring must be one of"),
        (lambda: Router(8, 4, 2, num_groups=2), "needs scoring"),
        (lambda: Router(8, 4, 2, scoring="sigmoid", num_groups=3), "must divide"),
        (lambda: Router(8, 4, 3, scoring="sigmoid", num_groups=2), "only 2 experts"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("key", "value"),
    [("1.up_proj", None), ("1.up_proj", torch.ones(8, 4)), ("2.up_proj", torch.ones(4, 8))],
)
def test_a_missing_misshapen_or_surplus_expert_is_named(key, value):
    shapes = {"gate": (4, 8), "up": (4, 8), "down": (8, 4)}
    state = {
        f"experts.{e}.{n}_proj.weight": torch.ones(s) for n, s in shapes.items() for e in (0, 1)
    }
    state |= {"gate.weight": torch.ones(2, 8), f"experts.{key}.weight": value}
    with pytest.raises(RuntimeError, match=f"experts.{key}.weight"):
        MoE(8, 4, 2, 1).load_state_dict({k: v for k, v in state.items() if v is not None})


def test_the_selection_bias_survives_a_cast():
    router = Router(8, 4, 2, scoring="sigmoid")
    bias = router.e_score_correction_bias.uniform_().clone()
    assert router.bfloat16().weight.dtype == torch.bfloat16
    assert torch.equal(router.e_score_correction_bias, bias)


def test_builds_on_the_meta_device():
    layer = MoE(8, 8, 4, 2, router=Router(8, 4, 2, scoring="sigmoid"), device="meta")
    source = MoE(8, 8, 4, 2, router=Router(8, 4, 2, scoring="sigmoid"))
    layer.load_state_dict(source.state_dict(), assign=True)
    x = torch.randn(3, 8)
    assert torch.equal(layer(x), source(x))


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (torch.ones(3), ValueError, r"mask must have shape \[2, 3\]"),
        ([1, 1], TypeError, "mask must be a tensor"),
        (torch.tensor([[0, 0, -torch.inf]] * 2), RuntimeError, "1 for a token and 0 for padding"),
    ],
)
def test_a_bad_mask_is_named(mask, error, message):
    with pytest.raises(error, match=message):
        MoE(8, 8, 4, 2)(torch.ones(2, 3, 8), mask=mask)
