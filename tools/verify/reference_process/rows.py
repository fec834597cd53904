"""Outputs as matrices that the comparison rule reads a chunk at a time, on their own device."""

import dataclasses

import torch
from torch import Tensor

from moekit.golden.compare import Matrix
from moekit.tools.verify.shared import tensors

# A row has jumped if its error is this large, and this far above the median row's.
_JUMP = 0.005
_JUMP_OVER_MEDIAN = 8
_MEDIAN_ROWS = 1 << 22


def matrix(values: Tensor, correction: Tensor | None = None) -> Matrix:
    """`values`, plus `correction` if there is one."""
    flat = tensors.as_rows(values)
    extra = None if correction is None else tensors.as_rows(correction)

    def read(rows: slice, columns: slice) -> Tensor:
        chunk = tensors.widened(flat[rows, columns])
        return chunk if extra is None else chunk + extra[rows, columns]

    limit = tensors.chunk_elements(values.device)
    return Matrix(tuple(values.shape), read, tensors.widened, limit)


def _distances(left: Matrix, right: Matrix, rows: slice) -> Tensor:
    difference = dataclasses.replace(left, read=lambda *at: left.read(*at) - right.read(*at))
    distances: Tensor = difference.row_rms(rows)
    return distances


def _replace_rows(base: Matrix, indices: Tensor, values: Tensor) -> Matrix:
    def read(rows: slice, columns: slice) -> Tensor:
        chunk: Tensor = base.read(rows, columns).clone()
        inside = (indices >= rows.start) & (indices < rows.stop)
        chunk[indices[inside] - rows.start] = tensors.widened(values[:, columns][inside])
        return chunk

    return dataclasses.replace(base, read=read)


def follow_jumps(
    actual: Matrix, target: Matrix, exact: Matrix, run: Tensor, floor: float
) -> tuple[Matrix, Matrix]:
    """Lets the candidate take either side in rows where rounding decided a choice, as of an expert.

    `run` is another output of the reference. Returns the target with that run's row wherever the
    candidate is nearer to it, and the run without its jumps, which would loosen every row's limit.
    """
    other, least = matrix(run), floor * exact.rms
    errors = torch.empty(exact.height, dtype=torch.float32, device=run.device)
    for rows in exact.row_chunks():
        errors[rows] = _distances(other, exact, rows) / exact.row_rms(rows).clamp(min=least)
    median = float(errors[:: 1 + len(errors) // _MEDIAN_ROWS].median())
    jumped = errors > max(_JUMP, _JUMP_OVER_MEDIAN * median)
    if not jumped.any():
        return target, other

    followed = jumped.clone()
    for rows in exact.row_chunks():
        if jumped[rows].any():
            followed[rows] &= _distances(actual, other, rows) < _distances(actual, target, rows)
    indices = followed.nonzero()[:, 0]

    def read(rows: slice, columns: slice) -> Tensor:
        return torch.where(jumped[rows, None], exact.read(rows, columns), other.read(rows, columns))

    target = _replace_rows(target, indices, tensors.as_rows(run)[indices])
    return target, dataclasses.replace(other, read=read)
