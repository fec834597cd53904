"""A packed layer as a safetensors file, for either device. docs/cpu_moe.md describes it."""

import dataclasses
import json
import math
import struct
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors
import torch

from moekit._files import replacing
from moekit.kernels.base import checksums
from moekit.kernels.base.torch.checks import check_cpu_tensor, check_shape
from moekit.kernels.cpu_moe._spec import Spec

FORMAT_VERSION = 2  # Version 1 has no checksums.
_ALIGNMENT = 4096
_TYPE_NAMES = {torch.uint8: "U8", torch.float8_e4m3fn: "F8_E4M3", torch.float32: "F32"}


def _all_tensors(spec: Spec) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    return spec.tensors | {name: (torch.float32, (rows,)) for name, rows in spec.bias_sizes.items()}


def _header(spec: Spec, sums: dict[str, str]) -> bytes:
    layer = json.dumps(dataclasses.asdict(spec))
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "scheme": spec.scheme,
        "layer": layer,
        checksums.METADATA_KEY: json.dumps({"layer": checksums.checksum(layer.encode()), **sums}),
    }
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name in sums:
        dtype, each = _all_tensors(spec)[name]
        shape = [spec.num_experts, *each]
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _TYPE_NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % _ALIGNMENT)
    return struct.pack("<Q", len(text)) + text


def write(
    path: Path,
    spec: Spec,
    export: Callable[[str, int], torch.Tensor],
    biases: Mapping[str, torch.Tensor],
) -> None:
    """`export` gives one expert's share of one of `spec.tensors`, contiguous and on the CPU."""
    # The library's writer would need a copy of the whole layer, and aligns to only 8 bytes.
    sums = dict.fromkeys(spec.tensors, checksums.checksum(b""))
    sums |= {name: checksums.checksum(bias) for name, bias in biases.items()}
    with replacing(path) as file:
        file.write(_header(spec, sums))  # It has its final size, and is written again below.
        for name in spec.tensors:
            hasher = checksums.Hasher()
            for expert in range(spec.num_experts):
                data = export(name, expert).view(torch.uint8).numpy().data
                hasher.update(data)
                file.write(data)
            sums[name] = hasher.hexdigest()
        for bias in biases.values():
            file.write(bias.numpy().data)
        file.seek(0)
        file.write(_header(spec, sums))


def _verify(metadata: dict[str, str], tensors: dict[str, torch.Tensor]) -> None:
    recorded = checksums.recorded_in(metadata)
    parts: dict[str, bytes | torch.Tensor] = {"layer": metadata["layer"].encode(), **tensors}
    for name in parts | recorded:
        if name not in parts:
            raise ValueError(f"it is damaged: {name} is missing")
        if checksums.checksum(parts[name]) != recorded.get(name):
            raise ValueError(f"it is damaged: {name} does not match its checksum")


def _read(
    path: Path, verify: bool, make_spec: Callable[..., Spec]
) -> tuple[Spec, dict[str, torch.Tensor]]:
    with safetensors.safe_open(str(path), "pt") as file:
        metadata = file.metadata() or {}
        if not metadata.keys() >= {"format_version", "scheme", "layer"}:
            raise ValueError("it was not written by CpuExperts.save or GpuExperts.save")
        if metadata["format_version"] not in map(str, range(1, FORMAT_VERSION + 1)):
            raise ValueError(
                f"it has format version {metadata['format_version']}, and this release reads "
                f"versions 1 to {FORMAT_VERSION}; upgrade moekit"
            )
        spec = make_spec(**json.loads(metadata["layer"]))
        if metadata["scheme"] != spec.scheme:
            raise ValueError(f"its scheme {metadata['scheme']!r} is unknown; upgrade moekit")
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    expected = _all_tensors(spec)
    if not spec.tensors.keys() <= tensors.keys() <= expected.keys():
        needed = ", ".join(spec.tensors)
        raise ValueError(f"it has the tensors {sorted(tensors)}, not {needed} and biases")
    for name, tensor in tensors.items():
        dtype, shape = expected[name]
        check_cpu_tensor(name, tensor, [dtype])
        check_shape(name, tensor, (spec.num_experts, *shape))
    if verify and (metadata["format_version"] != "1" or checksums.METADATA_KEY in metadata):
        _verify(metadata, tensors)
    return spec, tensors


def read(
    path: Path, verify: bool, make_spec: Callable[..., Spec] = Spec
) -> tuple[Spec, dict[str, torch.Tensor]]:
    """The layer's description, and its tensors and biases, which are mapped rather than read."""
    path.open("rb").close()  # Python's own errors say more than the library's.
    try:
        return _read(path, verify, make_spec)
    except (safetensors.SafetensorError, ValueError, TypeError) as error:
        raise ValueError(f"cannot load {path}: {error}") from None
