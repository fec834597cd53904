"""Weights in e4m3, with a scale for each block of 128 by 128. Only the GPU runs this format."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

BLOCK = 128
_LARGEST = torch.finfo(torch.float8_e4m3fn).max


class Fp8Blocks(NamedTuple):
    """A matrix whose weights are `value * scale`, which format "fp8" keeps unchanged.

    Attributes:
        values: float8_e4m3fn `[rows, columns]`.
        scales: Any float type, `[ceil(rows / 128), ceil(columns / 128)]`.
    """

    values: torch.Tensor
    scales: torch.Tensor


def blocks(size: int) -> int:
    return -(-size // BLOCK)


def _in_blocks(matrix: torch.Tensor) -> torch.Tensor:
    """Pads with zeros, and gives float32 `[row blocks, 128, column blocks, 128]`."""
    rows, columns = matrix.shape
    padded = F.pad(matrix.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    return padded.reshape(blocks(rows), BLOCK, blocks(columns), BLOCK)


def _cropped(in_blocks: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return in_blocks.flatten(2).flatten(0, 1)[: shape[0], : shape[1]].contiguous()


def quantize(matrix: torch.Tensor) -> Fp8Blocks:
    """Rounds to nearest, with each block's largest weight at 448. Every device gives these bits."""
    values = _in_blocks(matrix)
    largest = values.abs().amax((1, 3), keepdim=True)
    scales = (largest * (1 / _LARGEST)).clamp_(min=torch.finfo(torch.float32).tiny)
    rounded = _cropped(values / scales, matrix.shape).to(torch.float8_e4m3fn)
    return Fp8Blocks(rounded, scales[:, 0, :, 0])


def dequantize(matrix: Fp8Blocks) -> torch.Tensor:
    scales = matrix.scales.float()[:, None, :, None]
    return _cropped(_in_blocks(matrix.values) * scales, matrix.values.shape)
