"""`moekit pack`, and loading what it wrote."""

import json
import os
import shutil
import weakref

import pytest
import torch
import transformers

from moekit.golden.compare import EXACT, assert_close
from moekit.kernels import CpuExperts, load_model
from moekit.kernels.checkpoints import _packed
from moekit.kernels.models import pack_model
from tests import support
from tests.checkpoints import formats
from tests.models import tiny


def pack(source, destination, format="int8", **options):
    pack_model(source, destination, format, **options)
    return destination


def command(*arguments):
    return support.run_python("-m", "moekit.tools.pack", *arguments)


def assert_same(packed, source, **options):
    ids = tiny.tokens()
    assert_close(load_model(packed)(ids).logits, load_model(source, **options)(ids).logits, EXACT)


@pytest.mark.parametrize(
    ("family", "format"), [("granitemoe", "int4"), ("deepseek_v3", "int8"), ("gpt_oss", "bf16")]
)
def test_a_packed_model_gives_the_same_bits(family, format, tmp_path):
    source = tiny.published(family)
    assert_same(pack(source, tmp_path / "packed", format), source, format=format)


def test_quantised_sources(tmp_path):
    formats.fp8("qwen3_moe", tmp_path / "fp8")
    assert_same(pack(tmp_path / "fp8", tmp_path / "a"), tmp_path / "fp8")
    reference = formats.gpt_oss_mxfp4(tmp_path / "mxfp4")
    model = load_model(pack(tmp_path / "mxfp4", tmp_path / "b"), format="int8")
    tiny.assert_stored_unchanged(model, reference)
    source, gguf = tiny.published("granitemoe"), tmp_path / "model.gguf"
    formats.gguf_file("granitemoe", gguf)
    assert_same(pack(source, tmp_path / "c", gguf_file=gguf), source, gguf_file=gguf)


def test_dense_weights_are_sharded(tmp_path, monkeypatch):
    monkeypatch.setattr(_packed, "_DENSE_SHARD_BYTES", 50_000)
    assert_same(pack(tiny.published("olmoe"), tmp_path), tiny.published("olmoe"))
    assert len(list(tmp_path.glob("dense-*"))) > 3


def test_one_packed_layer_is_held_at_a_time(tmp_path, monkeypatch):
    alive, from_experts, counts = weakref.WeakSet(), CpuExperts.from_experts, []

    def counting(*arguments, **options):
        counts.append(len(alive))
        alive.add(layer := from_experts(*arguments, **options))
        return layer

    monkeypatch.setattr(CpuExperts, "from_experts", counting)
    assert pack_model(tiny.published("olmoe"), str(tmp_path)) == ["int8", "int8"]
    assert counts == [0, 0]


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"format must be one of .* got 'int3'"):
        pack_model(tiny.published("olmoe"), tmp_path, "int3")


def test_the_command(tmp_path):
    source, packed = tiny.copy("mixtral", tmp_path / "source"), tmp_path / "new" / "packed"
    result = command(source, packed, "--format=int4", "--threads=1")
    assert result.returncode == 0, result.stderr
    assert "2 as int4" in result.stdout and "Packing experts" in result.stderr
    shutil.rmtree(source)
    assert_same(packed, tiny.published("mixtral"), format="int4")
    assert transformers.AutoTokenizer.from_pretrained(packed)("w7")["input_ids"] == [7]


def test_the_command_reports_a_bad_file_in_one_line(tmp_path):
    os.truncate(tiny.copy("mixtral", tmp_path / "source") / "model.safetensors", 100_000)
    result = command(tmp_path / "source", tmp_path / "packed")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and "model.safetensors: tensor model.layers.0." in line
    assert command(tmp_path / "source").returncode == 2


def test_a_failure_midway_leaves_nothing(tmp_path):
    tensors = tiny.read_tensors(source := tiny.copy("olmoe", tmp_path / "source"))
    tensors["model.layers.1.mlp.experts.7.down_proj.weight"][0, 0] = torch.nan
    tiny.write_tensors(source, tensors)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.7"):
        pack(source, tmp_path / "packed")
    assert list(tmp_path.iterdir()) == [source]


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for destination in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(FileExistsError):
            pack(tiny.published("olmoe"), destination)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_packed_model_is_never_quantised_again(tmp_path):
    packed = pack(tiny.published("olmoe"), tmp_path / "packed")
    with pytest.raises(ValueError, match="packed as int8"):
        load_model(packed, format="int4")
    with pytest.raises(ValueError, match="already packed"):
        pack(packed, tmp_path / "again")


