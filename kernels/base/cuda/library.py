"""Loads a CUDA library and calls it on torch's current stream. runtime.cuh is the other side."""

import ctypes
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

Fields = list[tuple[str, Any]]
_KINDS = {ctypes.c_void_p: "pointer", ctypes.c_float: "float"}


def fields(pointers: str = "", int64s: str = "", ints: str = "", floats: str = "") -> Fields:
    """Declares a struct's fields by their names, in this order of types."""
    types = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int32, ctypes.c_float
    groups = zip((pointers, int64s, ints, floats), types, strict=True)
    return [(name, kind) for names, kind in groups for name in names.split()]


class Library:
    """A library that may not have been built, with the argument struct of each function."""

    def __init__(self, path: Path, **structs: Fields) -> None:
        self.path, self.structs = path, structs

    def is_built(self) -> bool:
        return bool(self._functions)

    def call(self, name: str, device: int, /, **arguments: Any) -> Any:
        """Takes every field by name, with a tensor or None for a pointer. Returns the struct."""
        function, struct, pointers, count = self._functions[name]
        if len(arguments) != count:
            raise TypeError(f"{name} takes {count} arguments, got {', '.join(arguments)}")
        for pointer in pointers:
            if (tensor := arguments[pointer]) is not None:
                arguments[pointer] = tensor.data_ptr()
        call = struct(**arguments)
        if error := function(call, device, torch._C._cuda_getCurrentRawStream(device)):
            raise RuntimeError(f"moekit's CUDA {name} failed: {error.decode()}")
        return call

    @functools.cached_property
    def _functions(self) -> dict[str, tuple[Any, Any, list[str], int]]:
        if not self.path.exists():
            return {}
        library, functions = ctypes.CDLL(str(self.path)), {}
        for name, members in self.structs.items():
            # Without `__slots__`, ctypes would take a misspelt field as a new attribute.
            struct = type(name, (ctypes.Structure,), {"_fields_": members, "__slots__": ()})
            self._check_layout(library, name, struct)
            function = library[f"moekit_{name}"]
            function.argtypes = ctypes.POINTER(struct), ctypes.c_int, ctypes.c_void_p
            function.restype = ctypes.c_char_p
            pointers = [member for member, kind in members if kind is ctypes.c_void_p]
            functions[name] = function, struct, pointers, len(members)
        return functions

    def _check_layout(self, library: ctypes.CDLL, name: str, struct: Any) -> None:
        stale = f"{self.path} does not match moekit's Python and must be rebuilt: {name}"
        if not (describe := getattr(library, f"moekit_{name}_layout", None)):
            raise RuntimeError(f"{stale} is missing")
        describe.restype = ctypes.c_char_p
        names, size, *places = describe().decode().split("; ")
        native = [*map(" ".join, zip(names.split(", "), places, strict=True)), f"{size} bytes"]
        declared = [*_describe(struct), f"{ctypes.sizeof(struct)} bytes"]
        for theirs, ours in zip(native, declared, strict=True):
            if theirs != ours:
                raise RuntimeError(f"{stale} has {theirs!r} in C++ and {ours!r} in Python")


def _describe(struct: Any, prefix: str = "", start: int = 0) -> Iterator[str]:
    """Each field as `layout_of` in runtime.cuh describes it, after its name."""
    for name, kind in struct._fields_:
        offset = start + getattr(struct, name).offset
        if issubclass(kind, ctypes.Structure):
            yield from _describe(kind, f"{prefix}{name}.", offset)
        else:
            yield f"{prefix}{name} {_KINDS.get(kind, 'int')} of {ctypes.sizeof(kind)} at {offset}"
