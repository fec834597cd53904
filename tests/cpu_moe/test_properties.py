"""Seeded properties over shapes, routing and options. A failing seed reproduces by its test id."""

import random

import pytest
import torch

from moekit.golden.cpu_moe import ACTIVATIONS
from moekit.kernels import CpuExperts, CpuPool
from moekit.kernels.cpu_moe import Tiling, available_isas
from tests.cpu_moe.layers import (
    assert_right,
    assert_same_bits,
    normal,
    random_inputs,
    random_layer,
    random_weights,
)

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
INTEGER_FORMATS = ["int8", "int4"]


def draw_size(rng):
    """A size at or next to a multiple of a tile, or anywhere."""
    edge = rng.choice([16, 32, 64, 128]) * rng.randint(1, 3) + rng.randint(-1, 1)
    return rng.choice([edge, edge, rng.randint(8, 400)])


def draw_tiling(rng):
    return Tiling(
        m_block=rng.choice([0, 1, 5, 16, 33, 1000]),
        k_block=64 * rng.choice([0, 1, 2, 3, 100]),
        n_block_up_gate=32 * rng.choice([0, 1, 3, 100]),
        n_block_down=32 * rng.choice([0, 1, 3, 100]),
        n_block_up_gate_prefill=32 * rng.choice([0, 1, 3, 100]),
        n_block_down_prefill=32 * rng.choice([0, 1, 3, 100]),
        prefill_min_tokens=rng.choice([0, 1, 2, 7, 10_000]),
    )


def draw_inputs(rng, layer):
    tokens, top_k = rng.choice([1, 2, 5, 17, 64, 131]), rng.randint(1, 5)
    x, ids, weights = random_inputs(layer, tokens, top_k, seed=rng.getrandbits(31))
    routing = rng.choice(["uniform", "skewed", "one expert", "holes"])
    if routing == "skewed":
        ids = ids**3 // layer.num_experts**2
    elif routing == "one expert":
        ids[:] = rng.randrange(layer.num_experts)
    elif routing == "holes":
        chance = normal(tokens, top_k, seed=rng.getrandbits(31))
        ids[chance < -0.7], ids[chance > 0.7] = -1, layer.num_experts
        weights[chance.abs() > 0.7] = rng.choice([float("nan"), float("inf")])
    return x.to(rng.choice(DTYPES)), ids.to(rng.choice([torch.int32, torch.int64])), weights


@pytest.mark.parametrize("seed", range(20))
def test_any_layer_matches_the_reference(seed, format, isa):
    rng = random.Random(seed)
    experts, hidden, intermediate = rng.randint(1, 6), draw_size(rng), draw_size(rng)
    weights = [w.to(DTYPES[seed % 3]) for w in random_weights(experts, hidden, intermediate)]
    sizes = {"gate_bias": intermediate, "up_bias": intermediate, "down_bias": hidden}
    options = {
        n: 0.3 * normal(experts, size, seed=rng.getrandbits(31)) for n, size in sizes.items()
    }
    options = {name: bias for name, bias in options.items() if rng.random() < 0.4}
    options["activation"] = rng.choice(list(ACTIVATIONS))
    max_len = rng.choice([3, 50, 4096])
    layer = CpuExperts.from_weights(
        *weights, format=format, isa=isa, tiling=draw_tiling(rng), max_len=max_len, **options
    )
    for _ in range(2):  # The second call finds the first one's scratch.
        inputs = draw_inputs(rng, layer)
        assert_right(layer(*inputs), layer, *inputs, **options)


@pytest.mark.parametrize("seed", range(8))
def test_the_thread_count_changes_no_bit(seed, format, isa):
    rng = random.Random(seed)
    shape = rng.randint(1, 6), draw_size(rng), draw_size(rng)
    one, *others = (random_layer(format, *shape, isa=isa, pool=CpuPool(n)) for n in (1, 2, 5))
    inputs = draw_inputs(rng, one)
    expected = one(*inputs)
    for layer in others:
        assert_same_bits(layer(*inputs), expected)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("format", INTEGER_FORMATS)
def test_isa_tiling_chunk_and_batch_change_no_bit(seed, format):
    rng = random.Random(seed)
    shape = rng.randint(1, 6), draw_size(rng), draw_size(rng)
    activation = list(ACTIVATIONS)[seed % 4]
    scalar = random_layer(format, *shape, isa="scalar", activation=activation)
    inputs = draw_inputs(rng, scalar)
    expected = scalar(*inputs)
    for isa in available_isas():
        max_len = rng.choice([1, 7, 64, 4096])
        layer = random_layer(format, *shape, isa=isa, activation=activation, max_len=max_len)
        for _ in range(2):
            layer.tiling = draw_tiling(rng)
            assert_same_bits(layer(*inputs), expected)
        some = rng.sample(range(len(expected)), rng.randint(1, len(expected)))
        assert_same_bits(layer(*(tensor[some] for tensor in inputs)), expected[some])


@pytest.mark.parametrize("prefill_min_tokens", [1, 10_000])
def test_every_count_of_tokens_for_an_expert(prefill_min_tokens, format, isa):
    counts = torch.tensor([*range(19), 31, 32, 33, 47, 48, 49, 63, 64, 65])
    tiling = Tiling(prefill_min_tokens=prefill_min_tokens)
    layer = random_layer(format, len(counts), 128, 192, isa=isa, tiling=tiling)
    x, _, weights = random_inputs(layer, int(counts.sum()), 1)
    ids = torch.repeat_interleave(counts)[normal(len(x)).argsort(), None]
    assert_right(layer(x, ids, weights), layer, x, ids, weights)
