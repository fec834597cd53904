import math

import ml_dtypes
import numpy as np
import pytest
import torch

from moekit.golden import compare as rule
from moekit.golden.compare import (
    EXACT,
    Tolerance,
    VacuousToleranceError,
    assert_close,
    compare,
    measure,
)

TOLERANCE = Tolerance(row=0.01, element=0.04)


def gaussian(*shape, seed=0):
    return np.random.RandomState(seed).standard_normal(shape)


def test_errors_follow_the_definition():
    reference = np.array([[3.0, -3.0], [1.0, 7.0]])
    result = measure(reference + np.array([[0.3, 0.3], [0.6, 0.0]]), reference)
    assert (result.worst_row, result.worst_index) == ((0,), (1, 0))
    assert result.row_error == pytest.approx(0.3 / 3)
    assert result.element_error == pytest.approx(0.6 / (1 + 5))
    assert (result.actual_value, result.reference_value) == (1.6, 1.0)


def test_one_dropped_row_of_4096_fails_and_is_named():
    reference = gaussian(2, 2048, 16)
    actual = reference.copy()
    actual[1, 77] = 0
    result = compare(actual, reference, TOLERANCE)
    assert not result
    assert result.worst_row == (1, 77)
    assert str(reference[result.worst_index]) in str(result)
    with pytest.raises(AssertionError, match=r"y: row error .* row \[1, 77\]"):
        assert_close(actual, reference, TOLERANCE, name="y")


def test_one_bad_element_of_a_wide_row_fails():
    reference = gaussian(100_000)
    actual = reference.copy()
    actual[99_999] += 1
    result = compare(actual, reference, TOLERANCE)
    assert result.row_error < TOLERANCE.row
    assert result.problem.startswith("element error")
    assert result.worst_index == (99_999,)


@pytest.mark.parametrize("scale", [1e-200, 1e-12, 1.0, 1e200])
def test_the_floor_is_relative_at_any_scale(scale):
    reference = gaussian(8, 64) * scale
    reference[3] = 0
    assert compare(reference + 1e-6 * scale, reference, TOLERANCE)
    assert compare(reference + 1e-3 * scale, reference, TOLERANCE).worst_row == (3,)
    assert not compare(reference + 1e-3 * scale, reference, TOLERANCE)
    assert not compare(np.zeros_like(reference), reference, TOLERANCE)


@pytest.mark.parametrize("tolerance", [TOLERANCE, EXACT])
def test_nan_and_infinity_must_sit_in_the_same_places(tolerance):
    values = [1.0, np.nan, np.inf, -np.inf]
    for wanted in values:
        for got in values:
            result = compare([[2.0, got]], [[2.0, wanted]], tolerance)
            assert result.ok == (got is wanted)
            assert result.ok or result.worst_index == (0, 1)
    assert not compare([[3.0, np.nan]], [[2.0, np.nan]], tolerance)


def test_shapes_and_dtypes_must_match():
    reference = gaussian(4, 8)
    assert "shape is [1, 4, 8]" in str(compare(reference[None], reference, TOLERANCE))
    assert not measure(reference.T, reference)
    single = reference.astype(np.float32)
    assert "dtype is float32" in str(compare(single, reference, TOLERANCE))
    assert not compare(single, reference, TOLERANCE, dtype="bfloat16")
    assert compare(single, reference, TOLERANCE, dtype=torch.float32)


def test_integers_are_exact_under_any_tolerance():
    reference = np.array([5, 2**62])
    assert compare(reference.copy(), reference, TOLERANCE)
    assert compare(reference + np.arange(2), reference, TOLERANCE).worst_index == (1,)
    assert not compare([True, False], [True, True], TOLERANCE)


def test_a_copy_keeps_the_sign_of_zero():
    assert not compare([1.0, -0.0], [1.0, 0.0], EXACT)
    assert compare([1.0, -0.0], [1.0, 0.0], TOLERANCE)


def test_a_tolerance_that_zeros_pass_is_refused():
    ones = np.ones((2, 4))
    with pytest.raises(VacuousToleranceError):
        compare(ones, ones, Tolerance(1.0, 0.5))
    assert not compare(0 * ones, ones, Tolerance(1.0, 0.49))
    assert not compare(0 * ones, ones, Tolerance(0.99, math.inf))


def test_an_all_zero_reference_takes_only_zeros():
    zeros = np.zeros((2, 4))
    assert compare(zeros, zeros, Tolerance(5, 5))
    assert not compare(zeros + 1e-300, zeros, Tolerance(math.inf, math.inf))


@pytest.mark.parametrize("values", [(math.nan, 1), (1, -1), (1, 1, 0), (1, 1, 2)])
def test_a_meaningless_tolerance_is_refused(values):
    with pytest.raises(ValueError, match="must be"):
        Tolerance(*values)


def test_scalars_empty_tensors_and_complex_numbers():
    assert compare(1.001, 1.0, TOLERANCE)
    assert compare(1.1, 1.0, TOLERANCE).problem
    for shape in [(0,), (0, 3), (3, 0)]:
        assert compare(np.zeros(shape), np.zeros(shape), TOLERANCE)
    assert measure([3 + 4.5j], [3 + 4j]).row_error == pytest.approx(0.1)


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "float8_e4m3fn"])
def test_strided_tensors_are_read_like_arrays(name):
    reference = gaussian(6, 5).astype(np.float32)
    tensor = torch.tensor(reference).to(getattr(torch, name)).requires_grad_().T
    array = reference.astype(getattr(ml_dtypes, name, name)).T
    assert compare(tensor, array, EXACT)
    assert measure(tensor, reference.T) == measure(array, reference.T)


@pytest.mark.parametrize("chunk", [1, 7, 50, 120])
def test_chunking_changes_nothing(monkeypatch, chunk):
    reference = gaussian(3, 4, 50)
    actual = reference + 0.01 * gaussian(3, 4, 50, seed=1)
    whole = measure(actual, reference)
    monkeypatch.setattr(rule, "_CHUNK_ELEMENTS", chunk)
    chunked = measure(actual, reference)
    assert (chunked.worst_row, chunked.worst_index) == (whole.worst_row, whole.worst_index)
    assert chunked.row_error == pytest.approx(whole.row_error, rel=1e-12)
    assert chunked.element_error == pytest.approx(whole.element_error, rel=1e-12)
    actual = reference.copy()
    actual[2, 1, 43] = np.nan
    for tolerance in (TOLERANCE, EXACT):
        assert compare(actual, reference, tolerance).worst_index == (2, 1, 43)
