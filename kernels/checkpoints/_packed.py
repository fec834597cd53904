"""A packed model: a folder of safetensors files, and the manifest that lists them.

moekit.json                  {"format": "moekit-model", "version": 1, "dense": [], "experts": []}
dense-NNNNN.safetensors      all but the experts' matrices, under the checkpoint's names
experts-NNNNN.safetensors    one `CpuExperts.save` file for each expert layer, in the model's order
config.json, tokenizer ...   as in the checkpoint
"""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from moekit.kernels.checkpoints._files import MANIFEST, Files
from moekit.kernels.checkpoints._layers import Geometry, Layer, Triple
from moekit.kernels.checkpoints._stored import CheckpointError, read_header, read_json
from moekit.kernels.checkpoints._weights import Weight
from moekit.kernels.cpu_moe import CpuExperts, CpuPool

FORMAT = "moekit-model"
VERSION = 1
_COPIED_SHARE = 0.8


@dataclasses.dataclass
class _PackedLayer(Layer):
    path: Path
    mmap: bool | None

    def read(self, experts: Sequence[int]) -> Iterator[Triple]:
        return map(self._open(None, mmap=True).dequantize, experts)

    def pack(self, experts: Sequence[int], format: str | None, pool: CpuPool | None) -> CpuExperts:
        layer = self._open(pool, self.mmap)
        if format not in (None, layer.format) and (layer.format != "group4" or format == "bf16"):
            raise CheckpointError(
                f"{self.path} is packed as {layer.format} and is never quantised again: leave out "
                f"format={format!r}, or pack the original checkpoint in that format"
            )
        return layer

    def _open(self, pool: CpuPool | None, mmap: bool | None) -> CpuExperts:
        try:
            layer = CpuExperts.load(self.path, pool=pool, mmap=mmap)
        except ValueError as error:
            raise CheckpointError(str(error)) from None
        geometry = self.geometry
        found = layer.num_experts, layer.hidden_size, layer.intermediate_size, layer.activation
        wanted = geometry.num_experts, geometry.hidden_size, geometry.intermediate_size
        if found != (*wanted, geometry.gating.activation):
            raise CheckpointError(
                f"{self.path} has (experts, hidden size, intermediate size, activation) {found}, "
                f"but config.json gives {geometry.name} {(*wanted, geometry.gating.activation)}"
            )
        return layer


class PackedFolder:
    """Reads the manifest and every header, for a model with `layers` expert layers."""

    def __init__(self, files: Files, layers: int) -> None:
        self.path = files.folder / MANIFEST
        dense, self._experts = _listed_files(files, layers)
        tensors = (tensor for path in dense for tensor in read_header(path).values())
        self.dense = {tensor.name: Weight(tensor) for tensor in tensors}
        # Each layer alone might fit as a copy, and leave no memory for paging in the last ones.
        size = sum(path.stat().st_size for path in self._experts)
        self._mmap = size > _COPIED_SHARE * psutil.virtual_memory().available or None

    def layer(self, index: int, geometry: Geometry, biases: Sequence[Weight]) -> Layer:
        return _PackedLayer(geometry, biases, self._experts[index], self._mmap)


def _listed_files(files: Files, layers: int) -> tuple[list[Path], list[Path]]:
    """The files of dense weights, and each expert layer's file."""
    path = files.folder / MANIFEST
    manifest = read_json(path)
    if manifest.get("format") != FORMAT:
        raise CheckpointError(f"{path} is not the manifest of a packed model")
    if manifest.get("version") != VERSION:
        raise CheckpointError(
            f"{path} has format version {manifest.get('version')}, and this moekit reads version "
            f"{VERSION}: upgrade moekit"
        )
    dense, experts = (_file_names(path, manifest.get(key)) for key in ("dense", "experts"))
    if len(experts) != layers:
        raise CheckpointError(
            f"{path} lists {len(experts)} expert layers; config.json has {layers}"
        )
    files.fetch(dense + experts)
    for name in dense + experts:
        if not (files.folder / name).is_file():
            raise CheckpointError(f"{files.folder / name} is listed in {MANIFEST} but is missing")
    for name in experts:
        read_header(files.folder / name)  # Damage shows now, not after the earlier layers load.
    return [files.folder / name for name in dense], [files.folder / name for name in experts]


def _file_names(manifest: Path, names: object) -> list[str]:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise CheckpointError(f"{manifest} is damaged: dense and experts must list file names")
    return names
