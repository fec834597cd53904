import dataclasses
import hashlib
import json

import ml_dtypes
import numpy as np
import pytest

from moekit.golden import registry, store
from moekit.golden.case import Case
from moekit.golden.compare import EXACT, assert_close
from moekit.golden.loader import load, to_torch

TENSORS = {
    "transposed": np.arange(6, dtype=np.int32).reshape(2, 3).T,
    "bf16": np.array([1.5, np.nan], ml_dtypes.bfloat16),
    "e8m0": np.array([0.25], ml_dtypes.float8_e8m0fnu),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 4), np.float16),
}
CASE = Case("sample", 7, lambda rng, size: TENSORS, {"size": 3})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_files_are_raw_little_endian_and_read_back(tmp_path):
    store.write_case(CASE, tmp_path)
    files = contents(tmp_path)
    assert files["bf16.bin"][:2] == b"\xc0\x3f"
    assert files["transposed.bin"][:8] == b"\0\0\0\0\3\0\0\0"
    entry = json.loads(files["manifest.json"])["tensors"]["transposed"]
    assert (entry["dtype"], entry["shape"]) == ("int32", [3, 2])
    golden = store.read_case(tmp_path)
    assert (golden.seed, golden.params) == (7, {"size": 3})
    for name, tensor in TENSORS.items():
        assert_close(golden[name], tensor, EXACT)
        assert_close(to_torch(golden[name]), tensor, EXACT)


def test_writing_replaces_only_its_own_files(tmp_path):
    (tmp_path / "device_output.bin").write_bytes(b"mine")
    store.write_case(CASE, tmp_path)
    store.write_case(Case("sample", 7, lambda rng: {"scalar": np.array(1.0)}), tmp_path)
    assert set(contents(tmp_path)) == {"device_output.bin", "manifest.json", "scalar.bin"}
    assert store.read_case(tmp_path)["scalar"] == 1


def test_a_users_file_is_neither_overwritten_nor_removed(tmp_path):
    (tmp_path / "bf16.bin").write_bytes(b"mine")
    with pytest.raises(ValueError, match=r"bf16\.bin is not part of a golden case"):
        store.write_case(CASE, tmp_path)
    assert contents(tmp_path) == {"bf16.bin": b"mine"}
    store.write_case(CASE, folder := tmp_path / "case")
    (folder / "bf16.bin").write_bytes(b"mine")
    store.write_case(Case("sample", 7, lambda rng: {"scalar": np.array(1.0)}), folder)
    assert contents(folder)["bf16.bin"] == b"mine"


def test_a_writer_killed_before_its_manifest_can_be_run_again(tmp_path):
    store.write_case(CASE, tmp_path)
    (tmp_path / "manifest.json").unlink()
    store.write_case(CASE, tmp_path)
    assert store.read_case(tmp_path).seed == 7


def test_a_failed_write_leaves_the_earlier_case(tmp_path):
    store.write_case(CASE, tmp_path)
    before = contents(tmp_path)
    half_good = {"scalar": np.array(1.0), "swapped": np.ones(2, ">f4")}
    with pytest.raises(ValueError, match="little-endian"):
        store.write_case(dataclasses.replace(CASE, build=lambda rng, size: half_good), tmp_path)
    assert contents(tmp_path) == before


def test_another_programs_manifest_is_kept(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(ValueError, match="not a golden manifest"):
        store.write_case(CASE, tmp_path)
    assert contents(tmp_path) == {"manifest.json": b"{}"}


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("bf16.bin", b"abc", "has 3 bytes"),
        ("bf16.bin", b"abcd", "checksum"),
        ("manifest.json", b'{"format_version": 2}', "version 2"),
        ("manifest.json", b'{"format_version": 1}', "not a golden manifest"),
        ("manifest.json", b'{"format_version": "1"}', "version '1'"),
        ("manifest.json", b'{"format_version": 1, "tensors": {"x": {}}}', "damaged entry for x"),
        ("manifest.json", b"[", "not a golden manifest"),
    ],
)
def test_damage_is_named(tmp_path, file, content, message):
    store.write_case(CASE, tmp_path)
    (tmp_path / file).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        store.read_case(tmp_path)


@pytest.mark.parametrize("name", ["", "..", "a/b"])
def test_a_name_stays_inside_its_folder(name):
    with pytest.raises(ValueError, match="not a valid name"):
        dataclasses.replace(CASE, name=name)


def test_released_cases_keep_their_bytes():
    # Each manifest holds its files' checksums. This fails on a machine that computes other bytes.
    folders = [load("expert_layer", case).folder for case in registry.cases("expert_layer")]
    manifests = b"".join((folder / "manifest.json").read_bytes() for folder in folders[:8])
    assert hashlib.sha256(manifests).hexdigest()[:16] == "6130ba93ea28d140"
