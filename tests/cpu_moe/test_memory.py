"""What the layer keeps, how much it needs, and what happens when there is no more."""

import itertools
import weakref

import pytest
import torch

from moekit.kernels import CpuExperts, CpuPool
from tests.cpu_moe.child import TIMEOUT_SECONDS, memory_bytes, run_in_child, spare_address_space
from tests.cpu_moe.layers import (
    assert_right,
    assert_same_bits,
    normal,
    random_inputs,
    random_layer,
    random_weights,
)

MIB = 2**20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_source_tensors_may_be_changed_and_freed(dtype, format):
    sources = [t.to(dtype) for t in (*random_weights(), normal(4, 96))]
    layer = CpuExperts.from_weights(*sources[:3], format=format, gate_bias=sources[3])
    inputs = random_inputs(layer)
    expected = layer(*inputs)
    references = [weakref.ref(tensor.fill_(float("nan"))) for tensor in sources]
    del sources
    assert all(reference() is None for reference in references)
    assert_same_bits(layer(*inputs), expected)


def test_loading_layers_needs_their_packed_size_and_little_more(format):
    def check():
        expert = [matrix[0] for matrix in random_weights(1, 512, 256)]
        pool = CpuPool(2)

        def load(count):
            triples = ([matrix.clone() for matrix in expert] for _ in range(count))
            return CpuExperts.from_experts(triples, count, format=format, pool=pool)

        load(1)  # Pages in the code.
        before = memory_bytes("VmRSS")
        layers = [load(32), load(32)]
        peak = memory_bytes("VmHWM") - before
        # One layer's source is 48 MiB, and one expert's 1.5 MiB.
        assert peak < sum(layer.nbytes for layer in layers) + 10 * MIB

    run_in_child(check)


def scratch_after(tokens, *, experts=4, top_k=2, max_len=4096):
    layer = random_layer("int8", experts, 64, 64, max_len=max_len, pool=CpuPool(2))
    layer(*random_inputs(layer, tokens, top_k))
    return layer.scratch_nbytes


def test_scratch_follows_the_tokens_up_to_the_chunk():
    assert 0 < scratch_after(8) < scratch_after(4096)
    assert scratch_after(8192, max_len=256) <= 1.25 * scratch_after(256, max_len=256)


def test_scratch_does_not_follow_experts_times_tokens():
    assert scratch_after(4096, experts=128) < 2 * scratch_after(4096, experts=2)


def test_out_of_memory_in_a_call_raises_and_the_layer_survives():
    def check():
        layer = random_layer("int8", 2, 64, 4096, max_len=2**15, pool=CpuPool(2))
        small, huge = random_inputs(layer), random_inputs(layer, 2**15, 8)
        layer.submit(*small).result()
        out = torch.empty_like(huge[0])
        with spare_address_space(64 * MIB):
            with pytest.raises(MemoryError):
                layer.submit(*huge, out=out).result(TIMEOUT_SECONDS)
            with pytest.raises(MemoryError):
                layer(*huge, out=out)
        assert_right(layer.submit(*small).result(TIMEOUT_SECONDS), layer, *small)

    run_in_child(check)


def test_out_of_memory_while_packing_raises():
    def check():
        expert, pool = [matrix[0] for matrix in random_weights(1, 1024, 512)], CpuPool(2)
        with spare_address_space(32 * MIB), pytest.raises(MemoryError):
            CpuExperts.from_experts(itertools.repeat(expert, 1000), 1000, "bf16", pool=pool)

    run_in_child(check)
