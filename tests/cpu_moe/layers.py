"""Seeded layers and inputs, and the two checks that the tests share."""

import torch

from moekit.golden.compare import EXACT, assert_close
from moekit.golden.cpu_moe import expert_layer, layer_tolerance
from moekit.kernels import CpuExperts


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def random_weights(experts=4, hidden=128, intermediate=96, *, seed=0):
    return (
        normal(experts, intermediate, hidden, seed=seed + 1) / hidden**0.5,
        normal(experts, intermediate, hidden, seed=seed + 2) / hidden**0.5,
        normal(experts, hidden, intermediate, seed=seed + 3) / intermediate**0.5,
    )


def random_layer(format="int8", experts=4, hidden=128, intermediate=96, **options):
    weights = random_weights(experts, hidden, intermediate)
    return CpuExperts.from_weights(*weights, format=format, **options)


def random_inputs(layer, tokens=9, top_k=2, *, seed=0):
    """Returns x, expert ids (a token may repeat one) and routing weights."""
    generator = torch.Generator().manual_seed(seed)
    return (
        torch.randn(tokens, layer.hidden_size, generator=generator),
        torch.randint(layer.num_experts, (tokens, top_k), generator=generator),
        (0.5 + torch.rand(tokens, top_k, generator=generator)) / top_k,
    )


def assert_right(y, layer, x, ids, weights, **options):
    """Judges `y` by the reference on the weights that the layer holds. Biases go by slot."""
    reference = expert_layer(x, ids, weights, layer.dequantize, layer.num_experts, **options)
    width = min(layer.hidden_size, layer.intermediate_size)
    assert_close(y, reference, layer_tolerance(layer.format, x.dtype, width=width), dtype=x.dtype)


def assert_same_bits(actual, expected):
    assert_close(actual, expected, EXACT)
