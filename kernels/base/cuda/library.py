"""Loads a CUDA library and calls it on torch's current stream. runtime.cuh is the other side."""

import ctypes
import functools
import operator
import struct
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

Fields = list[tuple[str, Any]]
_KINDS = {ctypes.c_void_p: "pointer", ctypes.c_float: "float"}


def fields(pointers: str = "", int64s: str = "", ints: str = "", floats: str = "") -> Fields:
    """Declares a struct's fields by their names, in this order of types."""
    types = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int32, ctypes.c_float
    groups = zip((pointers, int64s, ints, floats), types, strict=True)
    return [(name, kind) for names, kind in groups for name in names.split()]


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class CudaError(RuntimeError):
    """A function of a library reported an error."""


class _Function(NamedTuple):
    native: Any
    in_order: Callable[[dict[str, Any]], tuple[Any, ...]]
    pack: Callable[..., bytes]
    fields: int
    layout: Any


class Library:
    """A library that may not have been built, with the argument struct of each function."""

    def __init__(self, path: Path, **structs: Fields) -> None:
        self.path, self.structs = path, structs

    def is_built(self) -> bool:
        return bool(self._functions)

    def declines(self, probe: Callable[[], object]) -> str | None:
        """Why the library cannot run on a GPU, or None. `probe` loads one of its kernels there.

        A library that was built and cannot run also gets a warning, so keep the answer.
        """
        try:
            if not self.is_built():
                return "was not built: install moekit where nvcc is present"
            probe()
        except (OSError, CudaError) as error:
            warnings.warn(
                f"{self.path.name} cannot run here, so slower kernels take its place ({error}). "
                "Update the driver, or rebuild moekit with an nvcc that suits the driver and GPU.",
                RuntimeWarning,
                stacklevel=1,
            )
            return f"cannot start: {error}"
        return None

    def call(self, name: str, device: int, /, **arguments: Any) -> None:
        """Takes every field by name: an address for a pointer, and bytes for an inner struct."""
        native, in_order, pack, count, _ = self._functions[name]
        if len(arguments) != count:
            raise TypeError(f"{name} takes {count} arguments, got {', '.join(arguments)}")
        # Small layers wait for the host, and filling a ctypes struct takes several times as long.
        packed = pack(*in_order(arguments))
        if error := native(packed, device, torch._C._cuda_getCurrentRawStream(device)):
            raise CudaError(f"moekit's CUDA {name} failed: {error.decode()}")

    def query(self, name: str, device: int, /, **arguments: int) -> Any:
        """Calls a function that launches nothing, and returns the struct that it has filled in."""
        function = self._functions[name]
        answer = function.layout(**arguments)
        if error := function.native(ctypes.byref(answer), device, None):
            raise CudaError(f"moekit's CUDA {name} failed: {error.decode()}")
        return answer

    @functools.cached_property
    def _functions(self) -> dict[str, _Function]:
        if not self.path.exists():
            return {}
        library, functions = ctypes.CDLL(str(self.path)), {}
        for name, members in self.structs.items():
            # Without `__slots__`, ctypes would take a misspelt field as a new attribute.
            layout = type(name, (ctypes.Structure,), {"_fields_": members, "__slots__": ()})
            self._check_layout(library, name, layout)
            native = library[f"moekit_{name}"]
            native.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p
            native.restype = ctypes.c_char_p
            in_order = operator.itemgetter(*(member for member, _ in members))
            functions[name] = _Function(native, in_order, _packer(layout), len(members), layout)
        return functions

    def _check_layout(self, library: ctypes.CDLL, name: str, layout: Any) -> None:
        stale = f"{self.path} does not match moekit's Python and must be rebuilt: {name}"
        if not (describe := getattr(library, f"moekit_{name}_layout", None)):
            raise RuntimeError(f"{stale} is missing")
        describe.restype = ctypes.c_char_p
        names, size, *places = describe().decode().split("; ")
        native = [*map(" ".join, zip(names.split(", "), places, strict=True)), f"{size} bytes"]
        declared = [*_describe(layout), f"{ctypes.sizeof(layout)} bytes"]
        for theirs, ours in zip(native, declared, strict=True):
            if theirs != ours:
                raise RuntimeError(f"{stale} has {theirs!r} in C++ and {ours!r} in Python")


def _packer(layout: Any) -> Callable[..., bytes]:
    """Returns the function that puts each field's value at its offset in `layout`."""
    format = ""
    for name, kind in layout._fields_:
        field = getattr(layout, name)
        format += "x" * (field.offset - struct.calcsize(format))
        format += f"{field.size}s" if issubclass(kind, ctypes.Structure) else kind._type_
    return struct.Struct(format + "x" * (ctypes.sizeof(layout) - struct.calcsize(format))).pack


def _describe(layout: Any, prefix: str = "", start: int = 0) -> Iterator[str]:
    """Each field as `layout_of` in runtime.cuh describes it, after its name."""
    for name, kind in layout._fields_:
        offset = start + getattr(layout, name).offset
        if issubclass(kind, ctypes.Structure):
            yield from _describe(kind, f"{prefix}{name}.", offset)
        else:
            yield f"{prefix}{name} {_KINDS.get(kind, 'int')} of {ctypes.sizeof(kind)} at {offset}"
