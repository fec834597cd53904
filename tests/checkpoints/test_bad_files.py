"""A truncated, mismatched or unsupported file gets an error that names it and the tensor."""

import json
import os
import re
from pathlib import Path

import pytest
import torch

from moekit.kernels import load_model
from tests.checkpoints import formats
from tests.models import tiny

EXPERT = "model.layers.1.mlp.experts.5.up_proj.weight"
DENSE = "model.layers.1.self_attn.q_proj.weight"


def assert_refused(model, *words, **options):
    with pytest.raises(ValueError) as error:
        load_model(model, **options)
    message = str(error.value)
    # A temporary folder has its test's name in it, where a word such as "truncated" would be found.
    without_folders = re.sub(r"/\S*/", "", message)
    for word in words:
        assert str(word) in (message if isinstance(word, Path) else without_folders)


def change(folder, name, function):
    tensors = tiny.read_tensors(folder)
    if (changed := function(tensors.pop(name))) is not None:
        tensors[name] = changed
    tiny.write_tensors(folder, tensors)
    return folder / "model.safetensors"


def cut_inside(path, name):
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    os.truncate(path, start + json.loads(content[8:start])[name]["data_offsets"][0] + 1)


@pytest.fixture
def folder(tmp_path):
    return tiny.copy("qwen3_moe", tmp_path)


@pytest.mark.parametrize("name", [EXPERT, DENSE])
def test_truncated_in_a_tensor(folder, name):
    cut_inside(folder / "model.safetensors", name)
    assert_refused(folder, folder / "model.safetensors", name, "truncated")


@pytest.mark.parametrize("size", [0, 4, 100])
def test_truncated_in_the_header(folder, size):
    os.truncate(folder / "model.safetensors", size)
    assert_refused(folder, folder / "model.safetensors", "truncated")


def test_a_git_lfs_pointer(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(folder, folder / "model.safetensors", "not a safetensors file")


@pytest.mark.parametrize("name", [EXPERT, DENSE])
@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda tensor: None, "is missing"),
        (lambda tensor: tensor[1:], "config.json implies"),
        (lambda tensor: tensor.int(), "unsupported type"),
        (lambda tensor: tensor.to(torch.float8_e4m3fn), "weight_scale_inv"),
    ],
)
def test_a_wrong_tensor(folder, name, function, problem):
    assert_refused(folder, change(folder, name, function), name, problem)


def test_a_weight_that_is_not_finite(folder):
    path = change(folder, EXPERT, lambda tensor: tensor.index_fill(0, torch.tensor(3), torch.inf))
    assert_refused(folder, path, EXPERT, "NaN or infinity")


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("qwen3_moe", {"num_local_experts": 4}, ["experts.4.", "4 experts"]),
        ("qwen3_moe", {"num_hidden_layers": 3}, ["model.layers.2.", "is missing"]),
        ("granitemoe", {"intermediate_size": 64}, ["input_linear.weight", "[8, 128, 128]"]),
    ],
)
def test_a_config_of_another_model(family, settings, words, tmp_path):
    tiny.edit_config(tiny.copy(family, tmp_path), **settings)
    assert_refused(tmp_path, tmp_path / "model.safetensors", *words)


def test_tensors_that_the_model_has_no_place_for(folder):
    tiny.edit_config(folder, num_hidden_layers=1)
    with pytest.warns(UserWarning, match=r"no place for .* model\.layers\.1\."):
        load_model(folder)


def test_shards_that_disagree_with_their_index(tmp_path):
    tiny.save(tiny.build("qwen3_moe"), tmp_path, max_shard_size="300kB")
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    first = next(iter(shards))
    shard, other = tmp_path / shards[first], tmp_path / max(set(shards.values()) - {shards[first]})
    shard.write_bytes(other.read_bytes())
    assert_refused(tmp_path, shard, first, "is not in the file")
    shard.unlink()
    assert_refused(tmp_path, shard, first, "the file is missing")


