"""`pack_model`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.utils.logging import tqdm

from moekit.kernels.checkpoints import (
    CheckpointError,
    PackedDenseWriter,
    check_destination,
    warn_of_growth,
    write_packed,
)
from moekit.kernels.cpu_moe import CpuExperts, CpuPool
from moekit.kernels.models._checkpoint import PathLike, check_format, open_checkpoint
from moekit.kernels.models._dense import (
    check_dense_format,
    choose_dense_format,
    dense_layers,
    pack_weight,
    replaced_weights,
)


def pack_model(
    name_or_dir: PathLike,
    destination: PathLike,
    format: str | None = None,
    *,
    dense_format: str | None = None,
    gguf_file: PathLike | None = None,
    pool: CpuPool | None = None,
    revision: str | None = None,
) -> list[str]:
    """Writes a folder that `load_model` opens without quantising, and returns each layer's format.

    `destination` must be new or empty. The other arguments are as in `load_model`.
    """
    check_format(format)
    check_dense_format(dense_format)
    check_destination(destination := Path(destination).expanduser())  # Before any download.
    checkpoint = open_checkpoint(name_or_dir, gguf_file, revision)
    if checkpoint.packed:
        raise CheckpointError(f"{checkpoint.files.name} is already packed")
    warn_of_growth(checkpoint.layers, format)
    choose_dense_format(checkpoint, dense_format)
    writer = PackedDenseWriter(dense_format, calibrated=False) if dense_format else None

    def layers() -> Iterator[CpuExperts]:
        for layer in tqdm(checkpoint.layers, desc="Packing experts", unit="layer"):
            yield layer.pack(range(layer.geometry.num_experts), format, pool)

    def dense() -> Iterator[tuple[str, torch.Tensor]]:
        packed, replaced = set(dense_layers(checkpoint).values()), replaced_weights(checkpoint)
        for name in tqdm(checkpoint.dense, desc="Writing other weights"):
            if writer and name in packed:
                yield writer.tensor(name, pack_weight(checkpoint, name, writer.format, pool))
            if not (writer and name in replaced):
                yield name, checkpoint.read_dense(name)

    extra: dict[str, Any] = {"left_out": checkpoint.unused} if checkpoint.unused else {}
    extra |= writer.manifest if writer else {}
    return write_packed(destination, checkpoint.files, layers(), dense(), extra)
