"""The internals of the gguf package that `_gguf_reader.py` relies on.

If one of these fails after an upgrade of gguf, that adapter must follow the change.
"""

import inspect
import os

import numpy as np
import pytest

from moekit.kernels.checkpoints import CheckpointError, Files, open_gguf

gguf = pytest.importorskip("gguf")

from moekit.kernels.checkpoints._gguf_reader import Reader  # noqa: E402


@pytest.fixture
def path(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "two.gguf", "llama")
    writer.add_tensor("tensor_a", np.arange(64, dtype=np.float32))
    writer.add_tensor("tensor_b", np.arange(64, dtype=np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "two.gguf"


def test_the_overridden_method_keeps_its_signature():
    parameters = inspect.signature(gguf.GGUFReader._build_tensors).parameters
    assert list(parameters) == ["self", "start_offs", "fields"]


def test_the_adapter_finds_the_same_tensors_as_the_library(path):
    def described(reader):
        return [(t.name, t.tensor_type, t.data_offset, t.data.tolist()) for t in reader.tensors]

    assert [tensor.name for tensor in Reader(path).tensors] == ["tensor_a", "tensor_b"]
    assert described(Reader(path)) == described(gguf.GGUFReader(path))


def test_a_truncated_tensor_is_named(path):
    os.truncate(path, path.stat().st_size - 2)
    with pytest.raises(CheckpointError, match="tensor tensor_b is cut off"):
        Reader(path)


def test_a_tensor_of_an_unknown_type_is_named(path):
    content = bytearray(path.read_bytes())
    # The name is followed by the number of axes (4 bytes), the one length (8 bytes) and the type.
    content[content.index(b"tensor_b") + len(b"tensor_b") + 12] = 250
    path.write_bytes(content)
    with pytest.raises(CheckpointError, match="tensor tensor_b has the unknown type 250"):
        Reader(path)


def test_a_name_that_is_stored_twice_is_refused(path):
    """The library checks this only among the tensors of one call, and the adapter passes one."""
    path.write_bytes(path.read_bytes().replace(b"tensor_b", b"tensor_a"))
    with pytest.raises(CheckpointError, match="tensor tensor_a is stored twice"):
        open_gguf(Files.find(str(path.parent), None), path.name)
