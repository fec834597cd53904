"""A packed layer as a safetensors file. docs/cpu_moe.md describes it."""

import dataclasses
import json
import struct
from pathlib import Path

import safetensors
import torch

from moekit._files import replacing
from moekit._machine import available_memory
from moekit.kernels.base import checksums
from moekit.kernels.base.cpu import CpuPool
from moekit.kernels.base.torch.checks import (
    check_cpu_tensor,
    check_shape,
)
from moekit.kernels.cpu_moe._packing import Packed
from moekit.kernels.cpu_moe._spec import Spec

FORMAT_VERSION = 2  # Version 1 has no checksums.
_MATRICES = ("gate_up", "down")
_ALIGNMENT = 4096


def _header(packed: Packed, sums: dict[str, str]) -> bytes:
    spec = packed.spec
    layer = json.dumps(dataclasses.asdict(spec))
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "scheme": spec.scheme,
        "layer": layer,
        checksums.METADATA_KEY: json.dumps({"layer": checksums.checksum(layer.encode()), **sums}),
    }
    rows = [(name, "U8", size, 1) for name, size in zip(_MATRICES, spec.expert_bytes, strict=True)]
    rows += [(name, "F32", spec.bias_sizes[name], 4) for name in packed.biases]
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, dtype, size, item_bytes in rows:
        start, end = end, end + spec.num_experts * size * item_bytes
        shape = [spec.num_experts, size]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % _ALIGNMENT)
    return struct.pack("<Q", len(text)) + text


def save(packed: Packed, path: Path) -> None:
    # The library's writer would need a copy of the whole layer, and aligns to only 8 bytes.
    sums = dict.fromkeys(_MATRICES, checksums.checksum(b""))
    sums |= {name: checksums.checksum(bias) for name, bias in packed.biases.items()}
    with replacing(path) as file:
        file.write(_header(packed, sums))  # It has its final size, and is written again below.
        for name, size in zip(_MATRICES, packed.spec.expert_bytes, strict=True):
            buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
            hasher = checksums.Hasher()
            for expert in range(packed.spec.num_experts):
                getattr(packed.native, name).export_expert(expert, buffer.data_ptr())
                hasher.update(buffer.numpy().data)
                file.write(buffer.numpy().data)
            sums[name] = hasher.hexdigest()
        for bias in packed.biases.values():
            file.write(bias.numpy().data)
        file.seek(0)
        file.write(_header(packed, sums))


def _verify(metadata: dict[str, str], tensors: dict[str, torch.Tensor]) -> None:
    recorded = checksums.recorded_in(metadata)
    parts: dict[str, bytes | torch.Tensor] = {"layer": metadata["layer"].encode(), **tensors}
    for name in parts | recorded:
        if name not in parts:
            raise ValueError(f"it is damaged: {name} is missing")
        if checksums.checksum(parts[name]) != recorded.get(name):
            raise ValueError(f"it is damaged: {name} does not match its checksum")


def _read(path: Path, verify: bool) -> tuple[Spec, dict[str, torch.Tensor]]:
    with safetensors.safe_open(str(path), "pt") as file:
        metadata = file.metadata() or {}
        if not metadata.keys() >= {"format_version", "scheme", "layer"}:
            raise ValueError("it was not written by CpuExperts.save")
        if metadata["format_version"] not in map(str, range(1, FORMAT_VERSION + 1)):
            raise ValueError(
                f"it has format version {metadata['format_version']}, and this release reads "
                f"versions 1 to {FORMAT_VERSION}; upgrade moekit"
            )
        spec = Spec(**json.loads(metadata["layer"]))
        if metadata["scheme"] != spec.scheme:
            raise ValueError(f"its scheme {metadata['scheme']!r} is unknown; upgrade moekit")
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    sizes = dict(zip(_MATRICES, spec.expert_bytes, strict=True)) | spec.bias_sizes
    if not set(_MATRICES) <= tensors.keys() <= sizes.keys():
        raise ValueError(f"it has the tensors {sorted(tensors)}, not gate_up, down and biases")
    for name, tensor in tensors.items():
        check_cpu_tensor(name, tensor, [torch.uint8 if name in _MATRICES else torch.float32])
        check_shape(name, tensor, (spec.num_experts, sizes[name]))
    if verify and (metadata["format_version"] != "1" or checksums.METADATA_KEY in metadata):
        _verify(metadata, tensors)
    return spec, tensors


def _copy_is_faster(pool: CpuPool) -> bool:
    """A copy gets huge pages and the right nodes, where a mapping gets the page cache's."""
    try:
        has_huge_pages = (
            "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
        )
    except OSError:
        has_huge_pages = False
    return has_huge_pages or len(pool.threads_per_node) > 1


def load(path: Path, pool: CpuPool, isa: str | None, mmap: bool | None, verify: bool) -> Packed:
    path.open("rb").close()  # Python's own errors say more than the library's.
    try:
        spec, tensors = _read(path, verify)
    except (safetensors.SafetensorError, ValueError, TypeError) as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    gate_up, down = (tensors.pop(name) for name in _MATRICES)
    biases = {name: tensors[name].clone() for name in spec.bias_sizes if name in tensors}
    if mmap is None:
        fits = 2 * (gate_up.nbytes + down.nbytes) < available_memory()
        mmap = not (fits and _copy_is_faster(pool))
    if mmap:
        native = spec.allocate(pool, isa, (gate_up.data_ptr(), down.data_ptr()))
        return Packed(spec, native, pool, biases, (gate_up, down))
    native = spec.allocate(pool, isa)
    for expert in range(spec.num_experts):
        native.gate_up.import_expert(expert, gate_up[expert].data_ptr())
        native.down.import_expert(expert, down[expert].data_ptr())
    return Packed(spec, native, pool, biases)
