"""The memory that a model will take, and the bytes that a token reads, before it is loaded."""

import dataclasses
from collections.abc import Iterator

import torch

from moekit.kernels.checkpoints import CheckpointError
from moekit.kernels.models._checkpoint import PathLike, find_files, open_checkpoint, read_skeleton
from moekit.kernels.models._memory_plan import Request, Sizes, fill
from moekit.kernels.models._outline import Outline

_FORMATS = ("int4", "int8", "bf16")
_DENSE_FORMATS = ("int4", "int8", None)


@dataclasses.dataclass(frozen=True)
class Estimate:
    """For one way to load a model, in bytes."""

    format: str
    dense_format: str | None
    host_bytes: int
    token_bytes: int = 0  # On the CPU, the weights that a decoded token reads,
    cache_bytes: int = 0  # and the cache that it reads at the full context.
    gpu_bytes: int = 0
    gpu_share: float = 0.0  # Of the experts, as gpu_experts="auto" places them.


def read_outline(
    name_or_dir: PathLike, gguf_file: PathLike | None = None, revision: str | None = None
) -> Outline:
    """Downloads no weights, and reads at most the headers of local ones."""
    files, gguf_file = find_files(name_or_dir, gguf_file, revision)
    if not files.on_hub and (gguf_file or files.is_packed()):
        checkpoint = open_checkpoint(name_or_dir, gguf_file, verify=False)
        return Outline.from_checkpoint(checkpoint)
    if files.is_packed():
        raise CheckpointError(f"{files.name} is packed, and only its files tell their format")
    return Outline.from_config(files, read_skeleton(files), gguf_file is not None)


def estimates(outline: Outline, context: int, device: torch.device) -> list[Estimate]:
    """One for each distinct way to load the model, from the smallest."""
    found = {
        (each.format, each.dense_format): each for each in _estimates(outline, context, device)
    }
    return list(found.values())


def _estimates(outline: Outline, context: int, device: torch.device) -> Iterator[Estimate]:
    on_cpu = device.type == "cpu"
    dtype = torch.float32 if on_cpu else outline.dtype
    for format in (None,) if outline.packed else _FORMATS:
        name = "/".join(dict.fromkeys(cpu for _, cpu in outline.formats(format)))
        for dense in _DENSE_FORMATS if on_cpu and format != "bf16" else (None,):
            dense = (outline.dense_format or dense) if on_cpu else None
            sizes = Sizes.of(outline, Request(format, dense, dtype, device, context=context))
            placement: list[list[int]] = [[] for _ in sizes.experts]
            if on_cpu:
                read = (
                    outline.top_k * sum(sizes.on_cpu) + outline.dense_bytes(dense, dtype, True).read
                )
                host = sum(sizes.host_parts(placement).values())
                yield Estimate(name, dense, host, read, sizes.cache)
                continue
            counts = torch.zeros(len(placement), min(sizes.experts), device="cpu")
            placement = fill(sizes, counts)
            host, gpu = (sum(f(placement).values()) for f in (sizes.host_parts, sizes.gpu_parts))
            share = sum(map(len, placement)) / sum(sizes.experts)
            yield Estimate(name, None, host, gpu_bytes=gpu, gpu_share=share)
