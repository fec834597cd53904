"""Finds a large output's worst rows on its own device, for the comparison rule to judge.

The rule runs in NumPy on one core, which for a GPU-sized output would be most of a run.
"""

import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from moekit.golden.compare import Comparison, Tolerance, compare, measure
from moekit.tools.verify.shared import tensors

_LARGE = 1 << 18
_CHUNK_ELEMENTS = 1 << 22


def _chunks(*matrices: Tensor) -> Iterator[list[Tensor]]:
    step = max(1, _CHUNK_ELEMENTS // matrices[0].shape[1])
    for start in range(0, len(matrices[0]), step):
        yield [tensors.widened(matrix[start : start + step]) for matrix in matrices]


def _rms(chunk: Tensor) -> Tensor:
    return chunk.abs().nan_to_num(0.0, 0.0).square().mean(dim=1).sqrt()


def distances(left: Tensor, right: Tensor) -> Tensor:
    """The RMS difference of each row. NaN and infinity count as zero."""
    return torch.cat([_rms(ours - theirs) for ours, theirs in _chunks(left, right)])


def _row_rms(matrix: Tensor) -> Tensor:
    return torch.cat([_rms(chunk) for [chunk] in _chunks(matrix)])


def sizes(matrix: Tensor, floor: float) -> Tensor:
    rms = _row_rms(matrix)
    return rms.clamp(min=floor * _rms(rms[None]))


def _worst(actual: Tensor, target: Tensor, floor: float) -> tuple[Tensor, Tensor, float] | None:
    """The rows with the worst errors, and the floor that gives them their sizes in the whole."""
    if target.numel() < _LARGE:
        return None
    actual, target = tensors.as_rows(actual), tensors.as_rows(target)
    rms, size = _row_rms(target), sizes(target, floor)
    by_row, by_element, start = [], [], 0
    for ours, theirs in _chunks(actual, target):
        error, own = (ours - theirs).abs(), size[start : start + len(ours)]
        by_row.append(_rms(error) / own)
        by_element.append((error / (theirs.abs() + own[:, None])).amax(dim=1))
        start += len(ours)
    row_errors, element_errors = torch.cat(by_row), torch.cat(by_element)
    # With the largest row, the few are about as large as the whole, or larger.
    picks = torch.stack([row_errors.argmax(), element_errors.argmax(), rms.argmax()]).unique()
    scaled_floor = floor * float(_rms(rms[None]) / _rms(rms[None, picks]))
    if not (element_errors.isfinite().all() and row_errors.isfinite().all()):
        return None
    if not math.isfinite(scaled_floor) or scaled_floor == 0:
        return None
    # A lower floor is only stricter.
    return tensors.widened(actual[picks]), target[picks], min(scaled_floor, 1.0)


def compare_worst(actual: Tensor, target: Tensor, tolerance: Tolerance) -> Comparison:
    """The verdict of `compare`, whatever the two types. Only a failure has true indices."""
    if worst := _worst(actual, target, tolerance.floor):
        few, theirs, floor = worst
        comparison = compare(
            few, theirs, dataclasses.replace(tolerance, floor=floor), dtype=few.dtype
        )
        if comparison:
            return comparison
    return compare(actual, target, tolerance, dtype=actual.dtype)


def measure_worst(actual: Tensor, target: Tensor, floor: float) -> Comparison:
    actual, target, floor = _worst(actual, target, floor) or (actual, target, floor)
    return measure(actual, target, floor=floor)
