"""Weights that arrive in 4-bit groups."""

import random

import pytest
import torch

from moekit.kernels import CpuExperts
from moekit.kernels.cpu_moe import Group4, Group4K, Group4Offset, Group4Zero, Tiling, available_isas
from tests.cpu_moe.layers import assert_right, assert_same_bits, normal, random_inputs

LINEAR = tuple(range(-8, 8))
DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
WIDE = (-128, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 127)
FORMATS = ["group4", "group4_wide", "group4_offset", "group4_zero", "group4_k"]
MIXED = ["group4_k+int8", "int4+group4_zero", "group4_offset+group4_wide"]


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


def in_format(matrix, format):
    """A random matrix with the same codes, and about the same size of weights."""
    codes, scales, _ = matrix
    numbers = codes[:, : 2 * scales.shape[1]].unflatten(1, (-1, 2))
    match format:
        case "group4_wide":
            return Group4(codes, scales / 16, WIDE)
        case "group4_offset":
            return Group4Offset(codes, scales, scales * -7.3)
        case "group4_zero":
            return Group4Zero(codes, scales, numbers[..., 0] % 17)
        case "group4_k":
            units = scales[:, ::8, None].float() * torch.tensor([1, -7.3]) / 200
            return Group4K(codes, numbers | 128, units.half())
    return matrix if format == "group4" else values_of(matrix)


def triples_in(format, *sizes):
    first, second = (format.split("+") * 2)[:2]
    return [[*map(in_format, triple, (first, first, second))] for triple in random_triples(*sizes)]


def values_of(matrix):
    codes = torch.stack([matrix.codes & 15, matrix.codes >> 4], dim=-1).flatten(1)

    def spread(values, width=32):
        return values.float().repeat_interleave(width, 1)[:, : codes.shape[1]]

    match matrix:
        case Group4Offset(_, scales, offsets):
            return codes * spread(scales) + spread(offsets)
        case Group4Zero(_, scales, zero_points):
            return (codes - spread(zero_points)) * spread(scales)
        case Group4K(_, multiples, units):
            scales, offsets = (spread(multiples) * spread(units, 256)).unbind(-1)
            return codes * scales + offsets
    return torch.tensor(matrix.table)[codes.long()] * spread(matrix.scales)


@pytest.mark.parametrize("code", [(LINEAR, torch.float16), (DOUBLED_E2M1, torch.bfloat16)])
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("format", FORMATS + MIXED)
def test_values_are_kept_and_every_isa_gives_the_same_bits(format, seed, code, tmp_path):
    rng = random.Random(f"{format} {seed} {code}")
    triples = triples_in(format, 3, 32 * rng.randint(3, 12), 32 * rng.randint(3, 12), *code)
    scalar = CpuExperts.from_experts(triples, 3, format, isa="scalar")
    assert scalar.format == format
    for expert, triple in enumerate(triples):
        for held, source in zip(scalar.dequantize(expert), triple, strict=True):
            if torch.is_tensor(source):
                assert (held - source).norm() < 0.11 * source.norm()
            else:
                assert torch.equal(held, values_of(source))
    scalar.save(tmp_path / "layer")
    for tokens in (1, 2, 5, 11, 50):
        inputs = random_inputs(scalar, tokens, seed=tokens)
        assert_right(scalar(*inputs), scalar, *inputs)
        for isa in available_isas():
            tiling = Tiling(k_block=64 * rng.randint(0, 2), prefill_min_tokens=rng.choice([1, 99]))
            layer = CpuExperts.load(tmp_path / "layer", isa=isa, tiling=tiling)
            assert_same_bits(layer(*inputs), scalar(*inputs))


def test_down_may_have_wider_tokens_than_gate_and_up(isa):
    triples = triples_in("group4_k+bf16", 2, 256, 512)
    layer = CpuExperts.from_experts(triples, 2, "group4_k+bf16", isa=isa)
    inputs = random_inputs(layer, 40)
    assert_right(layer(*inputs), layer, *inputs)


@pytest.mark.parametrize(
    ("format", "level"), [("group4", -16), ("group4", 15), ("group4_wide", 127)]
)
def test_the_largest_products_do_not_overflow(format, level, isa):
    matrix = Group4(
        torch.zeros(64, 32, dtype=torch.uint8), torch.full((64, 2), 2.0**-9).half(), [level] * 16
    )
    layer = CpuExperts.from_experts([[matrix] * 3], 1, format, isa=isa)
    x = torch.tensor([[1.0], [-1.0]]).repeat(10, 64)
    inputs = x, torch.zeros(20, 1, dtype=torch.int32), torch.ones(20, 1)
    assert_right(layer(*inputs), layer, *inputs)


@pytest.mark.parametrize("format", FORMATS)
def test_a_nan_spoils_only_its_own_token(format, isa):
    layer = CpuExperts.from_experts(triples_in(format, 2, 96, 96), 2, format, isa=isa)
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


@pytest.mark.parametrize(
    ("format", "field", "error", "spoil"),
    [
        ("group4_offset", "offsets", TypeError, torch.Tensor.bfloat16),
        ("group4_offset", "offsets", ValueError, lambda part: part / 0),
        ("group4_zero", "zero_points", TypeError, torch.Tensor.int),
        ("group4_zero", "zero_points", ValueError, lambda part: part[:, 1:]),
        ("group4_k", "multiples", ValueError, lambda part: part[..., 0]),
        ("group4_k", "units", ValueError, lambda part: part / 0),
    ],
)
def test_a_bad_offset_is_named(format, field, error, spoil):
    triples = triples_in(format, 2, 64, 64)
    up = triples[1][1]
    triples[1][1] = up._replace(**{field: spoil(getattr(up, field))})
    with pytest.raises(error, match=r"^up"):
        CpuExperts.from_experts(triples, 2, format)


@pytest.mark.parametrize("format", ["group4+", "+int8", "int8+int8+int8"])
def test_a_bad_pair_of_formats_is_refused(format):
    with pytest.raises(ValueError, match="format"):
        CpuExperts.from_experts(random_triples(1, 64, 64), 1, format)


def test_a_bad_table_or_size_is_refused():
    for table in (range(1, 17), range(15)):
        with pytest.raises(ValueError, match="table"):
            CpuExperts.from_experts(random_triples(1, 64, 64, table), 1, "group4")
    with pytest.raises(ValueError, match="multiples of 32"):
        CpuExperts.from_experts(random_triples(1, 64, 48), 1, "group4")
