"""All that surrounds the kernels. It runs on the CPU, through the slow back end."""

import copy
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from moekit.golden.compare import compare
from moekit.golden.gpu_experts import layer_tolerance
from moekit.kernels import CpuExperts, GpuExperts
from moekit.kernels.formats import fp8
from moekit.kernels.gpu_experts import Fp8Blocks, _torch, expert_nbytes
from tests.gpu_experts import layers, suites
from tests.gpu_experts.layers import STORED, assert_same_bits

SIZES = 3, 96, 64
FP8_AND_INT4 = pytest.mark.parametrize("format", ["fp8", "int4"])


class TestTorch(suites.GoldenSuite):
    device, backend, dtype = "cpu", "torch", torch.float32

    def rounds_tokens_to(self, format):
        return "x"


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def floats():
    return normal(3, 64, 96), normal(3, 64, 96, seed=1), normal(3, 96, 64, seed=2)


def make(format="fp8", **options):
    return GpuExperts.from_weights(*floats(), format, **{"device": "cpu", **options})


@pytest.fixture
def problem():
    return layers.random_problem("fp8", "cpu", *SIZES, biases=True)


@pytest.fixture
def chunks(monkeypatch):
    """The tokens of each call to the back end, which also checks what back ends are promised."""
    seen, forward = [], _torch.forward

    def checked(weights, x, ids, routing, out):
        assert all(t.is_contiguous() and t.numel() and t.ndim == 2 for t in (x, ids, routing, out))
        assert x.data_ptr() % 16 == out.data_ptr() % 16 == 0
        assert routing.dtype in (x.dtype, torch.float32)
        seen.append(len(x))
        forward(weights, x, ids, routing, out.fill_(torch.nan))

    monkeypatch.setattr(_torch, "forward", checked)
    return seen


@pytest.mark.parametrize("shape", [(1, 1), (130, 300)])
def test_fp8_rounds_each_block_by_its_own_largest_weight(shape):
    matrix = normal(*shape)
    matrix[128:] *= 1e-20
    matrix[:, 128:256] = 0
    values, scales = rounded = fp8.quantize(matrix)
    assert scales.shape == tuple(map(fp8.blocks, shape))
    assert values[:128, :128].float().abs().max() == 448
    steps = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]
    # Half a step of three bits, or of the subnormals.
    assert ((fp8.dequantize(rounded) - matrix).abs() <= matrix.abs() / 16 + steps / 1024).all()


def test_the_widest_tolerance_sees_one_wrong_scale_and_one_lost_expert():
    problem = layers.random_problem("fp8", "cpu")
    x, ids, weights = problem.inputs(21, 8)
    reference, tolerance = problem.reference(x, ids, weights), layer_tolerance("fp8", x.dtype)

    def passes(layer, ids):
        return compare(layer(x, ids, weights), reference, tolerance, dtype=x.dtype).ok

    broken, fewer = copy.deepcopy(problem.layer), ids.clone()
    broken._weights.gate_up.scales[2, 1, 1, 2] *= 2
    fewer[20, 7] = -1
    assert passes(problem.layer, ids)
    assert not passes(broken, ids) and not passes(problem.layer, fewer)


@FP8_AND_INT4
def test_an_expert_map_chooses_weights_and_biases(format):
    bias = normal(3, 64)
    whole, mapped = make(format, up_bias=bias), make(format, up_bias=bias, expert_map=[2, 0, 2])
    x, ids, weights = layers.Problem(whole).inputs(5)
    assert_same_bits(
        mapped(x, ids[:, :1], weights[:, :1]), whole(x, (ids[:, :1] != 1) * 2, weights[:, :1])
    )
    assert mapped.biases["up_bias"].equal(bias[[2, 0, 2]]) and not mapped.biases["gate_bias"].any()


@FP8_AND_INT4
def test_each_source_is_dropped_before_the_next_is_made(format):
    held = []

    def triple(_):
        assert not any(reference() is not None for reference in held)
        matrices = normal(64, 96), normal(64, 96), normal(96, 64)
        held.extend(map(weakref.ref, matrices))
        return matrices

    layer = GpuExperts.from_experts(map(triple, range(3)), 3, format, device="cpu")
    assert len(held) == 9 and layer.nbytes == 3 * expert_nbytes(format, 96, 64)


