"""Chooses the target and the tolerance with which the project's comparison rule judges an output.

The tolerance is the largest of a floor for the output's type, a multiple of the reference's own
error against float64, and a multiple of its error when its inputs are off by one rounding. They are
tried in that order, since most outputs pass the first and the others cost more.
"""

import cmath
import dataclasses
import enum
import itertools

import torch
from torch import Tensor

from moekit.golden.compare import DEFAULT_FLOOR, EXACT, Comparison, Tolerance, compare, measure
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
# A row has jumped if its error is this large, and this far above the median row's.
_JUMP = 0.005
_JUMP_OVER_MEDIAN = 8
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
        return Finding(compare(actual, expected, EXACT), EXACT)
    return _check_floats(name, actual, baseline, kind, tolerance, options)


def _check_integers(name: str, actual: Tensor, baseline: Baseline) -> Comparison:
    """An index or a flag may fall either way where rounding decides it, as in a near tie."""
    target = baseline.expected[name]
    comparison = Comparison() if torch.equal(actual, target) else compare(actual, target, EXACT)
    if not comparison:
        for other in itertools.chain([baseline.exact(name)], baseline.perturbed(name)):
            if other is not None:
                target = torch.where(actual == other, actual, target)
                if comparison := compare(actual, target, EXACT):
                    break
    return comparison


def _check_floats(
    name: str,
    actual: Tensor,
    baseline: Baseline,
    kind: Kind,
    tolerance: Tolerance,
    options: Options,
) -> Finding:
    expected = baseline.expected[name]
    exact = baseline.exact(name)
    target = exact = _agreeing_on_overflow(exact, expected)
    comparison = rows.compare_worst(actual, target, tolerance)
    if comparison or _misplaces_nan(comparison):
        return Finding(comparison, tolerance)

    fixed = _is_overridden(options) and kind is Kind.GIVEN
    coarse = expected.element_size() <= 2 or options.allow_tf32
    learn = not fixed
    for index, other in enumerate(itertools.chain([expected], baseline.perturbed(name))):
        tried = target, tolerance
        if kind is not Kind.EXTREME:
            target, other = _follow_jumps(actual, target, exact, other, tolerance.floor)
        error = rows.measure_worst(other, exact, tolerance.floor)
        if _misplaces_nan(error):
            continue
        margin = (2 if index else 4) if coarse else 8
        if error.row_error > _NOISE and kind is not Kind.EXTREME:
            if _largest(actual) <= _NOISE_MARGIN * _largest(other):
                return _only_finite(actual, expected)
        elif kind is not Kind.GIVEN and margin * error.row_error > _LOOSEST and learn:
            return _only_finite(actual, expected)
        elif index == 0 and error.row_error > _LOOSEST:
            # In float64 the reference is another function: it draws other random numbers, say.
            target = exact = tensors.widened(expected)
        elif learn:
            row = min(max(tolerance.row, margin * error.row_error), max(_LOOSEST, tolerance.row))
            element = max(tolerance.element, margin * error.element_error)
            tolerance = Tolerance(row, element, tolerance.floor)
        if target is not tried[0] or tolerance != tried[1]:
            comparison = rows.compare_worst(actual, target, tolerance)
            if comparison:
                break
        if index == 0 and expected.numel() >= _FEW_ELEMENTS:
            # Perturbing flips the steps of a threshold or a rounding. Where the reference's own
            # error already rests on many values, that would only loosen the check.
            is_exact = error.row_error == 0 and baseline.exact(name) is not None
            learn = learn and not is_exact and not (coarse and kind is Kind.GIVEN)
    return Finding(comparison, tolerance)


def _misplaces_nan(comparison: Comparison) -> bool:
    return not (
        cmath.isfinite(comparison.actual_value or 0)
        and cmath.isfinite(comparison.reference_value or 0)
    )


def _agreeing_on_overflow(exact: Tensor | None, expected: Tensor) -> Tensor:
    """NaN and infinity belong where the reference has them in its own type."""
    wide = tensors.widened(expected)
    if exact is None:
        return wide
    exact = tensors.widened(exact)
    return torch.where(wide.isfinite() & exact.isfinite(), exact, wide)


def _largest(tensor: Tensor) -> float:
    return float(tensors.widened(tensor).abs().max())


def _only_finite(actual: Tensor, expected: Tensor) -> Finding:
    if torch.equal(tensors.widened(actual).isfinite(), tensors.widened(expected).isfinite()):
        return Finding(Comparison(), None)
    return Finding(measure(actual, expected), None)


def _follow_jumps(
    actual: Tensor, target: Tensor, exact: Tensor, other: Tensor, floor: float
) -> tuple[Tensor, Tensor]:
    """Lets the candidate take either side in rows where rounding tipped a choice, as of an expert.

    `other` is another run of the reference. Returns the target with that run's row wherever the
    candidate is nearer to it, and the run without its jumps, which would loosen every row's limit.
    """
    actual_rows, target_rows, exact_rows, other_rows = map(
        tensors.as_rows, (actual, target, exact, other)
    )
    errors = rows.distances(other_rows, exact_rows) / rows.sizes(exact_rows, floor)
    jumped = errors > max(_JUMP, _JUMP_OVER_MEDIAN * float(errors.median()))
    if not jumped.any():
        return target, other
    nearer = rows.distances(actual_rows, other_rows) < rows.distances(actual_rows, target_rows)
    other_rows = tensors.widened(other_rows)
    return (
        torch.where((jumped & nearer)[:, None], other_rows, target_rows).reshape(exact.shape),
        torch.where(jumped[:, None], exact_rows, other_rows).reshape(exact.shape),
    )
