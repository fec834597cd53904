"""Quantised checkpoints, against the values that each format's own library decodes."""

import pytest
import torch

from moekit.golden.compare import EXACT, assert_close
from moekit.kernels import load_model
from moekit.kernels.checkpoints import _encodings, _stored
from tests.checkpoints import formats
from tests.models import tiny


def assert_runs_unchanged(model, reference):
    tiny.assert_stored_unchanged(model, reference)
    # Only the activations are rounded, as in int8.
    tiny.assert_matches(model, reference, "int8", against="dequantized")


def assert_converted(reference, *arguments, **options):
    assert tiny.formats_of(load_model(*arguments, **options)) == {"int8"}
    tiny.assert_matches(load_model(*arguments, format="bf16", **options), reference, "bf16")


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_moe"])
def test_fp8_blocks(family, tmp_path):
    assert_converted(formats.fp8(family, tmp_path), tmp_path)


@pytest.mark.parametrize("with_nan", [False, True])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_fp8_value_in_a_fused_stack(dtype, with_nan, tmp_path, monkeypatch):
    monkeypatch.setattr(_encodings, "_CACHED_VALUES", 3 * 256)
    values = torch.arange(256, dtype=torch.uint8).repeat(2, 130, 1).view(dtype)
    values = values if with_nan else values.float().nan_to_num().to(dtype)
    scales = torch.arange(1.0, 9.0).view(2, 2, 2)
    tiny.write_tensors(tmp_path, {"down_proj": values, "down_proj_scale_inv": scales})
    (weight,) = _encodings.decode(_stored.read_folder(tmp_path), {}, tmp_path).values()
    wanted = values.float() * torch.kron(scales, torch.ones(1, 128, 128))[:, :130]
    assert_close(weight.read(), wanted, EXACT)
    assert_close(weight[1].read_for_packing(), wanted[1].bfloat16(), EXACT)


def test_fp8_with_many_blocks_and_short_last_ones(tmp_path):
    assert_converted(formats.fp8("mixtral", tmp_path, block=40), tmp_path)


@pytest.mark.parametrize("format", [None, "int8", "int4"])
def test_gpt_oss_mxfp4_is_never_quantised_again(format, tmp_path):
    reference = formats.gpt_oss_mxfp4(tmp_path)
    assert_runs_unchanged(load_model(tmp_path, format=format), reference)


def test_gpt_oss_mxfp4_expands_to_bf16(tmp_path):
    reference = formats.gpt_oss_mxfp4(tmp_path)
    model = load_model(tmp_path, format="bf16")
    assert tiny.formats_of(model) == {"bf16"}
    tiny.assert_matches(model, reference, "bf16")


@pytest.mark.parametrize(
    "options",
    [
        {"num_bits": 4, "group_size": 32},  # Kimi-K2.
        {"num_bits": 4, "group_size": 64, "scales": torch.float16},
        {"num_bits": 4, "strategy": "channel"},
        {"format": "mxfp4-pack-quantized", **formats.MXFP4},
    ],
)
def test_compressed_tensors_groups_run_unchanged(options, tmp_path):
    reference = formats.compressed_tensors("deepseek_v3", tmp_path, **options)
    assert_runs_unchanged(load_model(tmp_path), reference)


@pytest.mark.parametrize(
    "options",
    [
        {"num_bits": 4, "group_size": 32, "symmetric": False},
        {"num_bits": 4, "group_size": 16},
        {"num_bits": 4, "group_size": 32, "scales": torch.float32},
        {"num_bits": 8, "group_size": 32},
        {"num_bits": 8, "strategy": "channel", "format": "int-quantized"},
        {"num_bits": 8, "type": "float", "strategy": "channel", "format": "float-quantized"},
    ],
)
def test_other_compressed_tensors_become_int8(options, tmp_path):
    assert_converted(formats.compressed_tensors("mixtral", tmp_path, **options), tmp_path)


def test_compressed_tensors_with_reordered_groups(tmp_path):
    reference = formats.compressed_tensors("qwen3_moe", tmp_path)
    tensors = tiny.read_tensors(tmp_path)
    name = "model.layers.0.mlp.experts.3.up_proj.weight"
    tensors[f"{name}_scale"] = tensors[f"{name}_scale"].flip(1)
    tensors[f"{name}_g_idx"] = (torch.arange(128, dtype=torch.int32) // 32).flip(0)
    tiny.write_tensors(tmp_path, tensors)
    model = load_model(tmp_path)
    assert [module.cpu_layer.format for module in tiny.experts_of(model)] == ["int8", "group4"]
    tiny.assert_matches(load_model(tmp_path, format="bf16"), reference, "bf16")


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_whole_gguf_model_needs_only_its_config(family, tmp_path):
    kind = "MXFP4" if family == "gpt_oss" else "Q4_0"
    reference = formats.gguf_file(family, tmp_path / "model.gguf", [kind] * 3)
    (tiny.copy(family, tmp_path) / "model.safetensors").unlink()
    assert_runs_unchanged(load_model(tmp_path / "model.gguf"), reference)


@pytest.mark.parametrize("kinds", [["Q8_0"] * 3, ["Q4_0", "Q4_0", "Q4_1"], ["F16", "BF16", "F32"]])
def test_other_gguf_experts_become_int8(kinds, tmp_path):
    path = tmp_path / "experts.gguf"
    reference = formats.gguf_file("qwen3_moe", path, kinds, experts_only=True)
    assert_converted(reference, tiny.published("qwen3_moe"), gguf_file=path)


def test_split_gguf(tmp_path):
    reference = formats.gguf_file("olmoe", tmp_path / "model.gguf", split_max_tensors=10)
    model = load_model(tiny.copy("olmoe", tmp_path), gguf_file="model-00001-of-00003.gguf")
    assert_runs_unchanged(model, reference)
