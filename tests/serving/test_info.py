"""`moekit info` for models on the hub, which a local folder stands in for."""

import shutil
import types

import huggingface_hub
import pytest
import safetensors
import torch

from moekit.kernels.checkpoints import CheckpointError, _files
from moekit.kernels.models import estimates, read_outline
from tests.serving import chatty

CPU = torch.device("cpu")


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """It gets the packed model's small files, and a download of any other fails the test."""
    weights = shutil.ignore_patterns("*.safetensors")
    folder = shutil.copytree(chatty.packed(), tmp_path / "commit", ignore=weights)

    def download(name, revision, patterns):
        assert patterns == _files.SMALL_FILES
        return folder

    def header(name, file, revision):
        assert (name, revision) == ("someone/packed", "commit")
        with safetensors.safe_open(chatty.packed() / file, "pt") as opened:
            return types.SimpleNamespace(metadata=opened.metadata())

    monkeypatch.setattr(_files, "_download", download)
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", header)
    return folder


def test_a_packed_model_gets_the_estimate_of_its_local_copy(snapshot):
    shutil.copy(chatty.packed() / "experts-00001.safetensors", snapshot)  # Downloaded earlier.
    (found,) = estimates(read_outline("someone/packed"), 100, CPU)
    assert [found] == estimates(read_outline(chatty.packed()), 100, CPU)
    assert (found.format, found.dense_format) == ("int4", "int8")


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        ("{}", "'experts' is missing"),
        ('{"experts": ["gone"]}', "gone"),
        ('{"experts": []}', "differ in their layers"),
    ],
)
def test_a_damaged_manifest_is_named(snapshot, manifest, cause):
    (snapshot / "moekit.json").write_text(manifest)
    with pytest.raises(CheckpointError, match=f"someone/packed.*{cause}"):
        read_outline("someone/packed")


def test_a_gguf_is_not_downloaded_for_its_configuration(snapshot):
    (snapshot / "config.json").unlink()
    with pytest.raises(CheckpointError, match="name the original model"):
        read_outline("someone/packed", "model.gguf")
