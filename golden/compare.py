"""The one rule by which tests, benchmarks and the verifier judge a result.

A row is the last axis. With `size = max(RMS of the reference row, floor * RMS of the reference)`:

    row error     = RMS of (actual - reference) over the row / size
    element error = |actual - reference| / (|reference| + size)

The worst row and the worst element decide. Shape and dtype must match, integers must be equal,
and NaN and infinity must sit in the same places.
"""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from moekit.golden.arrays import Array, is_integer, is_tensor, to_dtype, to_numpy

__all__ = [
    "EXACT",
    "Comparison",
    "Tolerance",
    "VacuousToleranceError",
    "assert_close",
    "compare",
    "measure",
]

DEFAULT_FLOOR = 0.01
_CHUNK_ELEMENTS = 1 << 18


class VacuousToleranceError(ValueError):
    """An all-zero output would pass the tolerance."""


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """The largest row and element errors that pass.

    Raise `floor` towards 1 for rows of a few elements, which come near zero by cancellation while
    their error does not.
    """

    row: float
    element: float
    floor: float = DEFAULT_FLOOR

    def __post_init__(self) -> None:
        if not (self.row >= 0 and self.element >= 0):
            raise ValueError(f"row and element must be at least 0, got {self.row}, {self.element}")
        if not 0 < self.floor <= 1:
            raise ValueError(f"floor must be above 0 and at most 1, got {self.floor}")


# For pure copies. Zeros must agree in sign; any NaN equals any other.
EXACT = Tolerance(row=0.0, element=0.0)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """A verdict. `problem` is None if the result passed; `str()` gives a one-line account.

    Where values must be equal and are not, both errors are infinite and the index is the first
    that differs. A wrong shape or dtype has no index.
    """

    problem: str | None = None
    row_error: float = 0.0
    element_error: float = 0.0
    worst_row: tuple[int, ...] | None = None
    worst_index: tuple[int, ...] | None = None
    actual_value: Any = None
    reference_value: Any = None

    @property
    def ok(self) -> bool:
        return self.problem is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.worst_index is None:
            return self.problem or "equal"
        values = f"at {list(self.worst_index)}: got {self.actual_value}, expected "
        values += str(self.reference_value)
        if math.isinf(self.element_error):
            return f"{self.problem} {values}"
        return (
            f"{self.problem or 'within tolerance'}: row error {self.row_error:.3g} in row "
            f"{list(self.worst_row or ())}, element error {self.element_error:.3g} {values}"
        )


