"""The memory that a model will take, and the bytes that a token reads, before it is loaded."""

import dataclasses
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import safetensors
import torch

from moekit.kernels.checkpoints import MANIFEST, CheckpointError, Files, read_json
from moekit.kernels.models._checkpoint import PathLike, find_files, open_checkpoint, read_skeleton
from moekit.kernels.models._memory_plan import Request, Sizes, fill
from moekit.kernels.models._outline import Formats, Outline

_FORMATS = ("int4", "int8", "bf16")
_DENSE_FORMATS = ("int4", "int8", None)
_REQUESTS = 8


@dataclasses.dataclass(frozen=True)
class Estimate:
    """For one way to load a model, in bytes."""

    format: str  # As `load_model` takes it, or what a packed model holds.
    dense_format: str | None
    host_bytes: int
    token_bytes: int = 0  # On the CPU, the weights that a decoded token reads,
    cache_bytes: int = 0  # and the cache that it reads at the full context.
    gpu_bytes: int = 0
    gpu_share: float = 0.0  # Of the experts, as gpu_experts="auto" places them.


def read_outline(
    name_or_dir: PathLike, gguf_file: PathLike | None = None, revision: str | None = None
) -> Outline:
    """Downloads no weights, and reads at most the headers of their files."""
    files, found_gguf = find_files(name_or_dir, gguf_file, revision)
    if not files.on_hub and (found_gguf or files.is_packed()):
        return Outline.from_checkpoint(open_checkpoint(name_or_dir, gguf_file, verify=False))
    if found_gguf and not (files.folder / "config.json").is_file():
        raise CheckpointError(
            f"{files.name} has no config.json, and {found_gguf} is not downloaded for this: "
            "name the original model, with the same gguf_file"
        )
    outline = Outline.from_config(files, read_skeleton(files), found_gguf is not None)
    return _as_packed(outline, files) if files.is_packed() and not found_gguf else outline


def _as_packed(outline: Outline, files: Files) -> Outline:
    """For a packed model on the hub. Only the header of a layer's file tells its format."""

    def format_of(name: str) -> str:
        if (files.folder / name).is_file():
            with safetensors.safe_open(files.folder / name, "pt") as file:
                metadata = file.metadata()
        else:
            metadata = huggingface_hub.parse_safetensors_file_metadata(
                files.name, name, revision=files.revision
            ).metadata
        return str(json.loads(metadata["layer"])["format"])

    manifest = read_json(files.folder / MANIFEST)
    try:
        with ThreadPoolExecutor(_REQUESTS) as requests:
            names = list(requests.map(format_of, manifest["experts"]))
        dense_format = manifest.get("packed_dense", {}).get("format")
    except Exception as error:  # The hub's client has kinds of its own.
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise CheckpointError(f"cannot read the formats of {files.name}: {cause}") from error
    if len(names) != len(outline.geometries):
        raise CheckpointError(f"{files.name}: {MANIFEST} and config.json differ in their layers")
    formats = [(None if name == "bf16" else name, name) for name in names]
    return dataclasses.replace(outline, formats=lambda _: formats, dense_format=dense_format)


def estimates(outline: Outline, context: int, device: torch.device) -> list[Estimate]:
    """One for each distinct way to load the model, from the smallest."""
    asked: dict[tuple[Formats, ...], str | None] = {}
    for format in (None,) if outline.packed else _FORMATS:
        # Four-bit groups keep their values, so two formats can mean the same.
        asked.setdefault(tuple(outline.formats(format)), format)
    return [each for f in asked.values() for each in _estimates(outline, f, context, device)]


def _estimates(
    outline: Outline, format: str | None, context: int, device: torch.device
) -> Iterator[Estimate]:
    name = format or "/".join(dict.fromkeys(cpu for _, cpu in outline.formats(format)))
    if device.type != "cpu":
        sizes = Sizes.of(outline, Request(format, None, outline.dtype, device, context=context))
        placement = fill(sizes, torch.zeros(len(sizes.experts), min(sizes.experts), device="cpu"))
        host, gpu = (sum(f(placement).values()) for f in (sizes.host_parts, sizes.gpu_parts))
        share = sum(map(len, placement)) / sum(sizes.experts)
        yield Estimate(name, None, host, gpu_bytes=gpu, gpu_share=share)
        return
    has_one = outline.dense_format or name == "bf16"
    for dense in [outline.dense_format] if has_one else _DENSE_FORMATS:
        sizes = Sizes.of(outline, Request(format, dense, torch.float32, device, context=context))
        host = sum(sizes.host_parts([[] for _ in sizes.experts]).values())
        dense_read = outline.dense_bytes(dense, torch.float32, on_cpu=True).read
        yield Estimate(
            name, dense, host, outline.top_k * sum(sizes.on_cpu) + dense_read, sizes.cache
        )
