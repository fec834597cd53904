"""Working a chunk at a time, in torch, gives what working on the whole does."""

import pytest
import torch

from moekit.golden.compare import Tolerance, compare, compare_matrices, measure, measure_matrices
from moekit.tools.verify.reference_process import rows, variants
from moekit.tools.verify.shared import tensors


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(tensors, "chunk_elements", lambda device: 500)
    torch.manual_seed(0)
    return request.param


@pytest.mark.parametrize("shape", [(3, 50, 70), (3, 2, 1700), (2, 900, 1)])
@pytest.mark.parametrize("fault", [0.1, 0.0, torch.nan, torch.inf])
def test_verdict_is_that_of_the_rule_in_numpy(shape, fault, device):
    target = torch.randn(shape, dtype=torch.float64) * (torch.randn(*shape[:2], 1) * 3).exp()
    actual = (target * (1 + 1e-4 * torch.randn_like(target))).float()
    actual[1, 1] += 1e-3
    actual[-1, 0, -1] += fault
    actual[0, 0, 0] = target[0, 0, 0] = -torch.inf
    matrices = rows.matrix(actual.to(device)), rows.matrix(target.to(device))

    whole, chunked = measure(actual, target), measure_matrices(*matrices, 0.01)
    assert chunked.row_error == pytest.approx(whole.row_error, rel=1e-9)
    assert chunked.element_error == pytest.approx(whole.element_error, rel=1e-9)
    for row, element in [(1.01, 1.01), (0.99, 1.01), (1.01, 0.99)]:
        tolerance = Tolerance(min(row * whole.row_error, 0.9), element * whole.element_error)
        verdict = compare(actual, target, tolerance, dtype=torch.float32)
        assert str(compare_matrices(*matrices, tolerance)) == str(verdict)


def test_only_rows_that_jumped_may_take_either_side(device):
    exact = torch.randn(20, 700, device=device)
    run, actual = exact.clone(), exact.clone()
    run[[3, 17]] += 1
    actual[[5, 17]] += 1
    wide = rows.matrix(exact)
    target, steady = rows.follow_jumps(rows.matrix(actual), wide, wide, run, 0.01)
    assert measure_matrices(steady, wide, 0.01).row_error == 0
    assert measure_matrices(rows.matrix(actual), target, 0.01).worst_row == (5,)
    actual[5] = exact[5]
    assert measure_matrices(rows.matrix(actual), target, 0.01).row_error == 0


def test_variants_use_the_bounds_of_the_whole_and_keep_the_strides(device):
    values = torch.rand(900, 3, 4, device=device).permute(2, 1, 0) + 1
    signed = variants.signed(values)
    assert signed.stride() == values.stride()
    torch.testing.assert_close(signed, 2 * values - values.min() - values.max())
    assert (variants.nudged(values) != values).count_nonzero() == 1


def test_a_condensed_tensor_tells_one_swap(device, monkeypatch):
    monkeypatch.setattr(tensors, "_UNCONDENSED_BYTES", 0)
    values = torch.randn(3000, device=device)
    before = tensors.condensed(values)
    assert tensors.condensed(values.clone()).equal(before)
    values[[1700, 1701]] = values[[1701, 1700]]
    assert not tensors.condensed(values).equal(before)