def test_folders_that_hold_no_model(folder):
    assert_refused(folder / "absent", folder / "absent", "not a folder")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_refused(folder, folder, "neither model.safetensors", "pytorch_model.bin is an older")
    tiny.edit_config(folder, hidden_size="wide")
    assert_refused(folder, folder / "config.json", "hidden_size")
    tiny.edit_config(folder, model_type="future_moe")
    assert_refused(folder, folder / "config.json", "future_moe")
    (folder / "config.json").write_text("{")
    assert_refused(folder, folder / "config.json", "not valid JSON")
    (folder / "config.json").unlink()
    assert_refused(folder, folder / "config.json", "missing")


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"quant_method": "compressed-tensors", "transform_config": {"R1": {}}}, "transform"),
    ],
)
def test_unsupported_quantisation(folder, settings, problem):
    tiny.edit_config(folder, quantization_config=settings)
    assert_refused(folder, folder / "model.safetensors", "mlp.experts.0.", problem)


@pytest.mark.parametrize(
    "settings",
    [
        {"quantization_config": "x"},
        {"text_config": [1]},
        {"quantization_config": {"quant_method": "fp8", "config_groups": "x"}},
        {"quantization_config": {"quant_method": "fp8", "weight_block_size": [0, 0]}},
        {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32]}},
    ],
)
def test_settings_of_the_wrong_type(settings, tmp_path):
    formats.fp8("qwen3_moe", tmp_path, block=32)
    tiny.edit_config(tmp_path, **settings)
    assert_refused(tmp_path, tmp_path / "config.json", *settings)


def test_the_hubs_own_reason_is_given(monkeypatch):
    def refuse(*arguments, **options):
        raise OSError("401 Client Error.\n\nAccess to model a/b is restricted.")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    assert_refused("a/b", "401 Client Error. Access to model a/b is restricted.")


def test_fp8_scales_of_another_block_size(tmp_path):
    formats.fp8("qwen3_moe", tmp_path, block=32)
    path = change(tmp_path, f"{EXPERT}_scale_inv", lambda scales: scales[:, :2])
    assert_refused(tmp_path, path, f"{EXPERT}_scale_inv", "expected [2, 4]")


@pytest.mark.parametrize(
    ("suffix", "function", "problem"),
    [
        ("_scale", lambda scales: scales[:, :2], "has shape [64, 2]"),
        ("_packed", lambda words: words[:, :12], "has shape [64, 12]"),
        ("_packed", lambda words: words.view(torch.uint8), "not supported"),
        ("_scale", lambda scales: scales * torch.inf, "NaN or infinity"),
    ],
)
def test_damaged_compressed_tensors(suffix, function, problem, tmp_path):
    formats.compressed_tensors("qwen3_moe", tmp_path)
    assert_refused(tmp_path, change(tmp_path, EXPERT + suffix, function), EXPERT, problem)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda scales: None, "is missing"),
        (lambda scales: scales[:, :, 1:], "has shape"),
        (lambda scales: scales.fill_(255), "NaN or infinity"),
    ],
)
def test_damaged_mxfp4(function, problem, tmp_path):
    formats.gpt_oss_mxfp4(tmp_path)
    name = "model.layers.0.mlp.experts.down_proj"
    assert_refused(tmp_path, change(tmp_path, f"{name}_scales", function), name, problem)


def test_bad_gguf_files(tmp_path):
    gguf = pytest.importorskip("gguf")
    path, model = tmp_path / "model.gguf", tiny.published("qwen3_moe")
    assert_refused(model, path, "missing", gguf_file=path)
    formats.gguf_file("olmoe", path)
    assert_refused(path, path, "no config.json")
    assert_refused(model, path, "olmoe", "qwen3_moe", gguf_file=path)
    formats.gguf_file("olmoe", path, experts_only=True)
    assert_refused(model, path, "blk.0.ffn_gate_exps.weight", "[8, 64, 128]", gguf_file=path)
    formats.gguf_file("qwen3_moe", path)
    name, offset = next((t.name, t.data_offset) for t in gguf.GGUFReader(path).tensors[4:])
    os.truncate(path, offset + 7)
    assert_refused(model, path, name, "truncated", gguf_file=path)
    for size in (200, 3, 0):
        os.truncate(path, size)
        assert_refused(model, path, "truncated", gguf_file=path)
