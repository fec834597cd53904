"""A packed model: a folder of safetensors files, and the manifest that lists them.

moekit.json                  the format, its version, the lists of files and their checksums
dense-NNNNN.safetensors      all but the experts' matrices, under the checkpoint's names
experts-NNNNN.safetensors    one `CpuExperts.save` file for each expert layer, in the model's order
config.json, tokenizer ...   as in the checkpoint, but that config.json names moekit's quantizer

Version 2 may hold packed dense layers: see _packed_dense.py.
"""

import dataclasses
import functools
import json
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch

from moekit import _files
from moekit._machine import available_memory
from moekit.kernels.base import checksums
from moekit.kernels.checkpoints._files import MANIFEST, Files
from moekit.kernels.checkpoints._layers import Geometry, Layer, Triple
from moekit.kernels.checkpoints._packed_dense import PackedDense
from moekit.kernels.checkpoints._stored import CheckpointError, header_bytes, read_header, read_json
from moekit.kernels.checkpoints._weights import Weight
from moekit.kernels.cpu_moe import CpuExperts, CpuPool, Spec, layer_file
from moekit.kernels.formats import FP8, layer_formats
from moekit.kernels.formats.group4 import MATRIX_TYPES
from moekit.kernels.gpu_experts import GpuExperts

FIRST_DENSE_FILE = "dense-00000.safetensors"
# transformers only warns of a quantizer that it does not know. It then looks for this file, which
# does not exist, so that its error says what to do. The quantizer puts a real name in its place.
_FOR_TRANSFORMERS = {
    "quantization_config": {"quant_method": "moekit"},
    "transformers_weights": "import moekit to open this model.safetensors",
}
_FORMAT = "moekit-model"
_VERSION = 2  # Version 1 has no checksums.
_COPIED_SHARE = 0.8
_DENSE_SHARD_BYTES = 1 << 30
_Experts = TypeVar("_Experts")


@dataclasses.dataclass
class _PackedLayer(Layer):
    path: Path
    mmap: bool | None
    verify: bool

    def read(self, experts: Sequence[int]) -> Iterator[Triple]:
        return map(self._open(CpuExperts.load, mmap=True).dequantize, experts)

    def pack(self, experts: Sequence[int], format: str | None, pool: CpuPool | None) -> CpuExperts:
        self._check_format(format)
        # A mapped layer takes no memory for the experts that it never runs.
        is_whole = self.mmap or len(experts) == self.geometry.num_experts
        chosen = None if is_whole else experts
        return self._open(CpuExperts.load, pool=pool, mmap=self.mmap, expert_map=chosen)

    def pack_for_gpu(
        self, experts: Sequence[int], format: str | None, pool: CpuPool | None, device: torch.device
    ) -> GpuExperts:
        if format == FP8:
            self._check_format(format)
        return self._open(GpuExperts.load, device=device, expert_map=experts)

    def cpu_format(self, format: str | None) -> str:
        return self._spec.format

    def gpu_format(self, format: str | None) -> str | None:
        return None if "bf16" in (format, self._spec.format) else self._spec.format

    @functools.cached_property
    def _spec(self) -> Spec:
        try:
            spec, _ = layer_file.read(self.path, verify=False)
        except ValueError as error:
            raise CheckpointError(str(error)) from None
        geometry = self.geometry
        found = spec.num_experts, spec.hidden_size, spec.intermediate_size, spec.activation
        wanted = geometry.num_experts, geometry.hidden_size, geometry.intermediate_size
        if found != (*wanted, geometry.gating.activation):
            raise CheckpointError(
                f"{self.path} has (experts, hidden size, intermediate size, activation) {found}, "
                f"but config.json gives {geometry.name} {(*wanted, geometry.gating.activation)}"
            )
        return spec

    def _check_format(self, format: str | None) -> None:
        # The group formats are what their checkpoints become under any format but bf16.
        same = (format,) if format == "bf16" else (format, *MATRIX_TYPES)
        if format is not None and not all(
            part in same for part in layer_formats(self._spec.format)
        ):
            remedy = "load" if format == FP8 else "pack"
            raise CheckpointError(
                f"{self.path} is packed as {self._spec.format} and is never quantised again: leave "
                f"out format={format!r}, or {remedy} the original checkpoint in that format"
            )

    def _open(self, load: Callable[..., _Experts], **options: Any) -> _Experts:
        _ = self._spec  # This checks the file against the model.
        try:
            return load(self.path, verify=self.verify, **options)
        except ValueError as error:
            raise CheckpointError(str(error)) from None


