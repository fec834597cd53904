"""A packed model in format version 2, which every release must open. It is never made again.

expected.safetensors has the logits of transformers' eager model on the weights before packing.
version_2_dense/ has calibrated int4 dense layers and a tied head. Its expected.safetensors has the
weights that its packed layers stand for.
"""

import shutil
import warnings

import pytest
import safetensors.torch

from moekit.golden.compare import assert_close
from moekit.golden.cpu_moe import layer_tolerance
from moekit.kernels import load_model
from tests import support
from tests.models import tiny

FOLDER = support.ROOT / "tests/models/version_2"


def test_the_model_opens_with_no_warning():
    expected = safetensors.torch.load_file(FOLDER / "expected.safetensors")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model = load_model(FOLDER)
    assert_close(model(expected["tokens"]).logits, expected["logits"], layer_tolerance("int8"))


@pytest.mark.parametrize("name", ["experts-00000.safetensors", "dense-00000.safetensors"])
def test_its_checksums_are_still_checked(name, tmp_path):
    shutil.copytree(FOLDER, folder := tmp_path / "model", copy_function=shutil.copyfile)
    (folder / name).write_bytes((FOLDER / name).read_bytes()[:-16] + b"\1" * 16)
    with pytest.raises(ValueError, match=f"{name}: .*checksum"):
        load_model(folder)


def test_packed_dense_layers_open_with_no_warning():
    folder = FOLDER.with_name("version_2_dense")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model = load_model(folder)
    expected = safetensors.torch.load_file(folder / "expected.safetensors")
    assert len(expected) == 5
    for name, weight in expected.items():
        assert_close(model.get_submodule(name).matrix.dequantize(), weight, tiny.FLOAT32)
