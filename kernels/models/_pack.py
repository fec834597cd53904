"""Writes a packed model, holding one layer at a time."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from transformers.utils.logging import tqdm

from moekit.kernels.cpu_moe import CpuPool
from moekit.kernels.models import _packed
from moekit.kernels.models._checkpoint import Checkpoint, pop_quantisation
from moekit.kernels.models._files import SMALL_FILES
from moekit.kernels.models._stored import CheckpointError, read_json

_DENSE_SHARD_BYTES = 1 << 30


def check_destination(destination: Path) -> None:
    if destination.exists() and not (destination.is_dir() and not any(destination.iterdir())):
        raise FileExistsError(f"{destination} already exists and is not an empty folder")
    if os.path.ismount(destination.resolve()):  # The final rename would fail, after all the work.
        raise OSError(f"{destination} is a mount point: name a new folder inside it")


def pack(
    checkpoint: Checkpoint, destination: Path, format: str | None, pool: CpuPool | None = None
) -> list[str]:
    """Returns the format that each layer got. `destination` appears whole or not at all."""
    if checkpoint.packed:
        raise CheckpointError(f"{checkpoint.files.name} is already packed")
    formats, experts = [], []
    with _appearing_whole(destination) as folder:
        _copy_small_files(checkpoint.files.folder, folder)
        for index, layer in enumerate(
            tqdm(checkpoint.layers, desc="Packing experts", unit="layer")
        ):
            packed = layer.pack(range(layer.geometry.num_experts), format, pool)
            formats.append(packed.format)
            experts.append(f"experts-{index:05}.safetensors")
            packed.save(folder / experts[-1])
            del packed  # Or it would outlive the packing of the next.
        _packed.write_manifest(folder, _write_dense(checkpoint, folder), experts)
    return formats


def _copy_small_files(source: Path, folder: Path) -> None:
    for path in {path for pattern in SMALL_FILES for path in source.glob(pattern)}:
        if path.is_file() and not path.name.endswith(".index.json"):
            shutil.copyfile(path, folder / path.name)
    settings = read_json(source / "config.json")
    pop_quantisation(settings)
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")


def _write_dense(checkpoint: Checkpoint, folder: Path) -> list[str]:
    names: list[str] = []
    shard: dict[str, torch.Tensor] = {}
    for count, name in enumerate(tqdm(checkpoint.dense, desc="Copying other weights"), 1):
        shard[name] = checkpoint.read_dense(name)
        full = sum(tensor.nbytes for tensor in shard.values()) >= _DENSE_SHARD_BYTES
        if full or count == len(checkpoint.dense):
            names.append(f"dense-{len(names):05}.safetensors")
            try:
                safetensors.torch.save_file(shard, folder / names[-1], {"format": "pt"})
            except safetensors.SafetensorError as error:
                raise OSError(f"cannot write {folder / names[-1]}: {error}") from None
            shutil.copymode(folder / "config.json", folder / names[-1])  # It ignores the umask.
            shard.clear()
    return names


@contextlib.contextmanager
def _appearing_whole(destination: Path) -> Iterator[Path]:
    check_destination(destination)
    destination = destination.resolve()
    folder = destination.with_name(f".{destination.name}.{uuid.uuid4().hex[:8]}.partial")
    folder.mkdir(parents=True)
    try:
        yield folder
        for path in (*folder.iterdir(), folder):
            _flush(path)
        os.rename(folder, destination)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    _flush(destination.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
