"""The Hopper kernel's arguments and its start. They need the CUDA library, but no GPU."""

import pytest
import torch

from moekit.kernels.sparse_kv._selection import NativeSelection
from moekit.kernels.sparse_kv.hopper import _launch
from moekit.kernels.sparse_kv.hopper._launch import LIBRARY

pytestmark = pytest.mark.skipif(not LIBRARY.path.exists(), reason="built without nvcc")


def test_python_and_cuda_agree_on_every_struct():
    assert LIBRARY.is_built()


def test_an_inner_struct_is_packed_as_ctypes_would():
    function, selection = LIBRARY._functions["attend"], NativeSelection(*range(1, 15))
    rest = range(15, 14 + function.fields)
    assert function.pack(bytes(selection), *rest) == bytes(function.layout(selection, *rest))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where CUDA cannot start")
def test_a_library_that_cannot_start_is_declined_with_one_warning(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    _launch._device_declines.cache_clear()
    with pytest.warns(RuntimeWarning, match="cannot run here.*driver") as caught:
        for _ in range(2):
            assert "cannot start" in _launch._device_declines(torch.device("cuda:0"))
    assert len(caught) == 1
