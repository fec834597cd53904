"""The layer beside torch's compiler, autograd and threads, and as a C callback."""

import ctypes

import pytest
import torch

from moekit.kernels import CpuPool
from tests.cpu_moe.layers import assert_same_bits, random_inputs, random_layer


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


@pytest.mark.parametrize("given_out", [False, True])
def test_a_backward_pass_fails_rather_than_skips_the_experts(given_out):
    layer = random_layer()
    x, ids, weights = random_inputs(layer)
    expected = layer(x, ids, weights)
    y = layer(x.requires_grad_(), ids, weights, out=torch.empty(9, 128) if given_out else None)
    assert_same_bits(y.detach(), expected)
    with pytest.raises(RuntimeError, match="moe_experts"):
        (x + y).sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_plain_call_skips_the_python_checks_and_gives_the_same_bits(dtype):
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
