"""Writes a packed model, holding one layer at a time."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import safetensors.torch
import torch

from moekit.kernels.checkpoints._files import MANIFEST, SMALL_FILES, Files
from moekit.kernels.checkpoints._packed import FORMAT, VERSION
from moekit.kernels.cpu_moe import CpuExperts

_DENSE_SHARD_BYTES = 1 << 30


def check_destination(destination: Path) -> None:
    if destination.exists() and not (destination.is_dir() and not any(destination.iterdir())):
        raise FileExistsError(f"{destination} already exists and is not an empty folder")
    if os.path.ismount(destination.resolve()):  # The final rename would fail, after all the work.
        raise OSError(f"{destination} is a mount point: name a new folder inside it")


def write_packed(
    destination: Path,
    source: Files,
    layers: Iterable[CpuExperts],
    dense: Iterable[tuple[str, torch.Tensor]],
) -> list[str]:
    """Returns each layer's format. `destination` appears whole or not at all."""
    formats: list[str] = []
    experts: list[str] = []
    with _appearing_whole(destination) as folder:
        _copy_small_files(source, folder)
        for layer in layers:
            formats.append(layer.format)
            experts.append(f"experts-{len(experts):05}.safetensors")
            layer.save(folder / experts[-1])
            del layer  # Or it would outlive the packing of the next.
        shards = [_write_shard(shard, folder, index) for index, shard in enumerate(_shards(dense))]
        manifest = {"format": FORMAT, "version": VERSION, "dense": shards, "experts": experts}
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    return formats


def _copy_small_files(source: Files, folder: Path) -> None:
    for path in {path for pattern in SMALL_FILES for path in source.folder.glob(pattern)}:
        if path.is_file() and not path.name.endswith(".index.json"):
            shutil.copyfile(path, folder / path.name)
    (folder / "config.json").write_text(json.dumps(source.read_config()[0], indent=2) + "\n")


def _write_shard(shard: dict[str, torch.Tensor], folder: Path, index: int) -> str:
    path = folder / f"dense-{index:05}.safetensors"
    try:
        safetensors.torch.save_file(shard, path, {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    shutil.copymode(folder / "config.json", path)  # safetensors ignores the umask.
    return path.name


def _shards(dense: Iterable[tuple[str, torch.Tensor]]) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    for name, tensor in dense:
        shard[name] = tensor
        if sum(held.nbytes for held in shard.values()) >= _DENSE_SHARD_BYTES:
            yield shard
            shard.clear()
    if shard:
        yield shard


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