def test_buffers_are_read_when_a_call_runs():
    arrays = layers.random_arrays("mixed_rotated_up", *SIZES, biases=True)
    source = layers.layer_of(arrays, *STORED["mixed_rotated_up"], kind=CpuExperts)
    whole, packed = GpuExperts.from_cpu(source, device="cpu"), source.memory()
    buffers = [torch.zeros(2, size, dtype=torch.uint8) for size in source.spec.expert_bytes]
    part = GpuExperts.from_buffers(source, *buffers, experts=[0, 2])
    del source  # The views keep its memory alive.
    for buffer, pieces in zip(buffers, packed, strict=True):
        buffer.copy_(torch.cat(pieces, 1)[[0, 2]])
    x, ids, weights = layers.Problem(part).inputs(9)
    assert_same_bits(part(x, ids, weights), whole(x, 2 * ids, weights))


def test_a_deep_copy_holds_its_weights_once(problem):
    layer, inputs = copy.deepcopy(problem.layer), problem.inputs(4)
    layer._weights.down.bias.add_(1)
    y = layer(*inputs)
    assert not y.equal(problem.layer(*inputs))
    assert_same_bits(make_fx(lambda *inputs: layer(*inputs))(*inputs)(*inputs), y)


def test_bad_buffers_are_refused():
    source = CpuExperts.from_weights(*floats())
    gate_up, down = (torch.cat(pieces, 1) for pieces in source.memory())
    with pytest.raises(ValueError, match="gate_up must have shape"):
        GpuExperts.from_buffers(source, gate_up, down, experts=[1])
    shifted = down.new_zeros(down.numel() + 1)[1:].view_as(down)
    with pytest.raises(ValueError, match="down must be contiguous, and aligned"):
        GpuExperts.from_buffers(source, gate_up, shifted)


def test_chunks_of_rows_that_are_not_aligned(chunks):
    arrays = layers.random_arrays("int8", 3, 67, 64)
    problem = layers.Problem(layers.layer_of(arrays, *STORED["int8"], device="cpu", max_len=3))
    inputs = problem.inputs(8)
    problem.assert_right(problem.layer(*inputs), *inputs, tokens="x")
    assert chunks == [3, 3, 2]


def test_any_axes_strides_and_types(problem, chunks):
    layer, (x, ids, weights) = problem.layer, problem.inputs(6)
    weights = weights.half()
    y, inputs = layer(x, ids, weights.float()), (x, ids.int(), weights)
    assert_same_bits(layer(*(t.view(2, 3, -1) for t in inputs)), y.view(2, 3, -1))
    assert_same_bits(layer(*(t.T.contiguous().T for t in inputs)), y)
    assert_same_bits(layer(torch._neg_view(-x), ids, weights), y)
    assert layer(*(t[0] for t in inputs)).shape == (96,)
    assert layer(x[:0], ids[:0], weights[:0]).shape == (0, 96)
    assert not layer(x, ids[:, :0], weights[:, :0], out=torch.ones_like(x)).any()


