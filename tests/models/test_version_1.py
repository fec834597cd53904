"""Files in format version 1, which every release must open. They are never made again.

version_1/ is a packed gpt-oss model with one layer of each format, and a saved layer that is wide
enough for both windows of the rotation. expected.safetensors has every 13th of each layer's
weights, and the logits of transformers' eager model on those weights.
"""

import pytest
import safetensors.torch
import torch

from moekit.golden.compare import assert_close
from moekit.golden.cpu_moe import layer_tolerance
from moekit.kernels import CpuExperts, CpuPool, load_model
from moekit.kernels.cpu_moe import available_isas
from tests import support
from tests.models import tiny

FOLDER = support.ROOT / "tests/models/version_1"


def sample_of_weights(layer):
    matrices = [matrix for e in range(layer.num_experts) for matrix in layer.dequantize(e)]
    return torch.cat([matrix.flatten() for matrix in matrices])[::13].contiguous()


@pytest.fixture
def expected():
    return safetensors.torch.load_file(FOLDER / "expected.safetensors")


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("isa", available_isas())
def test_the_model_opens_on_any_isa_and_pool(isa, threads, expected, monkeypatch):
    monkeypatch.setenv("MOEKIT_ISA", isa)
    model = load_model(FOLDER, pool=CpuPool(threads))
    layers = [module.cpu_layer for module in tiny.experts_of(model)]
    assert [layer.format for layer in layers] == ["bf16", "int8", "int4", "group4"]
    assert {layer.isa for layer in layers} == {isa}
    for layer in layers:
        assert_close(sample_of_weights(layer), expected[layer.format], tiny.FLOAT32)
    assert_close(model(expected["tokens"]).logits, expected["logits"], layer_tolerance("int8"))


def test_its_dense_layers_can_be_packed_at_load(expected):
    model = load_model(FOLDER, dense_format="int8")
    assert model.lm_head.matrix.format == "int8"
    # Seventeen more products in int8, each of which errs by about 1%.
    assert (model(expected["tokens"]).logits - expected["logits"]).norm() < 0.06 * expected[
        "logits"
    ].norm()


@pytest.mark.parametrize("mmap", [False, True])
def test_the_wide_layer_opens(mmap, expected):
    layer = CpuExperts.load(FOLDER / "wide_layer.safetensors", mmap=mmap)
    assert_close(sample_of_weights(layer), expected["wide"], tiny.FLOAT32)
