"""The packed matrix alone, and the ISA setting that it shares with every other op."""

import pytest
import torch

from moekit.golden.compare import Tolerance, assert_close
from moekit.kernels import CpuExperts, CpuPool, select_kv
from moekit.kernels.base.cpu import available_isas
from moekit.kernels.collectives import codec
from moekit.kernels.cpu_matmul import PackedMatrix, multiply_plain
from moekit.kernels.formats import FLOAT_PACKED_FORMATS

# Tokens that bf16 holds leave float32's rounding alone. A byte's is about 1%.
TOLERANCES = {"bf16": Tolerance(row=1e-5, element=4e-5, floor=1)}
BYTES = Tolerance(row=0.03, element=0.12, floor=1)


def values(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(*shape, generator=generator).bfloat16().float()


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("format", FLOAT_PACKED_FORMATS)
@pytest.mark.parametrize(("rows", "columns"), [(32, 64), (33, 100), (131, 704)])
def test_the_product_matches_float64_on_any_pool(rows, columns, format, isa):
    one, three = (
        PackedMatrix(values(rows, columns), format, pool=CpuPool(threads), isa=isa)
        for threads in (1, 3)
    )
    for tokens in (0, 1, 2, 3, 17, 300):
        x = values(tokens, columns)
        wanted = x.double() @ one.dequantize().double().T
        assert_close(three(x), wanted, TOLERANCES.get(format, BYTES), dtype=torch.float32)
        assert torch.equal(one(x), three(x))


@pytest.mark.parametrize(("format", "error"), [("bf16", 0), ("int8", 0.01), ("int4", 0.1)])
def test_packing_keeps_the_weights(format, error):
    weight = values(70, 256)
    assert (PackedMatrix(weight, format).dequantize() - weight).norm() <= error * weight.norm()


def test_it_compiles_and_refuses_a_gradient():
    matrix, x = PackedMatrix(values(40, 64), "int8"), values(2, 3, 64)
    compiled = torch.compile(lambda x: matrix(x) + 1, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), matrix(x) + 1)
    with pytest.raises(RuntimeError, match="no gradient"):
        (x.requires_grad_().sum() + matrix(x).sum()).backward()


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="not finite"):
        PackedMatrix(torch.full((4, 64), torch.nan), "int8")
    with pytest.raises(ValueError, match="format must be one of"):
        PackedMatrix(values(4, 64), "group4")
    with pytest.raises(ValueError, match=r"x must have shape \[..., 64\]"):
        PackedMatrix(values(4, 64), "int8")(values(2, 32))


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("rows", "columns"), [(1, 16), (37, 100), (300, 336)])
def test_plain_weights_are_multiplied_in_float32(rows, columns, dtype, isa, monkeypatch):
    monkeypatch.setenv("MOEKIT_ISA", isa)
    weight = (values(rows, columns) / 3).to(dtype)
    for tokens in (1, 2, 5, 25, 300):
        x = values(tokens, columns) / 3
        y = multiply_plain(CpuPool(3), x, weight)
        assert_close(y, x.double() @ weight.double().T, TOLERANCES["bf16"], dtype=torch.float32)
        assert torch.equal(y, multiply_plain(CpuPool(1), x, weight))


def test_plain_weights_give_the_same_bits_on_every_isa(monkeypatch):
    x, weight = values(3, 208), values(37, 208).bfloat16()
    best = multiply_plain(CpuPool(2), x, weight)
    for isa in available_isas():
        monkeypatch.setenv("MOEKIT_ISA", isa)
        assert torch.equal(multiply_plain(CpuPool(2), x, weight), best)


def gather():
    cache, one = torch.zeros(4, 8, dtype=torch.float16), torch.ones(1, 1, dtype=torch.int32)
    tables = (one[..., None] - 1, one, cache, cache, one - 1, one[0])
    select_kv(*tables, page_size=4, block_len=4, front=0, near=0)


@pytest.mark.parametrize(
    "op",
    [
        lambda: PackedMatrix(values(4, 64), "int8"),
        lambda: multiply_plain(CpuPool(1), values(1, 16), values(2, 16).bfloat16()),
        lambda: CpuExperts.from_weights(*[values(1, 8, 8)] * 3),
        codec.cpu_kernel,
        gather,
    ],
)
def test_moekit_isa_governs_every_op(op, monkeypatch):
    for isa in available_isas():
        monkeypatch.setenv("MOEKIT_ISA", isa)
        op()
    monkeypatch.setenv("MOEKIT_ISA", "sse9")
    with pytest.raises(ValueError, match="MOEKIT_ISA must be one of amx, avx512_bf16"):
        op()
