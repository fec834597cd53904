import pytest
import torch

from moekit.golden.compare import Tolerance, compare, measure
from moekit.tools.verify.reference_process import rows


@pytest.mark.parametrize("seed", range(12))
def test_worst_rows_give_the_verdict_of_the_whole(seed, monkeypatch):
    monkeypatch.setattr(rows, "_LARGE", 1)
    monkeypatch.setattr(rows, "_CHUNK_ELEMENTS", 1000)
    torch.manual_seed(seed)
    target = torch.randn(3, 50, 70, dtype=torch.float64) * (torch.randn(3, 50, 1) * 3).exp()
    actual = (target * (1 + 1e-4 * torch.randn_like(target))).float()
    actual[1, seed] += 1e-3
    actual[2, seed, seed] += [0.1, 1.0, 0.0, torch.nan][seed % 4]

    whole, worst = measure(actual, target), rows.measure_worst(actual, target, 0.01)
    assert worst.row_error == pytest.approx(whole.row_error)
    assert worst.element_error == pytest.approx(whole.element_error)
    for row, element in [(1.01, 1.01), (0.99, 1.01), (1.01, 0.99)]:
        tolerance = Tolerance(min(row * whole.row_error, 0.9), element * whole.element_error)
        verdict = compare(actual, target, tolerance, dtype=torch.float32)
        screened = rows.compare_worst(actual, target, tolerance)
        assert screened.ok if verdict else str(screened) == str(verdict)
