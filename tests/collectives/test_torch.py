"""The collectives under torch's compiler, tracers and kinds of autograd."""

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from moekit.kernels import ExpertParallelMoE, compressed_all_reduce, quant_all_reduce
from tests.collectives.rank_work import drawn
from tests.collectives.ranks import same_bits

REDUCTIONS = {
    "compressed": lambda x, group: compressed_all_reduce(x, group=group),
    "out": lambda x, group: compressed_all_reduce(x, group=group, out=torch.empty_like(x)),
    "in place": lambda x, group: compressed_all_reduce(x := x * 1, group=group, out=x),
    "quantised": lambda x, group: quant_all_reduce(
        torch.ones(x.shape, dtype=torch.int8), x[:, :1], "sum", torch.float32, group
    ),
}
every_reduction = pytest.mark.parametrize("name", REDUCTIONS)


def _use_the_first_on_one_rank(group, name, requires_grad):
    reduce, is_first = REDUCTIONS[name], dist.get_rank() == 0

    def step(a, b):
        first, second = reduce(a, group), reduce(b, group)
        reduce(a, group)
        return 2 * a, second, first if is_first else None

    torch.compiler.reset()
    a, b = torch.ones(2, 128, requires_grad=requires_grad), torch.full((2, 128), 100.0)
    doubled, second, _ = torch.compile(step, backend="aot_eager", fullgraph=True)(a, b)
    torch.testing.assert_close(second, 2 * b)
    if requires_grad:
        doubled.sum().backward()
        assert a.grad.eq(2).all()


@pytest.mark.parametrize("name", ["compressed", "in place", "quantised"])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_compiler_keeps_calls_whose_results_are_unused(ranks, name, requires_grad):
    ranks.run(_use_the_first_on_one_rank, name, requires_grad, size=2)


def _trace(group, name):
    def reduce(x):
        return REDUCTIONS[name](x, group)

    example, x = torch.ones(2, 128), drawn(dist.get_rank(), (2, 128))
    for graph in (make_fx(reduce)(example), torch.jit.trace(reduce, example, check_trace=False)):
        assert same_bits(graph(x), reduce(x))
    assert same_bits(reduce(torch._neg_view(-x)), reduce(x))


@every_reduction
def test_traced_graphs_and_negative_views(ranks, name):
    ranks.run(_trace, name, size=2)


def _differentiate(group, name):
    reduce, x = REDUCTIONS[name], torch.ones(2, 128, requires_grad=True)
    with pytest.raises(RuntimeError, match="all_reduce has no gradient"):
        (x + reduce(x, group)).sum().backward()
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="all_reduce has no gradient"):
        reduce(forward_ad.make_dual(x.detach(), x.detach()), group)
    with pytest.raises(RuntimeError, match="all_reduce has no gradient"):
        torch.func.grad(lambda x: reduce(x, group).sum())(x)


@every_reduction
def test_a_derivative_fails_rather_than_skips_the_call(ranks, name):
    ranks.run(_differentiate, name, size=2)


def _average_a_parameter(group):
    weight = torch.nn.Parameter(torch.full((128,), 2.0 * dist.get_rank()))
    compressed_all_reduce(weight, group=group, op="mean", out=weight)
    weight.square().sum().backward()
    torch.testing.assert_close(weight.grad, torch.full((128,), 2.0))


def test_a_parameter_can_be_averaged_in_place(ranks):
    ranks.run(_average_a_parameter, size=2)


def _layer(group):
    layer = ExpertParallelMoE((drawn(0, (1, 16, 8)), drawn(1, (1, 8, 8))), 2, group)
    return lambda x: layer(x, torch.tensor([[0, 1]] * 3), x[:, :2])


def _dual(layer, x):
    with forward_ad.dual_level():
        layer(forward_ad.make_dual(x, x))


ATTEMPTS = {
    "no second derivative": lambda f, x: torch.autograd.grad(f(x).sum(), x, create_graph=True),
    "no forward-mode": _dual,
    "no torch.func": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "cannot be traced by make_fx": lambda f, x: make_fx(f)(x),
    "torch.jit.trace": lambda f, x: torch.jit.trace(f, x),
}


def _attempt_on_one_rank(group, name):
    layer, x = _layer(group), drawn(2, (3, 8)).requires_grad_()
    return ATTEMPTS[name](layer, x) if dist.get_rank() else layer(x).sum().backward()


@pytest.mark.parametrize("name", ATTEMPTS)
def test_what_the_layer_cannot_do_is_refused_on_all_ranks(ranks, name):
    for outcome in ranks.outcomes(_attempt_on_one_rank, name, size=2):
        assert name in str(outcome)


def _under_a_mode(group):
    layer, x = _layer(group), drawn(2, (3, 8))

    def step(x):
        y = layer(x := x.detach().requires_grad_())
        y.backward(torch._neg_view(y.detach()))
        return y.detach(), x.grad

    with FlopCounterMode(display=False):
        watched = step(x)
    assert all(map(same_bits, watched, step(x)))
    assert all(map(same_bits, watched, step(torch._neg_view(-x))))


def test_the_layer_under_a_dispatch_mode_and_on_negative_views(ranks):
    ranks.run(_under_a_mode, size=2)
