"""Tensors where they lie on disk, and the safetensors headers that say where that is."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import torch

from moekit.kernels.base import checksums

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


class CheckpointError(ValueError):
    """A checkpoint is damaged, disagrees with its configuration, or is of an unsupported kind."""


def tensor_error(path: Path, name: str, problem: str) -> CheckpointError:
    return CheckpointError(f"{path}: tensor {name} {problem}")


@dataclasses.dataclass(frozen=True)
class Stored:
    """A row-major tensor in a file.

    It is read rather than mapped, so the pages of experts that are already packed do not stay in
    the process. The safetensors library also cannot say which tensor a damaged file has lost.
    """

    path: Path
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int
    checksum: str | None = None  # The files of a packed model have them.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: int) -> "Stored":
        offset = self.offset + index * (self.nbytes // self.shape[0])
        return dataclasses.replace(self, shape=self.shape[1:], offset=offset, checksum=None)

    def read(self) -> torch.Tensor:
        data = torch.empty(self.nbytes, dtype=torch.uint8, device="cpu")
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            if file.readinto(data.numpy().data) != self.nbytes:
                raise self.error("is cut off: the file is truncated")
        if self.checksum is not None and self.checksum != checksums.checksum(data):
            raise self.error("is damaged: it does not match its checksum")
        return data.view(self.dtype).view(self.shape)

    def error(self, problem: str) -> CheckpointError:
        return tensor_error(self.path, self.name, problem)

    def expect(self, *shapes: tuple[int, ...]) -> None:
        if self.shape not in shapes:
            wanted = " or ".join(str(list(shape)) for shape in shapes)
            raise self.error(f"has shape {list(self.shape)}, expected {wanted}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content


def header_bytes(path: Path) -> bytes:
    """The JSON text that a safetensors file begins with, or nothing if it has no such length."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return file.read(length) if length <= _MAX_HEADER_BYTES else b""


def read_header(path: Path, *, verify: bool = False) -> dict[str, Stored]:
    """The tensors of one safetensors file, all of which are there in full.

    With `verify`, the file must have checksums, and each tensor is checked when it is read.
    """
    text, size = header_bytes(path), path.stat().st_size
    try:
        header = json.loads(text)
    except ValueError:
        header = None
    if not isinstance(header, dict):
        raise CheckpointError(f"{path} is not a safetensors file, or is truncated in its header")
    metadata = header.pop("__metadata__", None)
    tensors = {name: _entry(path, name, entry, 8 + len(text)) for name, entry in header.items()}
    if verify:
        sums = checksums.recorded_in(metadata)
        tensors = {
            name: dataclasses.replace(tensors[name], checksum=sums[name]) for name in tensors
        }
    if cut := [tensor for tensor in tensors.values() if tensor.offset + tensor.nbytes > size]:
        first = min(cut, key=lambda tensor: tensor.offset)
        needed = max(tensor.offset + tensor.nbytes for tensor in cut)
        raise first.error(f"is cut off: the file is truncated to {size} of {needed} bytes")
    return tensors


def _entry(path: Path, name: str, entry: Any, start: int) -> Stored:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(begin), int(end)]}:
            if dtype not in _DTYPES:
                raise tensor_error(path, name, f"has the unsupported type {dtype}")
            if all(isinstance(number, int) and number >= 0 for number in (begin, *shape)):
                tensor = Stored(path, name, _DTYPES[dtype], tuple(shape), start + begin)
                if tensor.nbytes == end - begin:
                    return tensor
    raise tensor_error(path, name, f"has a damaged header entry: {entry}")


def shard_of_tensor(folder: Path) -> dict[str, str]:
    index = folder / INDEX_FILE
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(file, str) for file in shards.values()):
        raise CheckpointError(f"{index} has no valid weight_map")
    return shards


def read_folder(folder: Path) -> dict[str, Stored]:
    """The tensors of a checkpoint, sharded or not. As in transformers, the single file wins."""
    if (folder / SINGLE_FILE).is_file():
        return read_header(folder / SINGLE_FILE)
    if not (folder / INDEX_FILE).is_file():
        problem = f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}"
        if older := min(folder.glob("pytorch_model*.bin*"), default=None):
            problem += f"; {older.name} is an older layout: save it again with transformers"
        if (folder / "experts-00000.safetensors").is_file():
            problem = f"{folder} is a packed model that has lost its moekit.json: pack it again"
        raise CheckpointError(problem)
    headers: dict[str, dict[str, Stored]] = {}
    tensors = {}
    for name, shard in shard_of_tensor(folder).items():
        path = folder / shard
        if shard not in headers:
            if not path.is_file():
                raise tensor_error(path, name, "cannot be read: the file is missing")
            headers[shard] = read_header(path)
        if name not in headers[shard]:
            raise tensor_error(path, name, f"is listed in {INDEX_FILE} but is not in the file")
        tensors[name] = headers[shard][name]
    # transformers also reads the tensors of a shard that the index does not list.
    for header in headers.values():
        tensors |= {name: tensor for name, tensor in header.items() if name not in tensors}
    return tensors
