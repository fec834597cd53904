"""Weights that arrive in 4-bit groups."""

import random

import pytest
import torch

from moekit.golden.compare import assert_close
from moekit.golden.cpu_moe import expert_layer, layer_tolerance
from moekit.kernels import CpuExperts
from moekit.kernels.cpu_moe import Group4, Tiling, available_isas
from tests.cpu_moe.layers import assert_same_bits, normal, random_inputs

LINEAR = tuple(range(-8, 8))
DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def random_matrix(rows, columns, table=LINEAR, dtype=torch.float16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(256, (rows, columns // 2), generator=generator, dtype=torch.uint8)
    scales = normal(rows, columns // 32, seed=seed) / (5 * columns**0.5)
    return Group4(codes, scales.to(dtype), table)


def random_triples(experts, hidden, intermediate, *code):
    shapes = (intermediate, hidden), (intermediate, hidden), (hidden, intermediate)
    return [
        [random_matrix(*shape, *code, seed=3 * expert + i) for i, shape in enumerate(shapes)]
        for expert in range(experts)
    ]


def values_of(matrix):
    codes = torch.stack([matrix.codes & 15, matrix.codes >> 4], dim=-1).flatten(1)
    return torch.tensor(matrix.table)[codes.long()] * matrix.scales.float().repeat_interleave(32, 1)


def assert_right(layer, triples, x, ids, weights):
    reference = expert_layer(x, ids, weights, lambda e: [*map(values_of, triples[e])], len(triples))
    # Only the activations are rounded, to 8 bits, as in int8.
    width = min(layer.hidden_size, layer.intermediate_size)
    tolerance = layer_tolerance("int8", x.dtype, width=width)
    assert_close(layer(x, ids, weights), reference, tolerance, dtype=x.dtype)


@pytest.mark.parametrize("code", [(LINEAR, torch.float16), (DOUBLED_E2M1, torch.bfloat16)])
@pytest.mark.parametrize("seed", range(4))
def test_values_are_kept_and_every_isa_gives_the_same_bits(seed, code, tmp_path):
    rng = random.Random(seed)
    triples = random_triples(3, 32 * rng.randint(3, 12), 32 * rng.randint(3, 12), *code)
    scalar = CpuExperts.from_experts(triples, 3, "group4", isa="scalar")
    for held, source in zip(scalar.dequantize(2), triples[2], strict=True):
        assert torch.equal(held, values_of(source))
    scalar.save(tmp_path / "layer")
    for tokens in (1, 2, 5, 11, 50):
        inputs = random_inputs(scalar, tokens, seed=tokens)
        assert_right(scalar, triples, *inputs)
        for isa in available_isas():
            tiling = Tiling(k_block=64 * rng.randint(0, 2), prefill_min_tokens=rng.choice([1, 99]))
            layer = CpuExperts.load(tmp_path / "layer", isa=isa, tiling=tiling)
            assert_same_bits(layer(*inputs), scalar(*inputs))


@pytest.mark.parametrize("level", [-16, 15])
def test_the_largest_products_do_not_overflow(level, isa):
    matrix = Group4(
        torch.zeros(64, 32, dtype=torch.uint8), torch.full((64, 2), 2.0**-9).half(), [level] * 16
    )
    layer = CpuExperts.from_experts([[matrix] * 3], 1, "group4", isa=isa)
    x = torch.tensor([[1.0], [-1.0]]).repeat(10, 64)
    assert_right(layer, [[matrix] * 3], x, torch.zeros(20, 1, dtype=torch.int32), torch.ones(20, 1))


def test_a_nan_spoils_only_its_own_token(isa):
    layer = CpuExperts.from_experts(random_triples(2, 96, 96), 2, "group4", isa=isa)
    x, ids, weights = random_inputs(layer)
    x[3, 70], x[4] = float("nan"), 0
    y = layer(x, ids, weights)
    assert y.isnan().sum(1).tolist() == [0, 0, 0, 96, 0, 0, 0, 0, 0]
    assert y[4].count_nonzero() == 0


@pytest.mark.parametrize(
    ("error", "spoil"),
    [
        (TypeError, values_of),
        (TypeError, lambda m: m._replace(codes=m.codes.char())),
        (TypeError, lambda m: m._replace(scales=m.scales.bfloat16())),
        (ValueError, lambda m: m._replace(codes=m.codes[:, 1:])),
        (ValueError, lambda m: m._replace(scales=m.scales[:, 1:])),
        (ValueError, lambda m: m._replace(scales=m.scales / 0)),
        (ValueError, lambda m: m._replace(table=DOUBLED_E2M1)),
    ],
)
def test_a_bad_matrix_is_named(error, spoil):
    triples = random_triples(2, 64, 64)
    triples[1][2] = spoil(triples[1][2])
    with pytest.raises(error, match="down"):
        CpuExperts.from_experts(triples, 2, "group4")


def test_a_bad_table_or_size_is_refused():
    for table in (range(1, 17), range(15)):
        with pytest.raises(ValueError, match="table"):
            CpuExperts.from_experts(random_triples(1, 64, 64, table), 1, "group4")
    with pytest.raises(ValueError, match="multiples of 32"):
        CpuExperts.from_experts(random_triples(1, 64, 48), 1, "group4")
