"""A layer's description, and its tensors under the names that files give them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from moekit._machine import require_memory
from moekit.kernels.cpu_moe import Spec
from moekit.kernels.formats import FP8
from moekit.kernels.formats.fp8 import BLOCK, blocks
from moekit.kernels.gpu_experts._weights import Matrix, Weights


@dataclasses.dataclass(frozen=True)
class Fp8Spec(Spec):
    def _formats(self) -> tuple[str, str]:
        return FP8, FP8

    @property
    def scheme(self) -> str:
        return "e4m3-rowmajor-block128"

    @property
    def tensors(self) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        shapes = self.matrix_shapes
        sizes = {"gate_up": (len(shapes) - 1, *shapes["up"]), "down": (1, *shapes["down"])}
        values, scales = {}, {}
        for name, (parts, rows, columns) in sizes.items():
            values[name] = torch.float8_e4m3fn, (parts * rows, blocks(columns) * BLOCK)
            scales[f"{name}_scales"] = torch.float32, (parts, blocks(rows), blocks(columns))
        return {**values, **scales}


def make_spec(format: str, *sizes: Any, **fields: Any) -> Spec:
    return (Fp8Spec if format == FP8 else Spec)(format, *sizes, **fields)


def weight_nbytes(spec: Spec) -> int:
    sizes = (dtype.itemsize * math.prod(shape) for dtype, shape in spec.tensors.values())
    return spec.num_experts * sum(sizes)


def expert_nbytes(
    format: str, hidden_size: int, intermediate_size: int, activation: str = "silu"
) -> int:
    """The memory that one expert takes, without its biases."""
    return weight_nbytes(make_spec(format, 1, hidden_size, intermediate_size, activation))


def allocate(spec: Spec, device: torch.device) -> dict[str, Tensor]:
    """Zeroed tensors for all but the biases."""
    require_memory(weight_nbytes(spec), "a layer of packed experts", device)
    with torch.inference_mode(False):
        return {
            name: torch.zeros(spec.num_experts, *shape, dtype=dtype, device=device)
            for name, (dtype, shape) in spec.tensors.items()
        }


def join_biases(
    spec: Spec, biases: Mapping[str, Tensor], device: torch.device
) -> dict[str, Tensor]:
    """Puts the gate's bias and the up projection's side by side. A missing one is zero."""
    *inward, down = spec.bias_sizes
    joined = {down: biases[down]} if down in biases else {}
    if given := [biases[name] for name in inward if name in biases]:
        zeros = torch.zeros_like(given[0])
        joined["gate_up_bias"] = torch.cat([biases.get(name, zeros) for name in inward], 1)
    return {name: bias.to(device, copy=True) for name, bias in joined.items()}


def split_biases(spec: Spec, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undoes `join_biases`, on the CPU."""
    *inward, down = spec.bias_sizes
    biases: dict[str, Tensor] = {}
    if "gate_up_bias" in tensors:
        biases.update(zip(inward, tensors["gate_up_bias"].chunk(len(inward), 1), strict=True))
    if down in tensors:
        biases[down] = tensors[down]
    return {name: bias.to("cpu", copy=True).contiguous() for name, bias in biases.items()}


def as_weights(spec: Spec, tensors: Mapping[str, Tensor | None]) -> Weights:
    shapes = spec.matrix_shapes
    sizes = {"gate_up": (*shapes["up"], len(shapes) - 1), "down": (*shapes["down"], 1)}
    matrices = []
    for name, (format, table, scale_type) in zip(sizes, spec.encodings, strict=True):
        data, scales, bias = (tensors.get(name + end) for end in ("", "_scales", "_bias"))
        assert data is not None
        matrices.append(
            Matrix(format, *sizes[name], data, scales, table, getattr(torch, scale_type), bias)
        )
    return Weights(matrices[0], matrices[1], spec.activation)
