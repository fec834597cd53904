"""`pack_model`."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.utils.logging import tqdm

from moekit._files import check_new_folder
from moekit.kernels.checkpoints import (
    CheckpointError,
    PackedDenseWriter,
    warn_of_growth,
    write_packed,
)
from moekit.kernels.cpu_moe import CpuExperts, CpuPool
from moekit.kernels.models._checkpoint import Checkpoint, PathLike, check_format, open_checkpoint
from moekit.kernels.models._dense import (
    check_dense_format,
    choose_dense_format,
    dense_layers,
    pack_weight,
    replaced_weights,
)
from moekit.kernels.models._from_gguf import has_tokenizer, with_tokenizer
from moekit.kernels.models.calibration import Calibration, calibrate, read_text


def pack_model(
    name_or_dir: PathLike,
    destination: PathLike,
    format: str | None = None,
    *,
    adapter: PathLike | None = None,
    dense_format: str | None = None,
    calibration_text: PathLike | None = None,
    calibration_tokens: int | None = None,
    gguf_file: PathLike | None = None,
    pool: CpuPool | None = None,
    revision: str | None = None,
) -> list[str]:
    """Writes a folder that `load_model` opens without quantising, and returns each layer's format.

    `destination` must be new or empty. With `calibration_text`, a UTF-8 file, whatever becomes int4
    is rounded to suit its inputs on `calibration_tokens` tokens of that text (8192 by default). The
    other arguments are as in `load_model`.
    """
    check_format(format)
    check_dense_format(dense_format)
    if calibration_text is None and calibration_tokens is not None:
        raise ValueError("calibration_tokens needs calibration_text")
    if calibration_text is not None and "int4" not in (format, dense_format):
        raise ValueError(
            "calibration only changes int4 weights: set format or dense_format to int4"
        )
    check_new_folder(destination := Path(destination).expanduser())  # Before any download.
    text = None if calibration_text is None else read_text(Path(calibration_text))
    checkpoint = open_checkpoint(name_or_dir, gguf_file, revision, adapter=adapter)
    _check_source(checkpoint, format, dense_format, calibrating=text is not None)
    if checkpoint.gguf_metadata and not has_tokenizer(checkpoint.files):
        files = with_tokenizer(checkpoint.files, checkpoint.gguf_metadata)
        checkpoint = dataclasses.replace(checkpoint, files=files)
    with contextlib.ExitStack() as stack:
        calibration = None
        if text is not None:
            sample = text.sample(checkpoint.files.folder, calibration_tokens)
            run = calibrate(checkpoint, sample, format, dense_format, pool, destination)
            calibration = stack.enter_context(run)
        return _write(checkpoint, destination, format, dense_format, pool, calibration)


def _check_source(
    checkpoint: Checkpoint, format: str | None, dense_format: str | None, calibrating: bool
) -> None:
    if checkpoint.packed:
        raise CheckpointError(f"{checkpoint.files.name} is already packed")
    warn_of_growth(checkpoint.layers, format)
    choose_dense_format(checkpoint, dense_format, calibrating)


def _write(
    checkpoint: Checkpoint,
    destination: Path,
    format: str | None,
    dense_format: str | None,
    pool: CpuPool | None,
    calibration: Calibration | None,
) -> list[str]:
    calibrated = calibration is not None and dense_format == "int4"
    writer = PackedDenseWriter(dense_format, calibrated) if dense_format else None

    def layers() -> Iterator[CpuExperts]:
        for layer in tqdm(checkpoint.layers, desc="Packing experts", unit="layer"):
            packed = layer.pack(range(layer.geometry.num_experts), format, pool)
            if calibration:
                calibration.apply(layer, packed)
            yield packed
            del packed  # Or it would outlive the packing of the next.

    def dense() -> Iterator[tuple[str, torch.Tensor]]:
        modules = {source: name for name, source in dense_layers(checkpoint).items()}
        replaced = replaced_weights(checkpoint)
        for name in tqdm(checkpoint.dense, desc="Writing other weights"):
            if writer and name in modules:
                matrix = calibration.dense(modules[name], pool) if calibration else None
                matrix = matrix or pack_weight(checkpoint, name, writer.format, pool)
                yield writer.tensor(name, matrix)
            if not (writer and name in replaced):
                yield name, checkpoint.read_dense(name)

    extra: dict[str, Any] = {"left_out": checkpoint.unused} if checkpoint.unused else {}
    extra |= {"calibration": calibration.record} if calibration else {}
    extra |= writer.manifest if writer else {}
    return write_packed(destination, checkpoint.files, layers(), dense(), extra)
