"""Saved layers. The file in stored/ is never made again, and every release must open it."""

import numpy as np
import pytest
import torch

from moekit.golden.gpu_experts import cases
from moekit.kernels import CpuExperts, GpuExperts
from tests import support
from tests.gpu_experts import layers
from tests.gpu_experts.layers import STORED, assert_same_bits

STORED_FP8 = support.ROOT / "tests/gpu_experts/stored/fp8.safetensors"


def assert_same_expert(layer, slot, wanted):
    for held, expected in zip(layer.dequantize(slot), wanted, strict=True):
        if held is not None or expected is not None:
            assert_same_bits(held, np.asarray(expected, np.float32))


def test_the_stored_fp8_layer_opens():
    """It was made from these arrays, which NumPy promises to draw the same for ever."""
    arrays = layers.random_arrays("fp8", 1, 136, 8, activation="gpt_oss", biases=True)
    layer = GpuExperts.load(STORED_FP8, device="cpu")
    assert (layer.format, layer.activation) == ("fp8", "gpt_oss")
    assert_same_expert(layer, 0, cases.stored_weights(arrays, *STORED["fp8"])(0))
    torch.testing.assert_close(layer.biases, layers.biases_of(arrays), rtol=0, atol=0)


@pytest.mark.parametrize("activation", ["silu(limit=3)", "relu2"])
def test_fp8_comes_back_whole_or_in_part(activation, tmp_path):
    problem = layers.random_problem("fp8", "cpu", 3, 203, 97, activation=activation, biases=True)
    problem.layer.save(path := tmp_path / "layer")
    x, ids, weights = problem.inputs(5, 1)
    expected = problem.layer(x, ids, weights)
    assert_same_bits(GpuExperts.load(path, device="cpu")(x, ids, weights), expected)
    reversed_layer = GpuExperts.load(path, device="cpu", expert_map=[2, 1, 0])
    assert_same_bits(reversed_layer(x, 2 - ids, weights), expected)


@pytest.mark.parametrize("stored", ["bf16", "int4", "zero_bf", "mixed_tables"])
def test_both_devices_write_and_open_the_same_file(stored, tmp_path):
    arrays = layers.random_arrays(stored, 3, 96, 64, biases=True)
    on_cpu = layers.layer_of(arrays, *STORED[stored], kind=CpuExperts)
    on_cpu.save(tmp_path / "cpu")
    layer = GpuExperts.load(tmp_path / "cpu", device="cpu")
    layer.save(tmp_path / "gpu")
    assert (tmp_path / "gpu").read_bytes() == (tmp_path / "cpu").read_bytes()
    assert_same_expert(layer, 2, on_cpu.dequantize(2))
    part = CpuExperts.load(tmp_path / "gpu", expert_map=[2])
    x, ids, weights = layers.Problem(layer).inputs(5, 1)
    assert_same_bits(part(x, 0 * ids, weights), on_cpu(x, 0 * ids + 2, weights))
    with pytest.raises(ValueError, match="mmap must not be True"):
        CpuExperts.load(tmp_path / "gpu", expert_map=[2], mmap=True)


def test_the_cpu_says_why_it_cannot_open_fp8():
    with pytest.raises(ValueError, match="fp8 runs only on a GPU; use GpuExperts"):
        CpuExperts.load(STORED_FP8)


def test_damage_is_found(tmp_path):
    content = bytearray(STORED_FP8.read_bytes())
    content[4096] ^= 1
    (path := tmp_path / "layer").write_bytes(content)
    with pytest.raises(ValueError, match="gate_up does not match its checksum"):
        GpuExperts.load(path, device="cpu")
    assert GpuExperts.load(path, device="cpu", verify=False).num_experts == 1
