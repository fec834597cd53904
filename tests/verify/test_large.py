"""Problems of 64 MiB or more: the bound on memory, and verdicts as strict as on small ones."""

import concurrent.futures
import contextlib
import time

import psutil
import pytest

from tests.verify.corpus import Case, Problem

MIB = 1 << 20
OPTIONS = {"seeds": 1, "variants": ["small"], "warmup_times": 0, "cold_cache": False}


def problem(shape, forward):
    return Problem("x", f"torch.rand({shape})", forward, top="n = 1024")


def private_bytes(process):
    sizes = process.memory_info()
    return sizes.rss - sizes.shared


def verify_and_watch(case, folder, **options):
    """Returns the result, and the most memory that the verifier's processes held together."""
    peak = 0
    with concurrent.futures.ThreadPoolExecutor() as pool:
        future = pool.submit(case.verify, folder, **OPTIONS | options)
        while not future.done():
            processes = psutil.Process().children(recursive=True)
            for _ in range(10):
                with contextlib.suppress(psutil.NoSuchProcess):
                    # Twice, or memory that one process frees and another then takes counts double.
                    readings = [list(map(private_bytes, processes)) for _ in range(2)]
                    peak = max(peak, sum(map(min, *readings)))
                time.sleep(0.005)
    return future.result(), peak


ROWS = "n, 16384"
# Each with the MiB of its inputs plus outputs, which is all that its reference needs.
CASES = {
    "elementwise": (Case(problem(ROWS, "x.relu()"), "x.clamp(min=0)", status="right"), 128),
    "reduction": (Case(problem("n, 32768", "x.amax(1)"), "x.max(1)[0]", status="right"), 128),
    "one_row": (Case(problem("n * 16384", "x / 3"), "x * (1 / 3)", status="right"), 128),
    "one_bad_element": (
        Case(problem(ROWS, "x * 3"), "y = x * 3\ny[-1, -2] += 0.01\nreturn y", "[1023, 16382]"),
        128,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_peak_is_the_references_own_plus_three_times_the_inputs_and_outputs(name, tmp_path):
    case, mib = CASES[name]
    timed = {"run_times": 0 if name == "one_row" else 2}
    _, overhead = verify_and_watch(case, tmp_path, set={"n": 1}, **timed)
    result, peak = verify_and_watch(case, tmp_path, **timed)
    print(f"{name}: {(peak - overhead) / MIB / mib:.2f} times the inputs and outputs")
    assert result.status == case.status and case.says in str(result), str(result)
    assert mib * MIB < peak - overhead < 4 * mib * MIB


@pytest.mark.parametrize(("error", "status"), [(3.5e-5, "right"), (4.5e-5, "wrong")])
@pytest.mark.parametrize("forward", ["x[:, :70].tanh()", "x[:, :70] / x[:, :70].mean(0)"])
def test_the_floor_is_where_it_is_for_small_problems(forward, error, status, tmp_path):
    # The second mixes the rows, so its run in float64 must not be made in slices.
    case = Case(problem(ROWS, forward), f"({forward}) * {1 + error}")
    result = case.verify(tmp_path, **OPTIONS | {"variants": []})
    assert result.status == status, str(result)
    assert result.row_error == pytest.approx(error, rel=0.02)


def test_a_cache_by_address_is_caught(tmp_path):
    forward = "return self.seen.setdefault(x.data_ptr(), x.amax(1))"
    case = Case(problem(ROWS, "x.amax(1)"), forward, init="self.seen = {}")
    assert "last call's output" in str(case.verify(tmp_path, **OPTIONS))