def test_out_may_be_x(problem, chunks):
    x, *routing = problem.inputs(6)
    y, total = problem.layer(x, *routing), x.clone()
    assert problem.layer(total, *routing, out=total, accumulate=True) is total
    assert_same_bits(total, x + y)
    assert problem.layer(x, *routing, out=x) is x
    assert_same_bits(x, y)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(2, 95)}, ValueError, r"x must have shape \[..., 96\]"),
        ({"x": torch.ones(2, 96).double()}, TypeError, "x must be torch.bfloat16"),
        ({"x": torch.ones(2, 96, device="meta")}, ValueError, "x is on meta, but must be on cpu"),
        ({"expert_ids": torch.ones(2, 3)}, TypeError, "expert_ids must be torch.int32"),
        ({"expert_ids": torch.ones(3, 3).int()}, ValueError, r"must have shape \[2, K\]"),
        ({"routing_weights": [1.0]}, TypeError, "routing_weights must be a tensor"),
        ({"routing_weights": torch.ones(2, 1)}, ValueError, "routing_weights must have shape"),
        ({"out": torch.ones(2, 96)}, TypeError, "out must be torch.bfloat16"),
        ({"out": torch.ones(96, 2).bfloat16().T}, ValueError, "out must be contiguous"),
        ({"accumulate": True}, ValueError, "accumulate needs out"),
    ],
)
def test_a_bad_call_is_refused(problem, change, error, message):
    good = dict(zip(("x", "expert_ids", "routing_weights"), problem.inputs(2), strict=True))
    with pytest.raises(error, match=message):
        problem.layer(**good | change)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "fp4"}, "format must be one of fp8, bf16"),
        ({"format": "fp8+int4"}, "fp8 cannot share a layer"),
        ({"device": "meta"}, "device must be the CPU or a CUDA device"),
        ({"device": "cuda:99"}, "torch sees"),
        ({"backend": "marlin"}, "backend must be one of"),
        ({"max_len": 0}, "max_len must be from 1"),
        ({"activation": "relu2"}, "gate must be None"),
        ({"activation": "tanh"}, "activation must be one of"),
        ({"expert_map": [3]}, "each entry of expert_map must be from 0 to 2"),
        ({"down_bias": torch.ones(3, 64)}, "down_bias must have shape"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        make(**options)


@FP8_AND_INT4
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_named(format, value):
    gate, up, down = floats()
    up[2, 5, 7] = value
    with pytest.raises(ValueError, match=r"up.* expert 2 .*not finite"):
        GpuExperts.from_weights(gate, up, down, format, device="cpu", expert_map=[2])


@pytest.mark.parametrize(
    ("values", "scales", "error", "message"),
    [
        (torch.ones(96, 64), torch.ones(1, 1), TypeError, "down.values must be torch.float8"),
        (torch.ones(64, 96).to(torch.float8_e4m3fn), torch.ones(1, 1), ValueError, "down must"),
        (None, torch.ones(96, 1), ValueError, r"down.scales must have shape \[1, 1\]"),
        (None, torch.full((1, 1), torch.inf), ValueError, "down of expert 0 has a value that"),
    ],
)
def test_bad_stored_fp8_is_refused(values, scales, error, message):
    gate, up, down = (fp8.quantize(stack[0]) for stack in floats())
    down = Fp8Blocks(down.values if values is None else values, scales)
    with pytest.raises(error, match=message):
        GpuExperts.from_experts([(gate, up, down)], 1, device="cpu")


def test_a_back_end_that_declines_says_why_and_a_named_one_never_falls_back(problem, monkeypatch):
    monkeypatch.setattr(_torch, "declines", lambda weights, x: "is busy")
    with pytest.raises(ValueError, match=r"these experts: the torch back end is busy$"):
        problem.layer.with_backend("torch")(*problem.inputs(2))


def test_one_compiled_graph_serves_every_layer_of_a_kind():
    def step(layer, x, ids, weights):
        y = layer(2 * x, ids, weights)
        return layer(x, ids, weights, out=y, accumulate=True) + 1

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    first, second = make(), make(expert_map=[2, 1, 0])
    inputs = layers.Problem(first).inputs(4)
    assert_same_bits(compiled(first, *inputs), step(first, *inputs))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_bits(compiled(second, *inputs), step(second, *inputs))


def test_a_traced_graph_runs_the_layer():
    problem = layers.Problem(make("int4"))
    graph = make_fx(lambda *inputs: problem.layer(*inputs))(*problem.inputs(4))
    fresh = problem.inputs(4, seed=1)
    assert_same_bits(graph(*fresh), problem.layer(*fresh))


@pytest.mark.parametrize("has_out", [False, True])
@pytest.mark.parametrize("wanted", [0, 2], ids=["x", "weights"])
def test_a_derivative_fails_rather_than_skips_the_experts(problem, wanted, has_out):
    inputs = problem.inputs(4)

    def call(tensor):
        out = torch.empty_like(inputs[0]) if has_out else None
        return problem.layer(*inputs[:wanted], tensor, *inputs[wanted + 1 :], out=out)

    y = call(leaf := inputs[wanted].clone().requires_grad_())
    assert_same_bits(y.detach(), problem.layer(*inputs))
    with pytest.raises(RuntimeError, match="moe_experts"):
        torch.autograd.grad(leaf.sum() + y.sum(), leaf)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="moe_experts"):
        call(forward_ad.make_dual(inputs[wanted], inputs[wanted]))
