"""Rounds a matrix to int4 so that its products with real inputs err least: GPTQ's method.

With H the inputs' second moment, a row whose weights err by e costs e H e^T. Write H = U D U^T,
with U unit upper triangular. If column k is rounded after `sum(e[j] * U[j, k] for j < k)` is added
to it, entry k of `e U` is just that one rounding's error, and the cost falls from the trace of H
to the trace of D. All of it happens in the rotated space of formats/codebook.h.

torch does the large products, on any device. feedback.cc rounds 64 columns at a time on the CPU.
"""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from moekit.kernels._native import cpu_matmul as _native
from moekit.kernels.base.cpu import CpuPool
from moekit.kernels.cpu_matmul._matrix import packed_bytes

_STEP, _STRIP_ROWS, _GROUP_ROWS = 64, 32, 4
_FINE_STEPS_PER_SIGMA = 30
_CHUNK_ROWS = 4096  # Rows are independent, and a head has too many to copy at once.


def _hadamard(size: int) -> torch.Tensor:
    matrix = torch.ones(1, 1, dtype=torch.float64, device="cpu")
    while len(matrix) < size:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return matrix.div(size**0.5)


@functools.cache
def _rotation(steps: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The matrices that mix within each step, and the one that mixes the steps."""
    signs = torch.tensor(_native.ROTATION_SIGNS, dtype=torch.float64, device="cpu")
    signs = signs[torch.arange(steps * _STEP, device="cpu") % len(signs)]
    within = _hadamard(_STEP) * signs.view(steps, 1, _STEP)
    window, across = 1 << steps.bit_length() - 1, torch.eye(steps, device="cpu").double()
    for first in sorted({0, steps - window}):
        part = across[first : first + window]
        part.copy_((_hadamard(window) * signs[:window]) @ part)
    return within.float().to(device), across.float().to(device)


def _rotate_columns(matrix: torch.Tensor) -> torch.Tensor:
    """Pads and rotates each column."""
    if padding := -len(matrix) % _STEP:
        matrix = F.pad(matrix, (0, 0, 0, padding))
    within, across = _rotation(len(matrix) // _STEP, matrix.device)
    return (across @ (within @ matrix.unflatten(0, (-1, _STEP))).flatten(1)).view(matrix.shape)


def error_shares(hessian: torch.Tensor) -> torch.Tensor:
    """U, for a positive definite float32 `hessian`."""
    rotated = _rotate_columns(_rotate_columns(hessian).T)
    if len(rotated) > len(hessian):  # The padding has no inputs, and would make it singular.
        rotated.diagonal().add_(hessian.diagonal().mean() / 100)
    factor: torch.Tensor = torch.linalg.cholesky(rotated.flip(0, 1)).flip(0, 1)
    return factor / factor.diagonal()


def pack_with_feedback(
    parts: Sequence[torch.Tensor],
    shares: torch.Tensor,
    pool: CpuPool,
    sensitivities: Sequence[torch.Tensor] = (),
) -> torch.Tensor:
    """The int4 strips of one finite matrix, or of a gate and an up matrix together.

    `sensitivities` has a vector for each part: the factor by which an error in each row's product
    reaches the result. Four rows share their tables, which then suit the rows that matter most.
    Without it, each row's error counts relative to the row's own size.
    """
    columns = parts[0].shape[1]
    if shares.shape != (columns + -columns % _STEP,) * 2:
        raise ValueError(f"shares of shape {list(shares.shape)} do not fit {columns} columns")
    if sensitivities and [v.shape for v in sensitivities] != [part.shape[:1] for part in parts]:
        raise ValueError("sensitivities must have one value for each row of each part")
    shares, strips = shares.float(), []
    for first in range(0, len(parts[0]), _CHUNK_ROWS):
        chunk = slice(first, first + _CHUNK_ROWS)
        rows = _in_strip_order([part[chunk].to(shares) for part in parts])
        vectors = [vector[chunk, None].to(shares) for vector in sensitivities]
        factors = _in_strip_order(vectors).flatten() if vectors else None
        strips.append(_pack_strips(_rotate_columns(rows.T), shares, factors, pool))
    return torch.cat(strips)


def _in_strip_order(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    each = _STRIP_ROWS // len(parts)
    padded = [F.pad(part, (0, 0, 0, -len(part) % each)) for part in parts]
    return torch.stack([part.unflatten(0, (-1, each)) for part in padded], 1).flatten(0, 2)


def _pack_strips(
    values: torch.Tensor, shares: torch.Tensor, sensitivities: torch.Tensor | None, pool: CpuPool
) -> torch.Tensor:
    """`values` is rotated and transposed, and is overwritten."""
    depth, rows = values.shape
    # The fine steps are those of the uncalibrated packer. Dividing first keeps the squares finite.
    largest = values.abs().amax(0)
    values /= largest.where(largest > 0, 1)
    relative = (values.square().mean(0).sqrt() / _FINE_STEPS_PER_SIGMA).clamp(min=1 / 127)
    values /= relative
    steps = (relative * largest).cpu()
    costs = torch.ones_like(steps)
    if sensitivities is not None:
        effects = (steps.double() * sensitivities.cpu()).view(-1, _GROUP_ROWS).square()
        costs = (effects / effects.amax(1, keepdim=True)).nan_to_num(1).float()

    strips = torch.zeros(packed_bytes("int4", rows, depth), dtype=torch.uint8, device="cpu")
    for first in range(0, depth, _STEP):
        block = slice(first, first + _STEP)
        carried = shares[:first, block].T @ values[:first]  # Those values are errors by now.
        held = [t.cpu().contiguous() for t in (values[block], carried, shares[block, block], steps)]
        addresses = (tensor.data_ptr() for tensor in (*held, costs, strips))
        _native.round_with_feedback(pool.native, rows, depth, first, *addresses)
        values[block] = held[0]
    return strips
