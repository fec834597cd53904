"""The expert-parallel layer against the single-process one."""

import dataclasses
import math

import pytest
import torch
import torch.distributed as dist

from moekit.golden.collectives import expected_error
from moekit.golden.compare import Tolerance, assert_close
from moekit.golden.cpu_moe import expert_layer, layer_tolerance, stacked
from moekit.kernels import ExpertParallelMoE, moe_experts
from tests.collectives.layer_work import HIDDEN, SAME_SUMS, WIDTH, Setup, check_training, share
from tests.collectives.rank_work import drawn
from tests.collectives.ranks import same_bits

SETUPS = {
    "one rank": Setup((3,), (9,)),
    "even": Setup((2, 2), (16, 16)),
    "uneven": Setup((1, 4, 2), (5, 31, 12)),
    "a rank has no tokens": Setup((2, 2, 1), (7, 0, 20)),
    "a rank receives none": Setup((2, 1, 3), (8, 9, 10), used=3),
    "a rank neither has nor receives any": Setup((3, 2), (11, 0), used=3),
    "a rank has no experts": Setup((2, 0, 3), (6, 13, 4)),
    "eight ranks": Setup((1, 2, 1, 0, 3, 1, 1, 2), (3, 0, 8, 5, 1, 0, 17, 2)),
}


@pytest.mark.parametrize("tweaks", [{}, {"chunked": True}, {"collectives": True}], ids=str)
@pytest.mark.parametrize("name", SETUPS)
def test_outputs_and_gradients_match_one_process(ranks, name, tweaks):
    check_training(ranks, SETUPS[name], tweaks=tweaks)


class _Scaling(torch.nn.Module):
    """Expert e multiplies by e + 1. It trusts that the weights of absent experts are zero."""

    num_experts = 2

    def forward(self, x, ids, weights):
        return x * (weights * (ids + 1 + 2 * dist.get_rank())).sum(-1, keepdim=True)


def _scale(group, hidden, top_k):
    tokens = 1 + 2 * dist.get_rank()
    x = torch.ones(hidden, tokens, dtype=torch.float16).T.requires_grad_()
    weights = torch.ones(top_k, tokens, dtype=torch.bfloat16).T.requires_grad_()
    ids = torch.arange(top_k).expand(tokens, top_k)
    y = ExpertParallelMoE(_Scaling(), 4, group)(x, ids, weights)
    y.sum().backward()
    total = top_k * (top_k + 1) // 2
    assert (y == total).all() and (x.grad == total).all()
    assert (weights.grad == hidden * (ids + 1)).all()


@pytest.mark.parametrize(("hidden", "top_k"), [(1, 1), (3, 4), (7, 1)])
def test_any_module_and_odd_strided_rows(ranks, hidden, top_k):
    ranks.run(_scale, hidden, top_k, size=2)


def test_only_the_experts_need_gradients(ranks):
    check_training(ranks, SETUPS["a rank has no experts"], frozen_inputs=True, activation="gelu")


def test_bfloat16(ranks):
    setup = dataclasses.replace(SETUPS["uneven"], dtype=torch.bfloat16)
    check_training(ranks, setup, layer_tolerance("bf16", setup.dtype, against="original"))


@pytest.mark.parametrize("name", ["uneven", "a rank neither has nor receives any"])
@pytest.mark.parametrize("format", ["int8", "fp8", "mxfp8"])
def test_quantised_payloads(ranks, format, name):
    # An error in x passes through gate and up, a gain of sqrt(3). dy and the answer add one each.
    typical = math.sqrt(5) * expected_error(format)
    tolerance = Tolerance(2 * typical, 12 * typical)
    both = check_training(ranks, SETUPS[name], tolerance, format=format)
    outward = check_training(ranks, SETUPS[name], tolerance, format=format, quantize_combine=False)
    assert typical / 2 < outward != both


def _no_tokens_anywhere(group):
    setup = Setup((1, 2), (0, 0))
    local = [w[share(setup.experts, dist.get_rank())].requires_grad_() for w in setup.weights()]
    x, ids, weights, _ = setup.inputs()
    y = ExpertParallelMoE(local, 3, group, format="int8")(x.requires_grad_(), ids, weights)
    y.sum().backward()
    return y.detach(), local[0].grad


def test_no_rank_has_tokens(ranks):
    for y, gradient in ranks.run(_no_tokens_anywhere, size=2):
        assert y.shape == (0, HIDDEN) and not gradient.any()


def _biases(experts):
    return drawn(0, (experts, 2 * WIDTH)), drawn(1, (experts, HIDDEN))


def _two_layers(make_layer, x, ids, weights):
    x = x.requires_grad_()
    y = make_layer()(make_layer()(x, ids, weights), ids, weights)
    return y.detach(), *torch.autograd.grad(y.sum(), x)


