"""The check of the argument structs' layout. It needs the CUDA library, but no GPU."""

import ctypes

import pytest

from moekit.kernels.base.cuda.library import Library, fields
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
    arguments = dict.fromkeys(POINTERS.split()) | {"id_bytes": 4, "slots": 0, "top_k": 1}
    with pytest.raises(TypeError, match="dispatch takes 7 arguments"):
        LIBRARY.call("dispatch", 0, **arguments)
    with pytest.raises(AttributeError, match="exports"):
        LIBRARY.call("dispatch", 0, **arguments, exports=1)