@dataclasses.dataclass(frozen=True)
class Matrix:
    """An array as rows, read a chunk at a time so that it is never widened whole.

    `read(rows, columns)` returns a chunk, and `widen` turns one into float64 or complex128. If
    that gives torch tensors, the arithmetic runs on their device.
    """

    shape: tuple[int, ...]
    read: Callable[[slice, slice], Any]
    widen: Callable[[Any], Any]
    chunk_elements: int

    @property
    def height(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    def row_chunks(self) -> Iterator[slice]:
        if self.width:
            step = max(1, self.chunk_elements // self.width)
            yield from (slice(start, start + step) for start in range(0, self.height, step))

    def column_chunks(self) -> Iterator[slice]:
        step = self.chunk_elements
        return (slice(start, start + step) for start in range(0, self.width, step))

    def wide(self, rows: slice, columns: slice) -> Any:
        return self.widen(self.read(rows, columns))

    def row_rms(self, rows: slice) -> Any:
        """NaN and infinity count as zero, here and in `rms`."""
        parts = [
            _rms(_finite_magnitudes(self.wide(rows, columns)), self.width)
            for columns in self.column_chunks()
        ]
        return parts[0] if len(parts) == 1 else _rms(_library(parts[0]).stack(parts, -1), 1)

    @functools.cached_property
    def rms(self) -> float:
        parts = (float(_rms(self.row_rms(rows), self.height)) for rows in self.row_chunks())
        return math.hypot(*parts)


def compare(actual: Any, reference: Any, tolerance: Tolerance, *, dtype: Any = None) -> Comparison:
    """Judges `actual` against `reference`: NumPy arrays, or torch tensors on any device.

    `dtype` is the type that `actual` must have. It defaults to the reference's, so pass it with a
    float64 reference. Raises VacuousToleranceError if zeros would pass, whatever `actual` holds.
    """
    actual, reference = _sliceable(actual), _sliceable(reference)
    got, wanted = to_dtype(actual.dtype), to_dtype(reference.dtype if dtype is None else dtype)
    if got != wanted:
        return _failure(f"dtype is {got.name}, expected {wanted.name}")
    if actual.shape != reference.shape:
        return _wrong_shape(actual, reference)
    if tolerance == EXACT or is_integer(wanted):
        return _first_difference(_Pair(_matrix(actual), _matrix(reference)))
    return compare_matrices(_matrix(actual), _matrix(reference), tolerance)


def compare_matrices(actual: Matrix, reference: Matrix, tolerance: Tolerance) -> Comparison:
    """What `compare` does with floats of the same shape."""
    errors, of_zeros = _errors(_Pair(actual, reference), tolerance.floor)
    if of_zeros.row > 0 and tolerance.row >= of_zeros.row and tolerance.element >= of_zeros.element:
        raise VacuousToleranceError(f"an all-zero output would pass {tolerance}")
    if errors.ok and not errors.row_error <= tolerance.row:
        return dataclasses.replace(errors, problem=f"row error above {tolerance.row:.3g}")
    if errors.ok and not errors.element_error <= tolerance.element:
        return dataclasses.replace(errors, problem=f"element error above {tolerance.element:.3g}")
    return errors


def assert_close(
    actual: Any, reference: Any, tolerance: Tolerance, *, dtype: Any = None, name: str = "result"
) -> Comparison:
    """Like `compare`, but raises AssertionError for a wrong result."""
    comparison = compare(actual, reference, tolerance, dtype=dtype)
    if not comparison.ok:
        raise AssertionError(f"{name}: {comparison}")
    return comparison


def measure(actual: Any, reference: Any, *, floor: float = DEFAULT_FLOOR) -> Comparison:
    """Returns the errors with no limit on them and no dtype check, to report or derive a limit."""
    actual, reference = _sliceable(actual), _sliceable(reference)
    if actual.shape != reference.shape:
        return _wrong_shape(actual, reference)
    return measure_matrices(_matrix(actual), _matrix(reference), floor)


def measure_matrices(actual: Matrix, reference: Matrix, floor: float) -> Comparison:
    return _errors(_Pair(actual, reference), floor)[0]


def _sliceable(values: Any) -> Any:
    return values.detach() if is_tensor(values) else np.asarray(values)


def _failure(problem: str) -> Comparison:
    return Comparison(problem, row_error=math.inf, element_error=math.inf)


def _wrong_shape(actual: Any, reference: Any) -> Comparison:
    return _failure(f"shape is {list(actual.shape)}, expected {list(reference.shape)}")


def _matrix(values: Any) -> Matrix:
    shape = tuple(values.shape)
    flat = values.reshape(math.prod(shape[:-1]), shape[-1] if shape else 1)
    return Matrix(shape, lambda rows, columns: flat[rows, columns], _widen, _CHUNK_ELEMENTS)


def _library(values: Any) -> Any:
    """NumPy or torch. The functions used here have the same names and arguments in both."""
    return sys.modules["torch"] if is_tensor(values) else np


@dataclasses.dataclass(frozen=True)
class _Pair:
    actual: Matrix
    reference: Matrix

    def locate(self, comparison: Comparison, worst_row: int, row: int, column: int) -> Comparison:
        cell, shape = (slice(row, row + 1), slice(column, column + 1)), self.reference.shape
        return dataclasses.replace(
            comparison,
            worst_row=_unravel(worst_row, shape[:-1]),
            worst_index=_unravel(row * self.reference.width + column, shape),
            actual_value=to_numpy(self.actual.read(*cell)).item(),
            reference_value=to_numpy(self.reference.read(*cell)).item(),
        )

    def mismatch(self, problem: str, rows: slice, columns: slice, differs: Array) -> Comparison:
        row, column = _position(rows, columns, differs)
        return self.locate(_failure(problem), row, row, column)


def _unravel(flat: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(int(axis) for axis in np.unravel_index(flat, shape))


def _position(rows: slice, columns: slice, chunk: Array) -> tuple[int, int]:
    """Returns where in the whole matrix the chunk has its first largest value."""
    # The product turns booleans into integers, which torch's argmax needs.
    row, column = _unravel(int((chunk * 1).argmax()), tuple(chunk.shape))
    return rows.start + row, columns.start + column


def _widen(values: Any) -> Array:
    array = to_numpy(values)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)


def _differs(actual: Array, reference: Array) -> Array:
    isnan = _library(actual).isnan
    differs: Array = (actual != reference) & ~(isnan(actual) & isnan(reference))
    return differs


@np.errstate(invalid="ignore")
def _first_difference(pair: _Pair) -> Comparison:
    for rows in pair.reference.row_chunks():
        for columns in pair.reference.column_chunks():
            actual = to_numpy(pair.actual.read(rows, columns))
            reference = to_numpy(pair.reference.read(rows, columns))
            if actual.dtype == reference.dtype and actual.tobytes() == reference.tobytes():
                continue
            if is_integer(actual.dtype):
                differs = actual != reference
            else:
                actual, reference = _widen(actual), _widen(reference)
                differs = _differs(actual, reference)
                differs |= (actual == 0) & (np.signbit(actual.real) != np.signbit(reference.real))
            if differs.any():
                return pair.mismatch("values differ", rows, columns, differs)
    return Comparison()


def _finite_magnitudes(values: Any) -> Any:
    return _library(values).nan_to_num(abs(values), nan=0.0, posinf=0.0)


def _rms(magnitudes: Any, count: int) -> Any:
    """Returns sqrt(sum of squares / count) by row, scaled so that no square leaves float64."""
    xp = _library(magnitudes)
    largest = xp.amax(magnitudes, -1)
    scaled = magnitudes / xp.where((largest > 0) & xp.isfinite(largest), largest, 1.0)[..., None]
    squares = np.einsum("...i,...i", scaled, scaled) if xp is np else scaled.square().sum(-1)
    return largest * xp.sqrt(squares / count)


def _ratio(error: Any, size: Any) -> Any:
    # The size is zero only if the whole reference is; then any error at all is infinite.
    return _library(error).where(error == 0, 0.0, error / size)


@np.errstate(all="ignore")
def _errors(pair: _Pair, floor: float) -> tuple[Comparison, Tolerance]:
    """Returns the errors of `actual`, and the errors that an all-zero output would have."""
    tensor_rms = pair.reference.rms
    row_error, worst_row = 0.0, 0
    element_error, worst_element = 0.0, (0, 0)
    zeros_element_error = 0.0
    misplaced = None

    for rows in pair.reference.row_chunks():
        size = pair.reference.row_rms(rows).clip(floor * tensor_rms, None)
        xp = _library(size)
        error_rms = xp.zeros_like(size)
        for columns in pair.reference.column_chunks():
            actual = pair.actual.wide(rows, columns)
            reference = pair.reference.wide(rows, columns)
            error, magnitude = abs(actual - reference), abs(reference)
            if not math.isfinite(error.max()):
                finite = xp.isfinite(actual) & xp.isfinite(reference)
                differs = ~finite & _differs(actual, reference)
                if misplaced is None and differs.any():
                    misplaced = pair.mismatch("NaN or infinity differs", rows, columns, differs)
                error, magnitude = xp.where(finite, error, 0.0), _finite_magnitudes(reference)

            error_rms = xp.hypot(error_rms, _rms(error, pair.reference.width))
            element_size = magnitude + size[:, None]
            of_zero = float(_ratio(magnitude, element_size).max())
            zeros_element_error = max(zeros_element_error, of_zero)
            relative = _ratio(error, element_size)
            if (worst := float(relative.max())) > element_error:
                element_error, worst_element = worst, _position(rows, columns, relative)
        relative = _ratio(error_rms, size)
        if (worst := float(relative.max())) > row_error:
            row_error, worst_row = worst, rows.start + int(relative.argmax())

    # The largest row is never below the floor, so zeros have a row error of exactly 1.
    of_zeros = Tolerance(row=float(tensor_rms > 0), element=zeros_element_error)
    if misplaced is not None:
        return misplaced, of_zeros
    if element_error == 0:
        return Comparison(), of_zeros
    problem = None if tensor_rms > 0 else "the reference is all zero, but the result is not"
    errors = Comparison(problem, row_error, element_error)
    return pair.locate(errors, worst_row, *worst_element), of_zeros
