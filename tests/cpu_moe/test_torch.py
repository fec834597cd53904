"""The layer beside torch's compiler, autograd and threads, and as a C callback."""

import copy
import ctypes
import functools
import itertools
import pickle
import signal

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from moekit.kernels import CpuExperts, CpuPool
from tests.cpu_moe.layers import (
    assert_same_bits,
    normal,
    random_inputs,
    random_layer,
    random_weights,
)


def test_one_compiled_graph_serves_every_layer():
    def step(layer, x, ids, weights):
        y = layer(2 * x, ids, weights)
        return layer(x, ids, weights, out=y, accumulate=True) + 1

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    first, second = random_layer("int8"), random_layer("int4")
    inputs = random_inputs(first)
    assert_same_bits(compiled(first, *inputs), step(first, *inputs))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_bits(compiled(second, *inputs), step(second, *inputs))


def host_call(layer, *inputs):
    out = torch.empty(inputs[0].shape)
    call = layer.host_call(*inputs, out)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(call.function)(call.argument)
    return out


CALLS = {
    "call": lambda layer, *inputs: layer(*inputs),
    "out": lambda layer, *inputs: layer(*inputs, out=torch.empty_like(inputs[0])),
    "in place": lambda layer, x, *rest: layer(x := x.clone(), *rest, out=x),
    "accumulate": lambda layer, *inputs: layer(*inputs, out=inputs[0] * 0, accumulate=True),
    "submit": lambda layer, *inputs: layer.submit(*inputs).result(),
    "host_call": host_call,
}
TRACERS = {
    "make_fx": lambda function, inputs: make_fx(function)(*inputs),
    "symbolic": lambda function, inputs: make_fx(function, tracing_mode="symbolic")(*inputs),
    "pre_dispatch": lambda function, inputs: make_fx(function, pre_dispatch=True)(*inputs),
    "jit": lambda function, inputs: torch.jit.trace(lambda *a: function(*a), inputs),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("wanted", [0, 2], ids=["x", "weights"])
def test_every_kind_of_derivative_fails_rather_than_skips_the_experts(name, wanted):
    layer = random_layer()
    inputs = random_inputs(layer)

    def call(tensor):
        return CALLS[name](layer, *inputs[:wanted], tensor, *inputs[wanted + 1 :])

    leaf = inputs[wanted].clone().requires_grad_()
    y = call(leaf)
    assert_same_bits(y.detach(), layer(*inputs))
    with pytest.raises(RuntimeError, match="moe_experts"):
        torch.autograd.grad(leaf.sum() + y.sum(), leaf)
    words = "no derivative|storage" if name == "host_call" else "moe_experts"
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match=words):
        call(forward_ad.make_dual(inputs[wanted], inputs[wanted]))
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        with pytest.raises(RuntimeError, match=words):
            transform(lambda tensor: call(tensor).sum())(inputs[wanted])


def test_out_keeps_its_gradient_only_if_it_is_added_to():
    layer, leaf = random_layer(), torch.ones(9, 128, requires_grad=True)
    layer(*random_inputs(layer), out=leaf * 2, accumulate=True).sum().backward()
    assert leaf.grad.eq(2).all()
    with pytest.raises(RuntimeError, match="moe_experts"):
        layer(*random_inputs(layer), out=leaf * 2).sum().backward()


def test_a_compiled_call_fails_only_if_its_gradient_is_used():
    layer = random_layer()
    x, *routing = random_inputs(layer)
    step = torch.compile(lambda x: (2 * x, layer(x, *routing)), fullgraph=True, backend="aot_eager")
    step(x.requires_grad_())[0].sum().backward()
    assert x.grad.eq(2).all()
    with pytest.raises(RuntimeError, match="moe_experts"):
        sum(step(x)).sum().backward()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_graph_runs_the_layer(tracer, name):
    layer = random_layer()
    call, fresh = functools.partial(CALLS[name], layer), random_inputs(layer, seed=1)
    if name == "host_call":
        with pytest.raises(RuntimeError, match="cannot be traced"):
            TRACERS[tracer](lambda x, ids, weights: call(x, ids, weights), fresh)
        return
    graph = TRACERS[tracer](lambda x, ids, weights: call(x, ids, weights), random_inputs(layer))
    assert_same_bits(graph(*fresh), layer(*fresh))


def test_a_traced_graph_has_no_gradient_and_needs_its_layer():
    layers = [random_layer()]
    x, *routing = random_inputs(layers[0])
    graph = make_fx(lambda x: x + layers[0](x, *routing))(x)
    with pytest.raises(RuntimeError, match="moe_experts"):
        graph(x.requires_grad_()).sum().backward()
    layers.clear()
    with pytest.raises(RuntimeError, match="has been deleted"):
        graph(x)


