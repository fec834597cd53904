"""Chooses the target and the tolerance with which the project's comparison rule judges an output.

The tolerance is the largest of a floor for the output's type, a multiple of the reference's own
error against float64, and a multiple of its error when its inputs are off by one rounding. They are
tried in that order, since most outputs pass the first and the others cost more. For a large problem
even the run in float64 is left out when it could not change the verdict.
"""

import cmath
import dataclasses
import enum
import functools
import itertools

import torch
from torch import Tensor

from moekit.golden.compare import (
    DEFAULT_FLOOR,
    EXACT,
    Comparison,
    Matrix,
    Tolerance,
    compare,
    compare_matrices,
    measure_matrices,
)
from moekit.tools.verify.options import Options
from moekit.tools.verify.reference_process import rows
from moekit.tools.verify.reference_process.reference import TF32_EPS, Baseline
from moekit.tools.verify.shared import tensors

# Above a float32 sum of a million terms taken in order; five times below one rounding to float16.
_FLOAT32_FLOOR = 4e-5
_FLOAT64_FLOOR = 1e-11
# Triton truncates both factors to TF32, so their errors add up rather than cancel.
_TF32_FLOOR = 4 * TF32_EPS
_HALF_FLOOR_IN_EPS = 1.5
_ELEMENT_PER_ROW = 4
# A looser tolerance checks nothing.
_LOOSEST = 0.25
# An output this many times its float64 value is rounding noise around zero.
_NOISE = 10
_NOISE_MARGIN = 32
# The tolerance is at least the floor, and at least four times the reference's error. An output
# within 3/4 of the floor from the reference's own therefore passes, whatever that error is.
_SURE_SHARE_OF_FLOOR = 2 / 3
_NARROW_ROW = 64
_FEW_ELEMENTS = 256


class Kind(enum.Enum):
    """The inputs of a trial. On made-up ones the reference may be too unsteady to judge by."""

    GIVEN = enum.auto()
    VARIED = enum.auto()
    EXTREME = enum.auto()


@dataclasses.dataclass(frozen=True)
class Finding:
    """`tolerance` is None if the output could only be checked for being finite or tiny."""

    comparison: Comparison
    tolerance: Tolerance | None


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _is_overridden(options: Options) -> bool:
    return options.row_tolerance is not None or options.element_tolerance is not None


def floor_for(expected: Tensor, options: Options) -> Tolerance:
    if _is_integer(expected):
        return EXACT
    eps = torch.finfo(expected.dtype).eps
    if eps > torch.finfo(torch.float32).eps:
        row = min(_HALF_FLOOR_IN_EPS * eps, _LOOSEST)
    elif eps < torch.finfo(torch.float32).eps:
        row = _FLOAT64_FLOOR
    else:
        row = _TF32_FLOOR if options.allow_tf32 else _FLOAT32_FLOOR
    if options.row_tolerance is not None:
        row = options.row_tolerance
    elif options.element_tolerance is not None:
        row = min(options.element_tolerance, _LOOSEST)
    element = options.element_tolerance
    element = _ELEMENT_PER_ROW * row if element is None else element
    narrow = expected.dim() > 0 and expected.shape[-1] < _NARROW_ROW
    return Tolerance(row, element, 1.0 if narrow and (row or element) else DEFAULT_FLOOR)


def check_output(
    name: str, actual: Tensor, baseline: Baseline, kind: Kind, options: Options
) -> Finding:
    expected = baseline.expected[name]
    tolerance = floor_for(expected, options)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return Finding(compare(actual, expected, EXACT), tolerance)
    if _is_integer(expected):
        return Finding(_check_integers(name, actual, baseline), EXACT)
    if tolerance == EXACT:
        same = tensors.identical(tensors.bits(actual), tensors.bits(expected))
        return Finding(Comparison() if same else compare(actual, expected, EXACT), EXACT)
    may_skip_float64 = baseline.is_large and not (_is_overridden(options) and kind is Kind.GIVEN)
    if may_skip_float64 and (comparison := _surely_passes(actual, expected, tolerance)):
        return Finding(comparison, tolerance)
    return _check_floats(name, actual, baseline, kind, tolerance, options)


def _surely_passes(actual: Tensor, expected: Tensor, floor: Tolerance) -> Comparison:
    if tensors.identical(actual, expected):
        return Comparison()
    share = _SURE_SHARE_OF_FLOOR
    tolerance = Tolerance(share * floor.row, share * floor.element, floor.floor)
    return compare_matrices(rows.matrix(actual), rows.matrix(expected), tolerance)


