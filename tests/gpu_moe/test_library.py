"""The argument structs, and a library that cannot run. They need the CUDA library, but no GPU."""

import ctypes
import struct

import pytest
import torch
from torch._subclasses import FakeTensorMode

from moekit.kernels.base.cuda.library import Library, fields
from moekit.kernels.gpu_moe import _backends, _routing
from moekit.kernels.gpu_moe.cuda import _library
from moekit.kernels.gpu_moe.cuda._library import LIBRARY

pytestmark = pytest.mark.skipif(not LIBRARY.path.exists(), reason="built without nvcc")
POINTERS, INTS = "expert_ids table scratch", "id_bytes slots top_k experts"


def test_python_and_cuda_agree_on_every_struct():
    assert LIBRARY.is_built()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (fields("table expert_ids scratch", ints=INTS), "'expert_ids pointer of 8 at 0' in C"),
        (fields(POINTERS, int64s=INTS), "'id_bytes int of 8 at 24' in Python"),
        (fields(POINTERS, floats=INTS), "'id_bytes float of 4 at 24' in Python"),
        (fields(POINTERS, ints="id_bytes slots top_k"), "'experts int of 4 at 36' in C"),
        (fields(POINTERS, ints=f"{INTS} more"), "'40 bytes' in C"),
        ([("expert_ids", ctypes.c_int64)], "'expert_ids int of 8 at 0' in Python"),
    ],
    ids=["order", "size", "type", "missing", "extra", "pointer"],
)
def test_a_struct_that_differs_is_refused_at_load(members, message):
    with pytest.raises(RuntimeError, match=f"must be rebuilt: dispatch has .*{message}"):
        Library(LIBRARY.path, dispatch=members).is_built()


def test_a_function_that_the_library_lacks_is_refused_at_load():
    with pytest.raises(RuntimeError, match="must be rebuilt: newer is missing"):
        Library(LIBRARY.path, newer=fields("x")).is_built()


def test_a_missing_or_misspelt_argument_is_refused():
    arguments = dict.fromkeys(POINTERS.split(), 0) | {"id_bytes": 4, "slots": 0, "top_k": 1}
    with pytest.raises(TypeError, match="dispatch takes 7 arguments"):
        LIBRARY.call("dispatch", 0, **arguments)
    with pytest.raises(KeyError, match="experts"):
        LIBRARY.call("dispatch", 0, **arguments, exports=1)


def test_arguments_arrive_where_ctypes_would_put_them(monkeypatch):
    received = []
    function = LIBRARY._functions["decode"]._replace(native=lambda call, *_: received.append(call))
    monkeypatch.setitem(LIBRARY._functions, "decode", function)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    arguments = {name: i for i, (name, _) in enumerate(LIBRARY.structs["decode"][::-1], 1)}
    LIBRARY.call("decode", 0, **arguments)
    assert received == [bytes(function.layout(**arguments))]
    with pytest.raises(struct.error):  # ctypes would wrap it round.
        LIBRARY.call("decode", 0, **arguments | {"tokens": 2**31})


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where CUDA cannot start")
def test_a_library_that_cannot_start_gives_way_to_triton_with_one_warning():
    with FakeTensorMode():
        gate_up, down = (
            torch.empty(16, 64, width, device="cuda:0", dtype=torch.bfloat16) for width in (64, 32)
        )
    _library._capability.cache_clear()
    with pytest.warns(RuntimeWarning, match="libgpu_moe.so cannot run here.*driver") as caught:
        for tokens in (1, 64):
            assert _backends.choose(None, gate_up, down, torch.empty(tokens, 2), False) == "triton"
        assert not _routing._is_native(down)
    assert len(caught) == 1


def test_a_file_that_cannot_be_loaded_is_declined(tmp_path):
    (tmp_path / "libop.so").write_text("not a library")
    with pytest.warns(RuntimeWarning, match="libop.so cannot run here"):
        assert "cannot start" in Library(tmp_path / "libop.so").declines(lambda: None)