class PackedFolder:
    """Reads the manifest and every header, for a model with `layers` expert layers.

    With `verify`, the headers are checked against the manifest now, and weights as they are read.
    """

    def __init__(self, files: Files, layers: int, *, verify: bool = True) -> None:
        self.path = path = files.folder / MANIFEST
        manifest = read_json(path)
        if manifest.get("format") != _FORMAT:
            raise CheckpointError(f"{path} is not the manifest of a packed model")
        if manifest.get("version") not in range(1, _VERSION + 1):
            raise CheckpointError(
                f"{path} has format version {manifest.get('version')!r}, and this moekit reads "
                f"versions 1 to {_VERSION}: upgrade moekit"
            )
        self._verify = verify
        verify = verify and (manifest["version"] > 1 or "checksum" in manifest)
        if verify and manifest.get("checksum") != _manifest_checksum(manifest):
            raise CheckpointError(f"{path} is damaged: it does not match its own checksum")
        dense, experts = (_file_names(path, manifest.get(key)) for key in ("dense", "experts"))
        if len(experts) != layers:
            raise CheckpointError(
                f"{path} lists {len(experts)} expert layers; config.json has {layers}"
            )
        files.fetch(dense + experts)
        for file in (files.folder / name for name in dense + experts):
            if not file.is_file():
                raise CheckpointError(f"{file} is listed in {MANIFEST} but is missing")
        if verify:
            _verify_files(files.folder, manifest["files"])
        self._experts = [files.folder / name for name in experts]
        for file in self._experts:
            read_header(file)  # Damage shows now, not after the earlier layers load.
        headers = (read_header(files.folder / name, verify=verify) for name in dense)
        tensors = (tensor for header in headers for tensor in header.values())
        self.dense = {tensor.name: Weight(tensor) for tensor in tensors}
        # The checkpoint's tensors that the model had no place for when it was packed.
        self.left_out: list[str] = manifest.get("left_out", [])
        self.packed_dense = PackedDense.read(path, manifest, self.dense)
        # Each layer alone might fit as a copy, and leave no memory for paging in the last ones.
        size = sum(file.stat().st_size for file in self._experts)
        self._mmap = size > _COPIED_SHARE * available_memory() or None

    def layer(self, index: int, geometry: Geometry, biases: Sequence[Weight]) -> Layer:
        return _PackedLayer(geometry, biases, self._experts[index], self._mmap, self._verify)


def _file_names(manifest: Path, names: object) -> list[str]:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise CheckpointError(f"{manifest} is damaged: dense and experts must list file names")
    return names


def _manifest_checksum(manifest: Mapping[str, Any]) -> str:
    """Of the content and not the text, so that git or an editor may change the line endings."""
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return checksums.checksum(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def _file_checksum(path: Path) -> str:
    """A header stands for its whole file, because it holds the checksums of the tensors."""
    is_weights = path.suffix == ".safetensors"
    return checksums.checksum(header_bytes(path) if is_weights else path.read_bytes())


def _verify_files(folder: Path, recorded: Mapping[str, str]) -> None:
    names = [name for name in recorded if (folder / name).is_file()]
    found = {name: _file_checksum(folder / name) for name in names}
    changed = [name for name in recorded if found.get(name) != recorded[name]]
    for name in changed:
        if name in found and name.endswith(".safetensors"):
            read_header(folder / name)  # It says more about a truncated file.
            twin = next((other for other in recorded if recorded[other] == found[name]), None)
            cause = (
                f"holds what was packed as {twin}" if twin else "is damaged, or from another pack"
            )
            raise CheckpointError(f"{folder / name} {cause}: it does not match {MANIFEST}")
    if changed:  # People do edit a configuration or a chat template, so this is no error.
        warnings.warn(
            f"{folder}: edited, damaged or missing since packing: {', '.join(changed)}",
            stacklevel=2,
        )


def write_packed(
    destination: Path,
    source: Files,
    layers: Iterable[CpuExperts],
    dense: Iterable[tuple[str, torch.Tensor]],
    extra: Mapping[str, Any] | None = None,
) -> list[str]:
    """Returns each layer's format. `destination` appears whole or not at all.

    `extra` holds further entries of the manifest, which are read once all the weights are written.
    """
    experts: dict[str, str] = {}  # Each file's format.
    with _files.new_folder(destination, last=MANIFEST) as folder:
        source.copy_small_files(folder)
        config = source.read_config()[0] | _FOR_TRANSFORMERS
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        for layer in layers:
            layer.save(path := folder / f"experts-{len(experts):05}.safetensors")
            experts[path.name] = layer.format
            del layer  # Or it would outlive the packing of the next.
        shards = [_write_shard(shard, folder, index) for index, shard in enumerate(_shards(dense))]
        manifest = {"format": _FORMAT, "version": _VERSION, "dense": shards, "experts": [*experts]}
        manifest |= json.loads(json.dumps(dict(extra or {})))  # As a reader will see them.
        manifest["files"] = {path.name: _file_checksum(path) for path in sorted(folder.iterdir())}
        manifest["checksum"] = _manifest_checksum(manifest)
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    return list(experts.values())


def _write_shard(shard: dict[str, torch.Tensor], folder: Path, index: int) -> str:
    path = folder / f"dense-{index:05}.safetensors"
    sums = json.dumps({name: checksums.checksum(tensor) for name, tensor in shard.items()})
    try:
        # One entry, because the library writes several in a random order.
        safetensors.torch.save_file(shard, path, {checksums.METADATA_KEY: sums})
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
