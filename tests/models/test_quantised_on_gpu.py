"""Models whose GPU experts are quantised."""

import pytest
import torch

from moekit.golden import gpu_experts
from moekit.golden.compare import EXACT, assert_close
from moekit.kernels import load_model
from moekit.kernels.models import pack_model
from tests.checkpoints import formats
from tests.models import tiny

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16


def gptq(folder):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False}
    return formats.from_sample("gptq", folder, settings)


def batch(tokens):
    generator = torch.Generator().manual_seed(tokens)
    weights, ids = torch.randn(tokens, tiny.EXPERTS, generator=generator).softmax(-1).topk(2)
    return torch.randn(tokens, 128, generator=generator).to(BF16), ids, weights


def assert_layers_match(model, reference, format):
    """`reference` holds the weights that the model's GPU experts compute with."""
    tolerance = gpu_experts.layer_tolerance(format, BF16)
    for ours, theirs in zip(tiny.experts_of(model), tiny.experts_of(reference), strict=True):
        assert ours.gpu_format == format
        for x, ids, weights in map(batch, (1, 70)):
            y = ours(*(tensor.to(model.device) for tensor in (x, ids, weights)))
            assert_close(y, theirs(x.float(), ids, weights), tolerance, dtype=BF16)


@pytest.mark.parametrize("on_gpu", [3, 8])
@pytest.mark.parametrize("format", ["fp8", "group4_zero"])
def test_a_quantised_checkpoint_runs_as_stored(format, on_gpu, tmp_path):
    reference = formats.fp8("qwen3_moe", tmp_path) if format == "fp8" else gptq(tmp_path)
    model = load_model(tmp_path, device="cuda", gpu_experts=on_gpu)
    assert_layers_match(model, reference, format)
    prompt = tiny.tokens(4, batch=1).cuda()
    assert model.generate(prompt, min_new_tokens=3, max_new_tokens=3).shape == (1, 7)


def test_a_packed_folder_and_its_checkpoint_give_the_same_bits(tmp_path):
    pack_model(folder := tiny.published("gpt_oss"), tmp_path, "int4")
    direct = load_model(folder, "int4", device="cuda", gpu_experts=8)
    packed, ids = load_model(tmp_path, device="cuda", gpu_experts=8), tiny.tokens().cuda()
    assert_close(packed(ids).logits, direct(ids).logits, EXACT)
    reference, on_cpu = tiny.build("gpt_oss"), load_model(tmp_path, dtype=BF16)
    tiny.take_expert_weights(reference, on_cpu)
    assert_layers_match(packed, reference, "int4")
    assert packed.get_memory_footprint(False) == on_cpu.get_memory_footprint(False)


def test_the_experts_follow_the_model_off_the_gpu_and_back(tmp_path):
    reference = formats.fp8("qwen3_moe", tmp_path)
    model = load_model(tmp_path, device="cuda", gpu_experts=8)
    for device in "cpu", "cuda":
        assert_layers_match(model.to(device), reference, "fp8")
        assert {part.gpu_layer.device.type for part in tiny.experts_of(model)} == {device}


def test_gradients_reach_the_input_as_through_unquantised_experts(tmp_path):
    gptq(tmp_path)
    gradients = []
    for format in None, "bf16":
        module = tiny.experts_of(load_model(tmp_path, format, device="cuda", gpu_experts=8))[0]
        x, ids, weights = (tensor.cuda() for tensor in batch(70))
        gradients += torch.autograd.grad(module(x.requires_grad_(), ids, weights), x, x.detach())
    assert_close(*gradients, EXACT)
