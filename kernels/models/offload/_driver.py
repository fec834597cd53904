"""The few calls of CUDA's driver that torch does not wrap."""

import ctypes
import functools

_POINTER, _WORD = ctypes.c_void_p, ctypes.c_uint32
_ARGUMENTS = {
    # After a refusal, the runtime's function would leave an error for torch's next call to find.
    "cuMemHostRegister_v2": (_POINTER, ctypes.c_size_t, _WORD),
    "cuMemHostUnregister": (_POINTER,),
    "cuStreamWriteValue32_v2": (_POINTER, _POINTER, _WORD, _WORD),
    "cuStreamWaitValue32_v2": (_POINTER, _POINTER, _WORD, _WORD),
}


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libcuda.so.1")
    for name, types in _ARGUMENTS.items():
        getattr(library, name).argtypes = types
    return library


def call(name: str, *arguments: int) -> None:
    if status := getattr(_library(), name)(*arguments):
        reason = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(reason))
        raise RuntimeError(f"{name}: {(reason.value or b'unknown error').decode()}")
