"""Reads safetensors, GGUF and packed folders, and writes packed ones, without transformers."""

from typing import TYPE_CHECKING

from moekit.kernels.checkpoints._files import MANIFEST, Files
from moekit.kernels.checkpoints._growth import warn_of_growth
from moekit.kernels.checkpoints._layers import (
    Gating,
    Geometry,
    Layer,
    Matrix,
    StreamedLayer,
    cpu_conversion,
    unstack,
)
from moekit.kernels.checkpoints._packed import FIRST_DENSE_FILE, PackedFolder, write_packed
from moekit.kernels.checkpoints._packed_dense import PackedDense, PackedDenseWriter
from moekit.kernels.checkpoints._stored import CheckpointError, read_header, read_json, tensor_error
from moekit.kernels.checkpoints._weights import Rearranged, Weight

if TYPE_CHECKING:
    from moekit.kernels.checkpoints._gguf import GgufFile

__all__ = [
    "FIRST_DENSE_FILE",
    "MANIFEST",
    "CheckpointError",
    "Files",
    "Gating",
    "Geometry",
    "Layer",
    "Matrix",
    "PackedDense",
    "PackedDenseWriter",
    "PackedFolder",
    "Rearranged",
    "StreamedLayer",
    "Weight",
    "cpu_conversion",
    "open_gguf",
    "read_header",
    "read_json",
    "tensor_error",
    "unstack",
    "warn_of_growth",
    "write_packed",
]


def open_gguf(files: Files, name: str) -> "GgufFile":
    """Imports the optional gguf package, so that the other kinds of file do not need it."""
    try:
        from moekit.kernels.checkpoints._gguf import GgufFile
    except ModuleNotFoundError as error:
        raise CheckpointError(f"reading {name} needs the gguf package: pip install gguf") from error
    return GgufFile(files, name)
