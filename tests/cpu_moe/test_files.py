"""Saved layers and tuning tables."""

import codecs
import json
import resource
import signal

import pytest
import safetensors
import safetensors.torch
import torch

from moekit.kernels import CpuExperts, CpuPool
from moekit.kernels.cpu_moe import Tiling, tuning
from tests.cpu_moe.child import run_in_child
from tests.cpu_moe.layers import assert_same_bits, normal, random_inputs, random_layer


@pytest.mark.parametrize("mmap", [False, True])
def test_a_saved_layer_loads_on_any_isa(tmp_path, mmap, format, isa):
    options = {"activation": "gpt_oss", "expert_map": [2, 2, 0], "down_bias": normal(4, 128)}
    random_layer(format, isa="scalar", **options).save(tmp_path / "layer ü")
    loaded = CpuExperts.load(str(tmp_path / "layer ü"), isa=isa, mmap=mmap)
    assert (loaded.format, loaded.isa, loaded.num_experts) == (format, isa, 3)
    inputs = random_inputs(loaded)
    expected = random_layer(format, isa=isa, **options)(*inputs)
    # Saving over the file that a layer came from must not disturb that layer.
    random_layer(format, 1, 8, 8).save(tmp_path / "layer ü")
    assert_same_bits(loaded(*inputs), expected)


def test_a_damaged_file_is_refused(tmp_path):
    path, layer = tmp_path / "layer", random_layer()
    with pytest.raises(FileNotFoundError):
        CpuExperts.load(path)
    layer.save(path)
    whole = path.read_bytes()
    for damaged in (b"", whole[:20], whole[:-1], b"\xff" * len(whole)):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="layer"):
            CpuExperts.load(path)


@pytest.mark.parametrize("mmap", [False, True])
def test_one_changed_bit_in_any_tensor_is_named(tmp_path, mmap, format):
    path = tmp_path / "layer"
    random_layer(format, down_bias=normal(4, 128)).save(path)
    whole = path.read_bytes()
    start = 8 + int.from_bytes(whole[:8], "little")
    for name in ("gate_up", "down", "down_bias"):
        begin, end = json.loads(whole[8:start])[name]["data_offsets"]
        for offset in (begin, end - 1):
            damaged = bytearray(whole)
            damaged[start + offset] ^= 1
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=f"damaged: {name} does not match its checksum"):
                CpuExperts.load(path, mmap=mmap)
    assert CpuExperts.load(path, mmap=mmap, verify=False).format == format


def test_a_changed_description_or_a_lost_bias_is_named(tmp_path):
    path, layer = tmp_path / "layer", random_layer(down_bias=normal(4, 128))
    layer.save(path)
    path.write_bytes(path.read_bytes().replace(b"silu", b"gelu", 1))
    with pytest.raises(ValueError, match="layer does not match its checksum"):
        CpuExperts.load(path)
    layer.save(path)
    rewrite(path, lambda tensors, metadata: tensors.pop("down_bias"))
    with pytest.raises(ValueError, match="down_bias is missing"):
        CpuExperts.load(path)


def rewrite(path, change):
    """Writes the file again with the safetensors library, after `change(tensors, metadata)`."""
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = safetensors.torch.load(path.read_bytes())
    change(tensors, metadata)
    safetensors.torch.save_file(tensors, path, metadata)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_file_that_the_library_rewrote_loses_only_its_alignment(tmp_path, mmap, format, isa):
    layer = random_layer(format, isa=isa, up_bias=normal(4, 96))
    layer.save(tmp_path / "layer")
    rewrite(tmp_path / "layer", lambda tensors, metadata: metadata.update(note="x"))
    loaded, inputs = (
        CpuExperts.load(tmp_path / "layer", isa=isa, mmap=mmap),
        random_inputs(layer, 60),
    )
    assert_same_bits(loaded(*inputs), layer(*inputs))


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("version 3", lambda tensors, metadata: metadata.update(format_version="3")),
        ("checksums cannot be read", lambda tensors, metadata: metadata.pop("xxh3_64")),
        ("up_bias does not", lambda tensors, metadata: tensors.update(up_bias=torch.zeros(4, 96))),
        ("scheme", lambda tensors, metadata: metadata.update(scheme="int3")),
        ("not written by", lambda tensors, metadata: metadata.pop("layer")),
        ("argument", lambda tensors, metadata: metadata.update(layer="{}")),
        ("down", lambda tensors, metadata: tensors.pop("down")),
        ("down", lambda tensors, metadata: tensors.update(down=tensors["down"][:3].clone())),
        ("up_bias", lambda tensors, metadata: tensors.update(up_bias=torch.zeros(4, 95))),
    ],
)
def test_a_mismatched_file_is_refused_with_its_cause(tmp_path, cause, change):
    random_layer().save(tmp_path / "layer")
    rewrite(tmp_path / "layer", change)
    with pytest.raises(ValueError, match=f"{tmp_path}/layer: .*{cause}"):
        CpuExperts.load(tmp_path / "layer")


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "layer"
    path.write_text("old")

    def check():
        layer = random_layer()
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (layer.nbytes // 2, resource.RLIM_INFINITY))
        with pytest.raises(OSError, match="layer"):
            layer.save(path)

    run_in_child(check)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


def test_a_saved_tuning_serves_only_layers_like_its_own():
    one, two = CpuPool(1), CpuPool(2)
    tuning.save_tuning(random_layer(pool=one), Tiling(m_block=7))
    tuning.save_tuning(random_layer("int4", pool=one), Tiling(k_block=64))
    assert random_layer(experts=2, pool=one).tiling == Tiling(m_block=7)
    assert random_layer("int4", pool=one).resolved_tiling.k_block == 64
    assert random_layer(pool=one, tiling=Tiling()).tiling == Tiling()
    assert random_layer(pool=two).tiling == random_layer(hidden=64, pool=one).tiling == Tiling()


def write_table(content):
    tuning.table_path().parent.mkdir(parents=True)
    tuning.table_path().write_bytes(content)


def test_a_version_1_table_opens_even_after_a_windows_editor():
    table = {"version": 1, "tilings": {"scalar int8 H=128 I=96 threads=1": {"m_block": 9}}}
    write_table(codecs.BOM_UTF8 + json.dumps(table, indent=1).replace("\n", "\r\n").encode())
    assert random_layer(isa="scalar", pool=CpuPool(1)).tiling == Tiling(m_block=9)


@pytest.mark.parametrize("content", [b"", b"[]", b'{"version": 2, "tilings": {}}'])
def test_an_unreadable_table_is_reported_and_kept(content):
    write_table(content)
    with pytest.warns(UserWarning, match="tuning table"):
        layer = random_layer()
    assert layer.tiling == Tiling()
    with pytest.raises(ValueError, match="tuning table"):
        tuning.save_tuning(layer, Tiling(m_block=7))
    assert tuning.table_path().read_bytes() == content