@pytest.mark.parametrize("name", ["experts-00001.safetensors", "dense-00000.safetensors"])
def test_damaged_files(name, tmp_path):
    path = pack(tiny.published("olmoe"), tmp_path) / name
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(ValueError, match=f"{name}: tensor .* truncated"):
        load_model(tmp_path)
    path.unlink()
    with pytest.raises(ValueError, match=f"{name} .* missing"):
        load_model(tmp_path)


def test_a_layer_of_another_model(tmp_path):
    pack(tiny.published("olmoe"), tmp_path)
    other = CpuExperts.from_weights(*torch.ones(3, 8, 128, 128))
    other.save(tmp_path / "experts-00000.safetensors")
    with pytest.raises(ValueError, match=r"experts-00000.safetensors has .*\(8, 128, 128"):
        load_model(tmp_path, verify=False)


@pytest.mark.parametrize("name", ["experts-00001.safetensors", "dense-00000.safetensors"])
def test_a_changed_bit_is_named(name, tmp_path):
    content = bytearray((path := pack(tiny.published("olmoe"), tmp_path) / name).read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}: .*damaged: .*not match its checksum"):
        load_model(tmp_path)
    load_model(tmp_path, verify=False)


def test_a_file_in_the_place_of_another_is_named(tmp_path):
    pack(tiny.published("olmoe"), tmp_path)
    shutil.copyfile(tmp_path / "experts-00000.safetensors", tmp_path / "experts-00001.safetensors")
    with pytest.raises(ValueError, match=r"00001\.safetensors holds .* packed as experts-00000"):
        load_model(tmp_path)


@pytest.mark.parametrize("name", ["experts-00001.safetensors", "dense-00000.safetensors"])
def test_a_file_from_a_fine_tuned_twin_is_named(name, tmp_path):
    twin = tiny.copy("olmoe", tmp_path / "twin")
    tiny.write_tensors(twin, {key: 2 * value for key, value in tiny.read_tensors(twin).items()})
    packed = pack(tiny.published("olmoe"), tmp_path / "packed")
    shutil.copyfile(pack(twin, tmp_path / "other") / name, packed / name)
    with pytest.raises(ValueError, match=f"{name} is damaged, or from another pack"):
        load_model(packed)


def test_the_manifest_may_be_reformatted_but_not_changed(tmp_path):
    path = pack(tiny.published("olmoe"), tmp_path) / "moekit.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest, sort_keys=True), encoding="utf-8-sig")
    load_model(tmp_path)
    path.write_text(json.dumps({**manifest, "experts": manifest["experts"][::-1]}))
    with pytest.raises(ValueError, match=r"moekit\.json is damaged"):
        load_model(tmp_path)
    path.unlink()
    with pytest.raises(ValueError, match=r"has lost its moekit\.json"):
        load_model(tmp_path)


def test_a_changed_configuration_is_used_with_a_warning(tmp_path):
    tiny.edit_config(pack(tiny.published("olmoe"), tmp_path), rms_norm_eps=0.5)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.warns(UserWarning, match=r"since packing: config\.json, tokenizer\.json"):
        assert load_model(tmp_path).config.rms_norm_eps == 0.5


def test_packing_into_a_private_working_directory(tmp_path, monkeypatch):
    tmp_path.chmod(0o700)
    monkeypatch.chdir(tmp_path)
    pack(tiny.published("olmoe"), ".")
    assert os.stat(".").st_mode & 0o777 == 0o700
    assert_same(".", tiny.published("olmoe"))


def test_generation_settings_with_a_byte_order_mark(tmp_path):
    path = tiny.copy("olmoe", tmp_path / "source") / "generation_config.json"
    path.write_text('{"eos_token_id": [5, 9]}', encoding="utf-8-sig")
    for folder in (path.parent, pack(path.parent, tmp_path / "packed")):
        assert load_model(folder).generation_config.eos_token_id == [5, 9]
    path.write_text("{")
    with pytest.warns(UserWarning, match=r"generation_config\.json is left out"):
        assert load_model(path.parent).generation_config.eos_token_id == 2


def test_a_later_version_is_refused(tmp_path):
    manifest = pack(tiny.published("olmoe"), tmp_path) / "moekit.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 3}))
    with pytest.raises(ValueError, match="format version 3"):
        load_model(tmp_path)
