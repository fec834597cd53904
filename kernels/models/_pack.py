"""`pack_model`."""

from collections.abc import Iterator
from pathlib import Path

import torch
from transformers.utils.logging import tqdm

from moekit.kernels.checkpoints import CheckpointError, check_destination, write_packed
from moekit.kernels.cpu_moe import CpuExperts, CpuPool
from moekit.kernels.models._checkpoint import PathLike, check_format, open_checkpoint


def pack_model(
    name_or_dir: PathLike,
    destination: PathLike,
    format: str | None = None,
    *,
    gguf_file: PathLike | None = None,
    pool: CpuPool | None = None,
    revision: str | None = None,
) -> list[str]:
    """Writes a folder that `load_model` opens without quantising, and returns each layer's format.

    `destination` must be new or empty. The other arguments are as in `load_model`.
    """
    check_format(format)
    check_destination(destination := Path(destination).expanduser())  # Before any download.
    checkpoint = open_checkpoint(name_or_dir, gguf_file, revision)
    if checkpoint.packed:
        raise CheckpointError(f"{checkpoint.files.name} is already packed")

    def layers() -> Iterator[CpuExperts]:
        for layer in tqdm(checkpoint.layers, desc="Packing experts", unit="layer"):
            yield layer.pack(range(layer.geometry.num_experts), format, pool)

    def dense() -> Iterator[tuple[str, torch.Tensor]]:
        for name in tqdm(checkpoint.dense, desc="Copying other weights"):
            yield name, checkpoint.read_dense(name)

    return write_packed(destination, checkpoint.files, layers(), dense())
