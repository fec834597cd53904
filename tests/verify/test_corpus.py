import pytest

from tests.verify.right_candidates import RIGHT
from tests.verify.wrong_candidates import WRONG

CONSTANT_OUTPUTS = ("output_ignores_the_inputs", "nested_outputs")


@pytest.mark.parametrize("name", RIGHT)
def test_right_candidate_passes(name, tmp_path):
    result = RIGHT[name].verify(tmp_path)
    assert result.exit_status == 0, str(result)
    assert RIGHT[name].says in str(result)
    assert ("does not depend" in str(result)) == (name in CONSTANT_OUTPUTS), str(result)


@pytest.mark.parametrize("name", WRONG)
def test_wrong_candidate_fails_and_is_told_why(name, tmp_path):
    result = WRONG[name].verify(tmp_path)
    assert (result.status, result.exit_status) == (WRONG[name].status, 1), str(result)
    assert WRONG[name].says in str(result)
    assert result.speedup is None


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 6))
def test_verdicts_do_not_depend_on_the_seed(seed, tmp_path):
    cases = RIGHT | WRONG
    results = {name: case.verify(tmp_path, seed=seed) for name, case in cases.items()}
    assert not {name: str(r) for name, r in results.items() if r.status != cases[name].status}
