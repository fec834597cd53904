"""Arguments, options and errors."""

import dataclasses

import pytest
import torch

from moekit.golden.compare import measure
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

ISAS = ["scalar", "avx2", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx", "neon"]


@pytest.fixture
def layer():
    return random_layer()


@pytest.mark.parametrize("leading", [(), (2, 3), (1, 2, 1, 3), (2, 0)])
def test_any_leading_axes(layer, leading):
    flat = random_inputs(layer, torch.Size(leading).numel())
    y = layer(*(tensor.reshape(*leading, tensor.shape[-1]) for tensor in flat))
    assert_same_bits(y, layer(*flat).reshape(*leading, 128))


def test_strided_and_unaligned_arguments_are_read_and_left_alone(layer):
    inputs = random_inputs(layer)
    expected = layer(*inputs)
    for view in (
        lambda t: t.T.contiguous().T,
        lambda t: t.repeat_interleave(2, dim=1)[:, ::2],
        lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    ):
        views = [view(tensor) for tensor in inputs]
        assert_same_bits(layer(*views), expected)
        for after, before in zip(views, inputs, strict=True):
            assert_same_bits(after, before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_routing_weights(layer, dtype):
    x, ids, weights = random_inputs(layer)
    assert_same_bits(layer(x, ids, weights.to(dtype)), layer(x, ids, weights.to(dtype).float()))


def test_weights_may_be_strided_parameters(format):
    gate, up, down = random_weights()
    fused = torch.nn.Parameter(torch.cat([gate, up], dim=1))
    layer = CpuExperts.from_weights(*fused.chunk(2, dim=1), down.mT.contiguous().mT, format=format)
    inputs = random_inputs(layer)
    assert_same_bits(layer(*inputs), random_layer(format)(*inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_out_and_accumulate(dtype, format, isa):
    layer = random_layer(format, hidden=77, isa=isa, max_len=4)
    x, ids, weights = random_inputs(layer)
    x, guarded = x.to(dtype), torch.full((11, 77), float("nan"), dtype=dtype)
    out = guarded[1:-1]
    assert layer(x, ids, weights, out=out) is out
    assert_same_bits(out, layer(x, ids, weights))
    start = out.clone()
    assert layer.submit(x, ids, weights, out=out, accumulate=True).result() is out
    assert_right(out, layer, x, ids, weights, accumulate_into=start)
    assert guarded[[0, -1]].isnan().all()


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("place", ["x itself", "overlapping x", "strided"])
def test_an_awkward_out_is_right_or_refused(place, accumulate):
    layer = random_layer(max_len=2)
    _, ids, weights = random_inputs(layer)
    rows = normal(10, 128)
    x = rows[:9]
    out = {"x itself": x, "overlapping x": rows[1:], "strided": normal(128, 9).T}[place]
    expected = layer(x, ids, weights, out=out.contiguous().clone(), accumulate=accumulate)
    try:
        layer(x, ids, weights, out=out, accumulate=accumulate)
    except ValueError as error:
        refusal = str(error)
    else:
        return assert_same_bits(out, expected)
    assert "out" in refusal


BAD_CALLS = [
    ("x", ValueError, lambda x: x[:, :-1]),
    ("x", ValueError, lambda x: x[0, 0]),
    ("x", TypeError, lambda x: x.double()),
    ("x", TypeError, lambda x: x.int()),
    ("x", TypeError, lambda x: x.tolist()),
    ("x", (TypeError, ValueError), lambda x: x.to("meta")),
    ("x", (TypeError, ValueError), lambda x: x.to_sparse()),
    ("expert_ids", ValueError, lambda ids: ids[:-1]),
    ("expert_ids", ValueError, lambda ids: ids.index_fill(0, torch.tensor(8), 5)),
    ("expert_ids", ValueError, lambda ids: ids.index_fill(0, torch.tensor(8), -2)),
    ("expert_ids", ValueError, lambda ids: ids + 2**32),
    ("expert_ids", TypeError, lambda ids: ids.float()),
    ("expert_ids", TypeError, lambda ids: None),
    ("routing_weights", ValueError, lambda weights: weights[:, :1]),
    ("routing_weights", ValueError, lambda weights: weights.T),
    ("routing_weights", TypeError, lambda weights: weights.long()),
    ("out", ValueError, lambda out: out[:-1]),
    ("out", ValueError, lambda out: out[:1].expand(9, 128)),
    ("out", TypeError, lambda out: out.half()),
    ("out", TypeError, lambda out: out.numpy()),
    ("out", (TypeError, ValueError), lambda out: out.to("meta")),
]


@pytest.mark.parametrize(("name", "error", "spoil"), BAD_CALLS)
def test_a_bad_call_names_the_argument_and_changes_nothing(name, error, spoil):
    layer = random_layer(max_len=2)
    x, ids, weights = random_inputs(layer)
    out = torch.ones_like(x)
    arguments = {"x": x, "expert_ids": ids, "routing_weights": weights, "out": out}
    arguments[name] = spoil(arguments[name])
    with pytest.raises(error, match=rf"\b{name}\b"):
        layer(**arguments)
    with pytest.raises(error, match=rf"\b{name}\b"):
        layer.submit(**arguments).result()
    assert (out == 1).all()
    assert_right(layer(x, ids, weights), layer, x, ids, weights)


def test_accumulate_needs_out(layer):
    with pytest.raises(ValueError, match=r"\bout\b"):
        layer(*random_inputs(layer), accumulate=True)


def with_last(tensor, value):
    tensor.view(-1)[-1] = value
    return tensor


BAD_LAYERS = [
    ("gate", ValueError, normal(96, 128)),
    ("gate", TypeError, normal(4, 96, 128).long()),
    ("gate", TypeError, None),
    ("gate", ValueError, with_last(normal(4, 96, 128), float("nan"))),
    ("up", ValueError, normal(3, 96, 128)),
    ("up", ValueError, normal(4, 95, 128)),
    ("up", (TypeError, ValueError), normal(4, 96, 128).to("meta")),
    ("down", ValueError, normal(4, 96, 128)),
    ("down", ValueError, with_last(normal(4, 128, 96), float("inf")).bfloat16()),
    ("gate_bias", ValueError, normal(96)),
    ("up_bias", ValueError, normal(4, 128)),
    ("down_bias", ValueError, normal(3, 128)),
    ("down_bias", TypeError, normal(4, 128).long()),
    ("expert_map", ValueError, [0, 4]),
    ("expert_map", ValueError, [-1]),
    ("expert_map", TypeError, [0.5]),
    ("activation", ValueError, "relu"),
    ("max_len", ValueError, 0),
    ("max_len", TypeError, 1.5),
    ("tiling", TypeError, 64),
    ("pool", TypeError, 2),
]


@pytest.mark.parametrize(("name", "error", "value"), BAD_LAYERS)
def test_a_bad_layer_names_the_argument(name, error, value, format):
    arguments = dict(zip(("gate", "up", "down"), random_weights(), strict=True)) | {name: value}
    with pytest.raises(error, match=rf"\b{name}\b"):
        CpuExperts.from_weights(**arguments, format=format)


def test_other_bad_values(layer):
    with pytest.raises(ValueError, match="format"):
        random_layer("int3")
    for threads in (0, -1):
        with pytest.raises(ValueError, match="threads"):
            CpuPool(threads)
    for expert in (-1, 4):
        with pytest.raises(ValueError, match="expert"):
            layer.dequantize(expert)


def test_from_experts_equals_from_weights(format):
    options = {"format": format, "expert_map": [3, 0, 3], "up_bias": normal(4, 96)}
    streamed = CpuExperts.from_experts(zip(*random_weights(), strict=True), 4, **options)
    assert streamed.num_experts == 3
    inputs = random_inputs(streamed)
    assert_same_bits(streamed(*inputs), random_layer(**options)(*inputs))


def test_from_experts_checks_every_triple():
    triples = list(zip(*random_weights(), strict=True))
    for count in (3, 5):
        with pytest.raises(ValueError, match=r"num_experts|triples"):
            CpuExperts.from_experts(iter(triples), count)
    triples[3] = (normal(96, 64), *triples[3][1:])
    with pytest.raises(ValueError, match="gate"):
        CpuExperts.from_experts(iter(triples), 4)


@pytest.mark.parametrize(
    ("format", "bits", "error"),
    # Twice the rounding of one Gaussian weight; 4 bits have no room for so wide a margin.
    [("bf16", 16.1, 0.0033), ("int8", 8.1, 0.018), ("int4", 4.5, 0.12)],
)
def test_size_and_fidelity_of_the_packed_weights(format, bits, error):
    weights = random_weights(1, 1024, 512)
    layer = CpuExperts.from_weights(*weights, format=format)
    assert layer.format == format
    assert 0.8 * bits < 8 * layer.nbytes / (3 * 1024 * 512) <= bits
    for held, original in zip(layer.dequantize(0), weights, strict=True):
        assert held.dtype == torch.float32
        assert measure(held, original[0]).row_error < error


def test_tiling_can_be_read_and_set(layer):
    layer.tiling = tiling = Tiling(8, 128, 32, 64, 96, 128, 3)
    assert layer.tiling == tiling
    assert random_layer(tiling=tiling).tiling == tiling
    assert random_layer().tiling != tiling
    bad = {"m_block": -1, "k_block": 32, "n_block_up_gate": 48, "n_block_down_prefill": -32}
    for name, value in bad.items():
        with pytest.raises(ValueError, match=name):
            layer.tiling = dataclasses.replace(tiling, **{name: value})
    assert layer.tiling == tiling


def test_the_isa_is_the_argument_else_the_variable_else_the_best(monkeypatch):
    best, *_ = available_isas()
    assert available_isas()[-1] == "scalar"
    assert random_layer().isa == best
    monkeypatch.setenv("MOEKIT_ISA", "scalar")
    assert random_layer().isa == "scalar"
    assert random_layer(isa=best).isa == best


@pytest.mark.parametrize("name", [*(isa for isa in ISAS if isa not in available_isas()), "avx9"])
def test_a_forced_isa_never_falls_back(name, monkeypatch):
    with pytest.raises(ValueError, match=name):
        random_layer(isa=name)
    monkeypatch.setenv("MOEKIT_ISA", name)
    with pytest.raises(ValueError, match=name):
        random_layer()
