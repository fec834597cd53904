"""A case on disk: one raw little-endian `.bin` file per tensor, and `manifest.json`."""

import contextlib
import dataclasses
import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from moekit import _files
from moekit.golden.arrays import Array, to_dtype
from moekit.golden.case import Case, check_name

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


@dataclasses.dataclass(frozen=True)
class Golden:
    """A case read back from `folder`. `golden["x"]` is the tensor in `x.bin`."""

    folder: Path
    seed: int
    params: dict[str, Any]
    tensors: dict[str, Array]

    def __getitem__(self, name: str) -> Array:
        return self.tensors[name]


def write_case(case: Case, folder: Path) -> None:
    """Writes `case` into `folder`, replacing an earlier case's files and touching no others.

    All files are finished before the first is renamed into place, so a failure while building or
    writing leaves the folder as it was. Checksums expose a writer that died between two renames.
    """
    tensors = case.tensors()
    for name in tensors:
        check_name(name)
    entries = {name: _entry(tensor) for name, tensor in tensors.items()}
    manifest = {
        "format_version": FORMAT_VERSION,
        "case": case.name,
        "seed": case.seed,
        "params": dict(case.params),
        "tensors": entries,
    }
    earlier = (earlier_manifest(folder) or {}).get("tensors", {})
    for name in sorted(entries.keys() - earlier.keys()):
        path = folder / f"{name}.bin"
        if path.exists() and not _holds(path, entries[name]):
            raise ValueError(f"{path} is not part of a golden case, and would be overwritten")
    folder.mkdir(parents=True, exist_ok=True)
    contents = {f"{name}.bin": _bytes(tensor).data for name, tensor in tensors.items()}
    # The stack ends in reverse order, so the manifest is renamed last.
    with contextlib.ExitStack() as stack:
        text = json.dumps(manifest, indent=1, sort_keys=True) + "\n"
        for name, content in {MANIFEST: memoryview(text.encode()), **contents}.items():
            file = stack.enter_context(_files.replacing(folder / name))
            file.write(content)
            file.flush()
    for name in earlier.keys() - entries.keys():
        if _holds(path := folder / f"{name}.bin", earlier[name]):  # Or the user has changed it.
            path.unlink()


def read_case(folder: Path) -> Golden:
    """Reads what `write_case` wrote. Raises ValueError if a file does not match the manifest."""
    manifest = _read_manifest(folder)
    tensors = {}
    for name, entry in manifest["tensors"].items():
        path = folder / f"{name}.bin"
        tensors[name] = read_tensor(path, entry["dtype"], tuple(entry["shape"]))
        if hashlib.sha256(_bytes(tensors[name]).data).hexdigest() != entry["sha256"]:
            raise ValueError(f"{path} does not match the checksum in {MANIFEST}")
    return Golden(folder, manifest["seed"], manifest["params"], tensors)


def read_tensor(path: Path, dtype: Any, shape: tuple[int, ...]) -> Array:
    """Reads one raw file, such as a device's output. Raises ValueError if its size is wrong."""
    element = to_dtype(dtype)
    size, needed = path.stat().st_size, int(np.prod(shape)) * element.itemsize
    if size != needed:
        raise ValueError(f"{path} has {size} bytes, but {element.name} {list(shape)} has {needed}")
    return np.fromfile(path, np.uint8).view(element).reshape(shape)


def _bytes(tensor: Array) -> Array:
    if sys.byteorder != "little" or not tensor.dtype.isnative:
        raise ValueError("golden tensors must be little-endian")
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)


def _entry(tensor: Array) -> dict[str, Any]:
    checksum = hashlib.sha256(_bytes(tensor).data).hexdigest()
    return {"dtype": tensor.dtype.name, "shape": list(tensor.shape), "sha256": checksum}


def _holds(path: Path, entry: dict[str, Any]) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return bool(hashlib.file_digest(file, "sha256").hexdigest() == entry["sha256"])


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        version = manifest["format_version"]
        entries = manifest["tensors"] if version == FORMAT_VERSION else {}
        names = list(entries.keys())
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{path} is not a golden manifest") from None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version!r}; this moekit reads {FORMAT_VERSION}"
        )
    for name in names:
        check_name(name)
        match entries[name]:
            case {"dtype": str(), "shape": list(shape), "sha256": str()}:
                if all(type(size) is int for size in shape):
                    continue
        raise ValueError(f"{path} has a damaged entry for {name}: {entries[name]}")
    return manifest


def earlier_manifest(folder: Path) -> dict[str, Any] | None:
    """The manifest of the case in `folder`, if it has one. Raises if it is another program's."""
    return _read_manifest(folder) if (folder / MANIFEST).exists() else None
