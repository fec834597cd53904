"""Warns of quantised experts that take more memory once loaded than in their checkpoint."""

import collections
import math
import warnings
from collections.abc import Iterator, Sequence

import torch

from moekit._machine import size
from moekit.kernels.checkpoints._layers import Layer, StreamedLayer, cpu_conversion
from moekit.kernels.checkpoints._weights import Weight
from moekit.kernels.cpu_matmul import packed_bytes
from moekit.kernels.formats import FP8, WEIGHT_FORMATS

_Target = str | torch.dtype


def warn_of_growth(
    layers: Sequence[Layer],
    format: str | None,
    placement: Sequence[Sequence[int]] = (),
    dtype: torch.dtype = torch.bfloat16,
) -> None:
    """Warns once for each format that weights grow into.

    `placement` has each layer's GPU experts, which become `dtype` unless they are quantised there.
    """
    if format == "bf16":  # Whoever asks for that expects it.
        return
    growing: dict[_Target, list[Weight]] = collections.defaultdict(list)
    for layer, on_gpu in zip(layers, placement or [()] * len(layers), strict=True):
        if isinstance(layer, StreamedLayer):
            for weight, target in _conversions(layer, format, on_gpu, dtype):
                if weight.quantised and 8 * weight.nbytes < _bits(target) * math.prod(weight.shape):
                    growing[target].append(weight)
    for target, weights in growing.items():
        before = sum(weight.nbytes for weight in weights)
        after = sum(_nbytes(target, *weight.shape) for weight in weights)
        encodings = " or ".join(sorted({weight.encoding for weight in weights}))
        warnings.warn(
            f"{len(weights)} expert matrices in {encodings} cannot run as stored and become "
            f"{str(target).removeprefix('torch.')}, growing from {size(before)} to {size(after)}",
            stacklevel=4,
        )


def _conversions(
    layer: StreamedLayer, format: str | None, on_gpu: Sequence[int], dtype: torch.dtype
) -> Iterator[tuple[Weight, _Target]]:
    """Each weight that does not keep its four-bit groups, and what it becomes."""
    on_cpu = sorted(set(range(len(layer.experts))) - set(on_gpu))
    schemes, converted = layer.schemes(format), cpu_conversion(format)
    on_device = converted if any(schemes) else layer.gpu_format(format) or dtype
    for experts, target in (on_cpu, converted), (on_gpu, on_device):
        for scheme, weights in zip(schemes, layer.weights(experts), strict=True):
            if scheme is None:
                yield from ((weight, target) for weight in weights)


def _bits(target: _Target) -> int:
    if isinstance(target, torch.dtype):
        return 8 * target.itemsize
    return 8 if target == FP8 else WEIGHT_FORMATS[target].bits


def _nbytes(target: _Target, rows: int, columns: int) -> int:
    if isinstance(target, str) and target != FP8:
        return packed_bytes(target, rows, columns)
    return rows * columns * _bits(target) // 8
