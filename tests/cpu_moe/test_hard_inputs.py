"""Shapes and values that have broken other expert layers."""

import dataclasses

import pytest
import torch

from moekit.golden.compare import assert_close
from moekit.golden.cpu_moe import ACTIVATIONS, expert_layer, layer_tolerance
from moekit.kernels import CpuExperts
from tests.cpu_moe.layers import (
    assert_right,
    assert_same_bits,
    normal,
    random_inputs,
    random_layer,
    random_weights,
)


@pytest.mark.parametrize(
    "shape",
    [
        (2, 128, 96),
        (2, 128, 320),
        (1, 64, 1408),
        (1, 2880, 64),
        (1, 7168, 64),
        (1, 64, 14336),
        (3, 1, 1),
        (2, 1, 70),
        (2, 70, 1),
        (2, 3, 5),
        (512, 16, 16),
    ],
    ids=str,
)
def test_awkward_shapes(shape, format, isa):
    layer = random_layer(format, *shape, isa=isa)
    assert (layer.num_experts, layer.hidden_size, layer.intermediate_size) == shape
    inputs = random_inputs(layer, 24, 1)
    assert_right(layer(*inputs), layer, *inputs)


def test_no_tokens_then_few_then_very_many(format, isa):
    layer = random_layer(format, 4, 128, 192, isa=isa, max_len=1024)
    for tokens in (0, 1, 3000, 2):
        inputs = random_inputs(layer, tokens)
        assert_right(layer(*inputs), layer, *inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_32_neighbouring_activations_of_1e4(dtype, format, isa):
    layer = random_layer(format, 4, 256, 256, isa=isa)
    x, ids, weights = random_inputs(layer, 12)
    x[:, 64:96] = 1e4
    x = x.to(dtype)
    assert_right(layer(x, ids, weights), layer, x, ids, weights)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_tiny_and_huge_tokens(scale, format, isa):
    layer = random_layer(format, isa=isa)
    x, ids, weights = random_inputs(layer)
    assert_right(layer(x * scale, ids, weights), layer, x * scale, ids, weights)


def test_sums_of_the_largest_products_do_not_saturate(format, isa):
    # A single spike becomes values of one magnitude under a rotation, and so fills the 8-bit range.
    spikes, flat = torch.zeros(256), torch.ones(256)
    spikes[::64] = 8
    x = torch.stack([spikes, -spikes, flat, -flat, torch.eye(256)[0] * 16] * 8)
    gate = x.repeat(2, 1)[None] / 256
    layer = CpuExperts.from_weights(gate, gate, normal(1, 256, 80), format=format, isa=isa)
    for tokens in (1, 40):
        inputs = x[:tokens], torch.zeros(tokens, 1, dtype=torch.int64), torch.ones(tokens, 1)
        assert_right(layer(*inputs), layer, *inputs)


def test_zero_rows_groups_experts_and_tokens(format, isa):
    gate, up, down = random_weights(4, 256, 192)
    gate[0, 5], up[1, 7], down[:, 9] = 0, 0, 0
    gate[2, :, :128], down[2, :, 64:128] = 0, 0
    gate[3], up[3], down[3] = 0, 0, 0
    layer = CpuExperts.from_weights(gate, up, down, format=format, isa=isa)
    x, ids, weights = random_inputs(layer, 40)
    x[4], x[5, :128], ids[6] = 0, 0, 3
    y = layer(x, ids, weights)
    assert_right(y, layer, x, ids, weights)
    for zeros in (y[4], y[6], y[:, 9], *layer.dequantize(3)):
        assert zeros.count_nonzero() == 0


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gate_values_from_minus_100_to_100(activation, format, isa):
    # Token e sees only expert e, whose gate is its bias, so each row tests one value alone.
    values = torch.cat([torch.linspace(-100, 100, 101), torch.linspace(-8, 8, 65)])
    count, zeros = len(values), torch.zeros(len(values), 64, 64)
    options = {
        "activation": activation,
        "gate_bias": values[:, None].repeat(1, 64),
        "up_bias": torch.linspace(-9, 9, 64).repeat(count, 1),
    }
    layer = CpuExperts.from_weights(
        zeros, zeros, normal(count, 64, 64), format=format, isa=isa, **options
    )
    inputs = normal(count, 64), torch.arange(count)[:, None], torch.ones(count, 1)
    reference = expert_layer(*inputs, layer.dequantize, count, **options)
    # A low floor keeps the negative tail in view, where the two GELUs differ.
    tolerance = dataclasses.replace(layer_tolerance(format), floor=1e-4)
    assert_close(layer(*inputs), reference, tolerance, dtype="float32")


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("poison", [float("nan"), float("inf"), -float("inf")])
def test_a_non_finite_token_spoils_only_its_own_row(poison, activation, format, isa):
    layer = random_layer(format, isa=isa, activation=activation)
    x, ids, weights = random_inputs(layer, 30)
    clean, spoilt = layer(x, ids, weights), x.clone()
    spoilt[3, 77] = poison
    y, others = layer(spoilt, ids, weights), torch.arange(30) != 3
    assert_same_bits(y[others], clean[others])
    # gpt-oss's clamps turn an infinite projection into a finite one, in the reference too.
    if activation != "gpt_oss" or poison != poison:
        assert not y[3].isfinite().any()
    assert_same_bits(layer(x, ids, weights), clean)


def test_routing_weights_are_used_as_given(format, isa):
    layer = random_layer(format, isa=isa)
    x, ids, _ = random_inputs(layer, 6)
    ids[:] = torch.tensor([1, 3])
    weights = torch.tensor([[5.0, 7.0], [-3.0, 0.0], [0.0, 0.0]]).repeat(2, 1)
    assert_right(layer(x, ids, weights), layer, x, ids, weights)


def test_a_token_with_no_expert_overwrites_out_with_zeros(format, isa):
    layer = random_layer(format, isa=isa, down_bias=normal(4, 128))
    x, ids, weights = random_inputs(layer, 3)
    ids[:], weights[:], x[0] = torch.tensor([-1, 4]), float("nan"), float("nan")
    assert layer(x, ids, weights, out=torch.full_like(x, float("nan"))).count_nonzero() == 0
    start = normal(3, 128)
    assert_same_bits(layer(x, ids, weights, out=start.clone(), accumulate=True), start)