def _check_integers(name: str, actual: Tensor, baseline: Baseline) -> Comparison:
    """An index or a flag may fall either way where rounding decides it, as in a near tie."""
    if tensors.identical(actual, baseline.expected[name]):
        return Comparison()
    target = baseline.expected[name].clone()
    for other in itertools.chain([baseline.correction(name)], baseline.perturbed(name)):
        if other is not None:
            tensors.fill(target, lambda a, b, t: torch.where(a == b, a, t), actual, other, target)
            if tensors.identical(actual, target):
                return Comparison()
        del other
    return compare(actual, target, EXACT)


def _check_floats(
    name: str,
    actual: Tensor,
    baseline: Baseline,
    kind: Kind,
    tolerance: Tolerance,
    options: Options,
) -> Finding:
    expected = baseline.expected[name]
    correction = baseline.correction(name)
    ours, theirs = rows.matrix(actual), rows.matrix(expected)
    exact = rows.matrix(expected, correction)
    if (
        baseline.is_random
        and measure_matrices(theirs, exact, tolerance.floor).row_error > tolerance.row
    ):
        # In float64 it has drawn other numbers, and that difference must not count as its error.
        correction, exact = None, theirs
    target = exact
    comparison = compare_matrices(ours, target, tolerance)
    if comparison or _misplaces_nan(comparison):
        return Finding(comparison, tolerance)

    fixed = _is_overridden(options) and kind is Kind.GIVEN
    coarse = expected.element_size() <= 2 or options.allow_tf32
    learn = not fixed
    runs = itertools.chain([expected], baseline.perturbed(name))
    for index in itertools.count():
        if (run := next(runs, None)) is None:
            break
        tried, other = (target, tolerance), rows.matrix(run)
        if kind is not Kind.EXTREME:
            target, other = rows.follow_jumps(ours, target, exact, run, tolerance.floor)
        error = measure_matrices(other, exact, tolerance.floor)
        largest = _largest(other) if error.row_error > _NOISE else 0.0
        # Freed before the next run is made. `enumerate` would hold on to it.
        del run, other
        if _misplaces_nan(error):
            continue
        margin = (2 if index else 4) if coarse else 8
        if error.row_error > _NOISE and kind is not Kind.EXTREME:
            if _largest(ours) <= _NOISE_MARGIN * largest:
                return _only_finite(actual, expected)
        elif kind is not Kind.GIVEN and margin * error.row_error > _LOOSEST and learn:
            return _only_finite(actual, expected)
        elif index == 0 and error.row_error > _LOOSEST:
            # In float64 the reference is another function: it uses the type's own epsilon, say.
            target = exact = theirs
        elif learn:
            row = min(max(tolerance.row, margin * error.row_error), max(_LOOSEST, tolerance.row))
            element = max(tolerance.element, margin * error.element_error)
            tolerance = Tolerance(row, element, tolerance.floor)
        if target is not tried[0] or tolerance != tried[1]:
            comparison = compare_matrices(ours, target, tolerance)
            if comparison:
                break
        if index == 0 and expected.numel() >= _FEW_ELEMENTS:
            # Perturbing flips the steps of a threshold or a rounding. Where the reference's own
            # error already rests on many values, that would only loosen the check.
            is_exact = error.row_error == 0 and correction is not None
            learn = learn and not is_exact and not (coarse and kind is Kind.GIVEN)
    return Finding(comparison, tolerance)


def _misplaces_nan(comparison: Comparison) -> bool:
    return not (
        cmath.isfinite(comparison.actual_value or 0)
        and cmath.isfinite(comparison.reference_value or 0)
    )


def _largest(values: Matrix) -> float:
    chunks = itertools.product(values.row_chunks(), values.column_chunks())
    return float(functools.reduce(torch.maximum, (values.read(*at).abs().max() for at in chunks)))


def _only_finite(actual: Tensor, expected: Tensor) -> Finding:
    def differs(ours: Tensor, theirs: Tensor) -> Tensor:
        return tensors.widened(ours).isfinite() != tensors.widened(theirs).isfinite()

    if not tensors.count(differs, actual, expected):
        return Finding(Comparison(), None)
    return Finding(
        measure_matrices(rows.matrix(actual), rows.matrix(expected), DEFAULT_FLOOR), None
    )