def test_vmap_runs_the_layer_on_each_entry():
    layer = random_layer()
    inputs = [tensor.unflatten(0, (3, 3)) for tensor in random_inputs(layer)]
    assert_same_bits(torch.vmap(layer)(*inputs), layer(*inputs))


def negative_view(tensor):
    """The same values, stored negated."""
    return torch._neg_view(-tensor)


def test_a_negative_view_keeps_its_sign():
    bias = normal(4, 128)
    layer = random_layer(down_bias=bias)
    inputs = random_inputs(layer)
    expected = layer(*inputs)
    for index, name in itertools.product(range(3), ("call", "submit")):
        given = [negative_view(t) if i == index else t for i, t in enumerate(inputs)]
        assert_same_bits(CALLS[name](layer, *given), expected)
    weights = map(negative_view, random_weights())
    assert_same_bits(
        CpuExperts.from_weights(*weights, down_bias=negative_view(bias))(*inputs), expected
    )
    with pytest.raises(ValueError, match="out is a negative view"):
        layer(*inputs, out=negative_view(expected))
    with pytest.raises(ValueError, match="negative views"):
        host_call(layer, negative_view(inputs[0]), *inputs[1:])


@pytest.mark.parametrize("name", ["gate", "down", "gate_bias", "up_bias", "down_bias"])
def test_a_value_that_is_not_finite_names_its_source_expert(name):
    tensors = dict(zip(("gate", "up", "down"), random_weights(), strict=True))
    tensors |= {"gate_bias": normal(4, 96), "up_bias": normal(4, 96), "down_bias": normal(4, 128)}
    tensors[name][3, 5] = torch.nan
    with pytest.raises(ValueError, match=f"{name} of expert 3 .* not finite"):
        CpuExperts.from_weights(**tensors, expert_map=[1, 3])


def test_pickling_names_save():
    layer = random_layer()
    for attempt in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError, match=r"CpuExperts\.save"):
            attempt(layer)


@pytest.mark.parametrize("strided", [False, True])
def test_ctrl_c_ends_a_call_after_the_current_chunk(strided):
    layer = random_layer(max_len=8, pool=CpuPool(1))
    x, ids, weights = random_inputs(layer, 40_000, top_k=8)
    out = torch.full_like(x, torch.nan)

    def interrupt_once_started(*_):
        if not out[0, 0].isnan():
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGVTALRM, interrupt_once_started)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.005, 0.005)
    try:
        with pytest.raises(KeyboardInterrupt):
            layer(x, ids.T.contiguous().T if strided else ids, weights, out=out)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert out[-1].isnan().all()
    assert_same_bits(layer(x[:8], ids[:8], weights[:8]), out[:8])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_plain_call_skips_the_python_checks_and_gives_the_same_bits(dtype):
    """This fails if torch stops offering the DLPack table that the direct call reads."""
    layer = random_layer()
    x, ids, weights = (tensor[2:8].unflatten(0, (2, 3)) for tensor in random_inputs(layer))
    inputs, out = (x.to(dtype), ids.int(), weights.to(dtype)), torch.empty(x.shape, dtype=dtype)
    assert layer._direct_call(*inputs, out, False)
    assert_same_bits(out, layer.submit(*inputs).result())


def test_calls_between_torchs_parallel_ops():
    before = torch.get_num_threads()
    expected_layer, layer = random_layer(pool=CpuPool(1)), random_layer(pool=CpuPool(2))
    try:
        for threads in (2, 3, 1, 2):
            torch.set_num_threads(threads)
            for tokens in (1, 90):
                inputs = random_inputs(layer, tokens)
                assert torch.ones(2**20).sum() == 2**20
                assert_same_bits(layer(*inputs), expected_layer(*inputs))
    finally:
        torch.set_num_threads(before)


def test_a_host_call_reads_its_tensors_afresh_and_keeps_its_error():
    layer = random_layer()
    inputs, out = random_inputs(layer), torch.empty(9, 128)
    call = layer.host_call(*inputs, out)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(call.function)
    for tensor, fresh in zip(inputs, random_inputs(layer, seed=1), strict=True):
        tensor.copy_(fresh)
    function(call.argument)
    call.check()
    assert_same_bits(out, layer(*inputs))

    inputs[1][0, 0] = 99
    function(call.argument)
    assert out.isnan().all()
    with pytest.raises(ValueError, match="expert_ids"):
        call.check()
    call.check()
    with pytest.raises(ValueError, match="contiguous"):
        layer.host_call(torch.ones(128, 9).T, *inputs[1:], out)