def _stacked_layers(group, setup):
    rank = dist.get_rank(group)
    local = [t[share(setup.experts, rank)] for t in (*setup.weights(), *_biases(5))]
    x, ids, weights, _ = (t[None, share(setup.tokens, rank)] for t in setup.inputs())

    def make_layer():
        return ExpertParallelMoE(local, 5, group, activation="gpt_oss")

    first, second = (_two_layers(make_layer, x, ids.int(), weights) for _ in range(2))
    assert all(map(same_bits, first, second))
    return first


def test_two_layers_with_biases_and_batched_tokens_repeat_their_bits(ranks):
    setup = SETUPS["a rank has no tokens"]
    results = ranks.run(_stacked_layers, setup, size=3)
    options = dict(
        zip(("gate_up_bias", "down_bias"), _biases(5), strict=True), activation="gpt_oss"
    )

    def single(x, ids, weights):
        return moe_experts(x, *setup.weights(), ids, weights, **options)

    expected = _two_layers(lambda: single, *setup.inputs()[:3])
    for parts, reference in zip(zip(*results, strict=True), expected, strict=True):
        assert_close(torch.cat(parts, dim=1)[0], reference, SAME_SUMS)


def _cpu_experts(setup, experts):
    from moekit.kernels import CpuExperts, CpuPool

    gate_up, down = (weight[experts] for weight in setup.weights())
    if not len(down):
        return None
    return CpuExperts.from_weights(*gate_up.chunk(2, dim=1), down, "int8", pool=CpuPool(1))


def _infer(group, setup):
    rank = dist.get_rank(group)
    experts = share(setup.experts, rank)
    layer = ExpertParallelMoE(_cpu_experts(setup, experts), sum(setup.experts), group)
    assert layer.local_range == range(experts.start, experts.stop)
    x, ids, weights, _ = (t[share(setup.tokens, rank)] for t in setup.inputs())
    y = layer(x.requires_grad_(), ids, weights)
    with pytest.raises(RuntimeError, match="CpuExperts or GpuExperts has no gradient"):
        (x + y).sum().backward()
    return y.detach()


def _differentiate_gpu_experts(group, setup):
    from moekit.kernels import GpuExperts

    rank = dist.get_rank(group)
    gate_up, down = (weight[share(setup.experts, rank)] for weight in setup.weights())
    experts = None
    if len(down):
        experts = GpuExperts.from_weights(*gate_up.chunk(2, dim=1), down, "int8", device="cpu")
    layer = ExpertParallelMoE(experts, sum(setup.experts), group)
    x, ids, weights, _ = (t[share(setup.tokens, rank)] for t in setup.inputs())
    y = layer(x.requires_grad_(), ids, weights)
    with pytest.raises(RuntimeError, match="CpuExperts or GpuExperts has no gradient"):
        (x + y).sum().backward()


def test_every_rank_refuses_a_backward_pass_through_gpu_experts(ranks):
    setup = SETUPS["a rank neither has nor receives any"]
    ranks.run(_differentiate_gpu_experts, setup, size=len(setup.experts))


@pytest.mark.parametrize("name", ["uneven", "a rank neither has nor receives any", "eight ranks"])
def test_cpu_experts_match_one_process_and_the_reference(ranks, name):
    setup = SETUPS[name]
    y = torch.cat(ranks.run(_infer, setup, size=len(setup.experts)))
    inputs = setup.inputs()[:3]
    assert_close(y, _cpu_experts(setup, slice(None))(*inputs), SAME_SUMS)
    gate_up, down = setup.weights()
    reference = expert_layer(*inputs, stacked(*gate_up.chunk(2, dim=1), down), len(down))
    assert_close(y, reference, layer_tolerance("int8", against="original"), dtype=torch.float32)


def _compiled_under_autocast(group, setup):
    rank = dist.get_rank(group)
    local = [weight[share(setup.experts, rank)].requires_grad_() for weight in setup.weights()]
    x, ids, weights, _ = (t[share(setup.tokens, rank)] for t in setup.inputs())
    layer = ExpertParallelMoE(local, sum(setup.experts), group)
    with torch.autocast("cpu", torch.bfloat16):
        y = torch.compile(lambda x: layer(x, ids, weights) * 2, backend="eager")(x)
    y.sum().backward()
    assert local[0].grad.dtype == torch.float32 and local[0].grad.any()
    return y.detach()


def test_inside_a_compiled_function_under_autocast(ranks):
    setup = SETUPS["even"]
    y = torch.cat(ranks.run(_compiled_under_autocast, setup, size=2))
    x, ids, weights, _ = setup.inputs()
    tolerance = layer_tolerance("bf16", torch.bfloat16, against="original")
    assert_close(y, 2 * moe_experts(x, *setup.weights(), ids, weights), tolerance)
