"""Higher derivatives, forward mode, tracers and views, against a dense layer in float64."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from moekit.golden.compare import assert_close
from moekit.golden.gpu_moe import tolerance
from moekit.kernels import dispatch, moe_experts
from tests.gpu_moe.layers import DIFFERENTIABLE, infer, random_layer, to_tensors, train


def dense_layer(x, gate_up, down, expert_ids, routing_weights, gate_up_bias, down_bias):
    gate, up = (torch.einsum("th,eih->tei", x, gate_up) + gate_up_bias).chunk(2, dim=-1)
    outputs = torch.einsum("tei,ehi->teh", F.gelu(gate) * up, down) + down_bias
    chosen = expert_ids[..., None] == torch.arange(len(down), device=x.device)
    return torch.einsum("tke,teh->th", chosen * routing_weights[..., None], outputs)


def penalty(function, x):
    """The first loss is linear, so the gradient that reaches the layer is a constant."""
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum() + x.sum(), x)[0]


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def dual_cotangent(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return dual(lambda dy: torch.autograd.grad(y, x, dy)[0], y.detach())


def squared(function):
    return lambda x: function(x).square().sum()


DERIVATIVES = {
    "penalty": penalty,
    "hvp": lambda f, x: torch.autograd.functional.hvp(squared(f), x, x.cos())[1],
    "dual": dual,
    "dual_cotangent": dual_cotangent,
    "func.grad": lambda f, x: torch.func.grad(squared(f))(x),
    "func.jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),))[1],
    "jvp_of_grad": lambda f, x: torch.func.jvp(torch.func.grad(squared(f)), (x,), (x.cos(),))[1],
    "vmap_of_grad": lambda f, x: torch.vmap(torch.func.grad(squared(f)))(torch.stack([x, -x])),
}


class AutogradSuite:
    device = "cpu"
    dtype = torch.float32

    def tensors(self, seed=0, dtype=None):
        arrays = random_layer(6, 5, 2, 32, 16, biases=True, seed=seed)
        tensors = to_tensors(arrays, self.device, dtype or self.dtype)
        # The last expert is idle, and one slot names none.
        tensors["expert_ids"].clamp_(max=3)[0, 0] = -1
        return tensors

    @pytest.mark.parametrize("name", DERIVATIVES)
    def test_derivatives(self, name):
        tensors = self.tensors(dtype=torch.float32)
        for wanted in DIFFERENTIABLE:

            def derivative(layer, dtype, wanted=wanted):
                given = {k: t.to(dtype) if k in DIFFERENTIABLE else t for k, t in tensors.items()}

                def function(tensor):
                    now = {**given, wanted: tensor}
                    # As a router's do, the weights depend on x.
                    now["routing_weights"] = now["routing_weights"] * now["x"][:, :2].sigmoid()
                    return infer(now, layer) * now["routing_weights"].sum() + tensor.square().mean()

                return DERIVATIVES[name](function, given[wanted]).reshape(1, -1)

            actual = derivative(functools.partial(moe_experts, activation="gelu"), torch.float32)
            expected = derivative(dense_layer, torch.float64)
            assert (actual - expected).norm() < 1e-5 * expected.norm(), wanted

    def test_a_graph_of_the_gradient_holds_the_same_gradient(self):
        tensors = self.tensors()
        x = tensors["x"].requires_grad_()
        (slope,) = torch.autograd.grad(infer(tensors), x, tensors["dy"], create_graph=True)
        assert_close(slope.detach(), train(tensors)["d_x"], tolerance("d_x", self.dtype))

    def test_a_plan_has_second_derivatives_and_refuses_forward_mode(self):
        tensors = self.tensors(dtype=torch.float32)
        plan, routed = dispatch(tensors["expert_ids"], 5), tensors["expert_ids"] >= 0

        def planned(x):
            return plan.combine(plan.gather(x).sin(), x[:, :2].cos())

        def plain(x):
            return x.sin() * (x[:, :2].cos() * routed).sum(1, keepdim=True)

        actual, expected = (penalty(function, tensors["x"]) for function in (planned, plain))
        assert (actual - expected).norm() < 1e-5 * expected.norm()
        for name in ("dual", "dual_cotangent", "func.jvp"):
            with pytest.raises(NotImplementedError, match="forward-mode"):
                DERIVATIVES[name](planned, tensors["x"])

    @pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
    @pytest.mark.parametrize("tracer", ["make_fx", "jit"])
    def test_a_traced_graph_runs_the_layer(self, tracer):
        first, second = self.tensors(), self.tensors(seed=1)

        def layer(*tensors):
            return infer(dict(zip(first, tensors, strict=True)))

        example = tuple(first.values())
        graph = torch.jit.trace(layer, example) if tracer == "jit" else make_fx(layer)(*example)
        assert torch.equal(graph(*second.values()), infer(second))
        second["x"].requires_grad_()
        with pytest.raises(RuntimeError, match="traced without gradients"):
            graph(*second.values()).sum().backward()

    def test_a_traced_backward_pass_runs_the_layer(self):
        graph, fresh = make_fx(lambda tensors: train(tensors))(self.tensors()), self.tensors(seed=1)
        torch.testing.assert_close(graph(fresh), train(fresh), rtol=0, atol=0)

    @pytest.mark.parametrize("name", [*DIFFERENTIABLE, "dy"])
    def test_a_negative_view_keeps_its_sign(self, name):
        tensors = self.tensors()
        negative = {**tensors, name: torch._neg_view(-tensors[name])}
        torch.testing.assert_close(train(negative), train(tensors), rtol=0, atol=0)
