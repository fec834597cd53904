"""The sizes of a model, from its headers or from its configuration alone."""

import dataclasses
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch

from moekit.kernels.checkpoints import Files, Geometry, cpu_conversion
from moekit.kernels.cpu_matmul import packed_bytes
from moekit.kernels.formats import FP8
from moekit.kernels.models._architectures import expert_layers
from moekit.kernels.models._cache_size import setting
from moekit.kernels.models._checkpoint import Checkpoint
from moekit.kernels.models._dense import is_packable
from moekit.kernels.models._linear import narrowable_linears

# A layer's format on the GPU, where None is unquantised, and on the CPU.
Formats = tuple[str | None, str]


class DenseBytes(NamedTuple):
    """Of all weights but the experts'."""

    held: int
    read: int  # For each decoded token.


@dataclasses.dataclass(frozen=True)
class Outline:
    skeleton: Any
    geometries: Sequence[Geometry]
    formats: Callable[[str | None], Sequence[Formats]]  # Each layer's, for `load_model`'s format.
    dtype: torch.dtype
    packed: bool
    dense_format: str | None = None  # That of a packed folder.

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        layers = checkpoint.layers
        return cls(
            checkpoint.skeleton,
            [layer.geometry for layer in layers],
            lambda format: [(each.gpu_format(format), each.cpu_format(format)) for each in layers],
            checkpoint.dtype,
            checkpoint.packed,
            checkpoint.packed_dense.format,
        )

    @classmethod
    def from_config(cls, files: Files, skeleton: Any, is_gguf: bool = False) -> Self:
        """Where only the headers could tell the format, the smaller one is assumed."""
        geometries, settings = expert_layers(skeleton), json.dumps(files.read_config()[1]).lower()
        has_groups = is_gguf or re.search(r'mxfp4|bits": 4\b', settings)

        def formats(format: str | None) -> list[Formats]:
            if format == "bf16":
                found: Formats = None, "bf16"
            elif has_groups:
                found = "group4", "group4"
            else:
                found = FP8 if '"fp8"' in settings else format, cpu_conversion(format)
            return [found] * len(geometries)

        return cls(skeleton, geometries, formats, skeleton.dtype, files.is_packed())

    @property
    def top_k(self) -> int:
        """The experts that a token uses in each layer."""
        routers = (module for module in self.skeleton.modules() if hasattr(module, "top_k"))
        named = setting(self.skeleton.config, "num_experts_per_tok", "top_k_experts", "moe_top_k")
        return int(named or next(routers).top_k)

    def expert_bytes(self, format: str | None, dtype: torch.dtype) -> tuple[list[int], list[int]]:
        """One expert of each layer, on the GPU and on the CPU."""
        layers = list(zip(self.geometries, self.formats(format), strict=True))
        on_gpu = [geometry.expert_nbytes(name or dtype) for geometry, (name, _) in layers]
        return on_gpu, [geometry.expert_nbytes(name) for geometry, (_, name) in layers]

    def dense_bytes(self, dense_format: str | None, dtype: torch.dtype, on_cpu: bool) -> DenseBytes:
        matrices = {name for geometry in self.geometries for name in geometry.parameters}
        matrices |= {f"{name}_bias" for name in matrices}
        dense_format = (self.dense_format or dense_format) if on_cpu else None
        # A float32 model on the CPU keeps a bf16 checkpoint's projections in bf16.
        narrows = on_cpu and dtype is torch.float32 and self.dtype is torch.bfloat16
        narrowed = set(narrowable_linears(self.skeleton) if narrows else ())
        copies: dict[object, int] = {}  # A tied weight is held once, unless it is converted.
        read = 0
        for name, parameter in self.skeleton.named_parameters(remove_duplicate=False):
            owner, _, own = name.rpartition(".")
            module = self.skeleton.get_submodule(owner)
            if name in matrices:
                continue
            if own == "weight" and dense_format and is_packable(owner, module):
                nbytes = copies[name] = packed_bytes(dense_format, *parameter.shape)
            elif own == "weight" and owner in narrowed:
                nbytes = copies[name] = parameter.numel() * torch.bfloat16.itemsize
            else:
                nbytes = copies[id(parameter)] = parameter.numel() * dtype.itemsize
            read += 0 if isinstance(module, torch.nn.Embedding) else nbytes
        return DenseBytes(sum(copies.values()), read)
