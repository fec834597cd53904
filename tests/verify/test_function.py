"""`moekit.tools.verify` on one pair."""

import importlib.util
import json

import pytest

from moekit.tools import verify
from tests import support
from tests.verify import corpus
from tests.verify.corpus import QUICK, RELU, TIMED, Case, Problem


def test_the_name_stays_the_function_and_costs_no_torch():
    done = support.run_python(
        "-c",
        "import sys, inspect, moekit.tools.verify.options\n"
        "from moekit.tools import verify\n"
        "assert inspect.isfunction(verify) and 'torch' not in sys.modules",
    )
    assert done.returncode == 0, done.stderr


def test_failure_names_the_output_the_index_and_both_values(tmp_path):
    problem = Problem("x", "torch.full((5, 70), 2.5)", "x, x * 2")
    result = Case(problem, "y = x * 2\ny[3, 41] = 7\nreturn x, y").verify(tmp_path)
    assert not result
    assert (result.output_name, result.worst_index) == ("output[1]", (3, 41))
    assert (result.actual_value, result.reference_value) == (7, 5)


@pytest.mark.parametrize(
    "problem",
    [
        Problem("x", "torch.rand(10**6, 10**7)", "x"),
        Problem("x", "torch.rand(4)", "x", init="self.layer = nn.Linear(10**7, 10**6)"),
    ],
    ids=["input", "parameter"],
)
def test_a_problem_that_cannot_fit_is_refused_with_its_size(tmp_path, problem):
    result = Case(problem, "return x").verify(tmp_path)
    assert result.status == "broken_reference" and not result.log
    assert "[1000000, 10000000] needs 40000.0 GB of memory" in result.message


def test_timing_uses_fresh_inputs_and_reports_both_sides(tmp_path):
    def forward(side, seconds, expression):
        log = str(tmp_path / "calls")
        return f"""
        if x.dtype == torch.float32:
            open({log!r}, "a").write(f"{side} {{x.numpy().tobytes().hex()[:64]}}\\n")
        time.sleep({seconds})
        return {expression}
        """

    problem = Problem("x", "torch.rand(100, 100)", forward("reference", 0, "(x + x).sin()"))
    case = Case(problem, forward("candidate", 0.004, "(x * 2).sin_()"))
    result = case.verify(tmp_path, trace=tmp_path / "trace.json", variants=[], **TIMED)
    reference, candidate = result.measurements["reference"], result.measurements["candidate"]
    assert candidate.time_us > 4000
    assert result.speedup == pytest.approx(reference.time_us / candidate.time_us)
    assert reference.speedup_interval[0] < result.speedup < reference.speedup_interval[1]
    assert reference.kernels == {"aten::add": 1, "aten::sin": 1}
    assert candidate.kernels == {"aten::mul": 1, "aten::sin_": 1}
    assert (reference.peak_bytes // 40000, candidate.peak_bytes // 40000) == (2, 1)

    calls = [line.split() for line in (tmp_path / "calls").read_text().splitlines()]
    contents = [content for side, content in calls if side == "candidate"]
    assert len(contents) - len(set(contents)) == 1  # The repeat that looks for a cache.
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {(0, "aten::add"), (1, "aten::mul")} <= {(e["pid"], e["name"]) for e in events}


def test_inputs_stay_fresh_when_the_pool_runs_out():
    import torch

    from moekit.tools.verify.shared.pool import InputPool

    pool = InputPool()
    pool.draws = [[torch.rand(4, 4).triu(), torch.randint(9, (4,)).float(), 7] for _ in range(2)]
    calls = [pool.inputs(number) for number in range(200)]
    assert len({matrix.numpy().tobytes() for matrix, _, _ in calls}) == 200
    for matrix, labels, number in calls:
        assert matrix.equal(matrix.triu()) and labels.equal(labels.round()) and number == 7


@pytest.mark.slow
def test_torch_compile_is_a_third_side(tmp_path):
    result = Case(corpus.TALL, "F.silu(x)").verify(tmp_path, compile=True, **TIMED)
    assert list(result.measurements) == ["reference", "torch.compile", "candidate"]
    assert result.measurements["torch.compile"].speedup > 0


@pytest.mark.slow
def test_cpp_extension_builds_after_a_killed_build(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "builds"))
    top = """
    import ctypes
    from torch.utils.cpp_extension import load_inline
    code = 'extern "C" void relu(float* y, int n) { while (n--) if (y[n] < 0) y[n] = 0; }'
    path = load_inline("relu", code, is_python_module=False, no_implicit_headers=True)
    library = ctypes.CDLL(path)
    """
    forward = "y = x.clone()\nlibrary.relu(ctypes.c_void_p(y.data_ptr()), y.numel())\nreturn y"
    assert Case(RELU, forward, top=top).verify(tmp_path)
    [build] = (tmp_path / "builds").glob("*/relu")
    (build / "lock").touch()
    assert Case(RELU, forward, top=top).verify(tmp_path, timeout=120)


def test_set_reaches_derived_sizes_in_both_files(tmp_path):
    sizes = "rows, width = 1 << 40, 1 << 20\nshape: tuple = (rows, 2 * width)"
    problem = Problem("x", "torch.rand(shape)", "x.relu()", top=sizes)
    case = Case(problem, "assert x.shape == shape == (3, 10)\nreturn x.relu()", top=sizes)
    assert case.verify(tmp_path, set={"rows": 3, "width": 5})
    with pytest.raises(ValueError, match=r"cannot set height.*rows, shape, width"):
        case.verify(tmp_path, set={"height": 3})


def test_odd_files_and_paths(tmp_path):
    pytest.importorskip("triton")
    folder = tmp_path / "mes noyaux é 核"
    folder.mkdir()
    (folder / "neighbour.py").write_text("ONE = 1\n")
    (folder / "triton.py").write_text("raise SystemExit('hides the real one')\n")
    top = f"from neighbour import ONE  # größe 核\n{corpus.triton_relu()}"
    paths = Case(RELU, "relu(x) * ONE", top=top).write(folder)
    for path in paths:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    result = verify(*paths, **QUICK)
    assert result, str(result)


BROKEN = {
    "raises": (Problem("x", "torch.rand(2, 3)", "x @ x"), "cannot be multiplied"),
    "does_not_parse": (Problem("x", "torch.rand(3)", "x +"), "SyntaxError"),
    "dies": (Problem("x", "torch.rand(3)", "os.kill(os.getpid(), 6)"), "SIGABRT"),
    "hangs": (Problem("x", "torch.rand(3)", "time.sleep(1000)"), "took over 1 s"),
    "too_large": (Problem("x", "torch.rand(1 << 58)", "x"), "--set"),
    "all_nan": (Problem("x", "torch.rand(3)", "(-x).log()"), "all NaN"),
    "no_output": (Problem("x", "torch.rand(3)", "None"), "no values"),
    "keeps_state_outside_the_model": (
        Problem("x", "torch.rand(70)", "seen.append(x)\nreturn x * len(seen)", top="seen = []"),
        "differs between two calls",
    ),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_reference_is_blamed(name, tmp_path):
    problem, says = BROKEN[name]
    result = Case(problem, "x").verify(tmp_path, timeout=1 if name == "hangs" else 300)
    assert (result.status, result.exit_status) == ("broken_reference", 2)
    assert says in str(result)


def test_missing_classes_are_named(tmp_path):
    reference, candidate = Case(RELU, "x").write(tmp_path)
    assert "does not define ModelNew" in verify(reference, reference, **QUICK).message
    reference.write_text(reference.read_text() + "ModelNew = Model\n")
    (tmp_path / "empty.py").touch()
    assert "does not define ModelNew" in verify(reference, tmp_path / "empty.py", **QUICK).message
    assert verify(candidate, candidate, **QUICK).status == "broken_reference"


def test_overrides_tighten_as_well_as_loosen(tmp_path):
    case = Case(corpus.TANH, "2 * (2 * x).sigmoid() - 1")
    assert not case.verify(tmp_path, row_tolerance=1e-8)
    assert not case.verify(tmp_path, element_tolerance=1e-8)
    assert Case(corpus.TANH, "x.tanh()").verify(tmp_path, row_tolerance=0)


def test_checks_can_be_narrowed(tmp_path):
    assert Case(RELU, "x.abs()").verify(tmp_path, variants=["nudged"])
    no_affine = Case(corpus.LAYER_NORM, "F.layer_norm(x, (128,))")
    assert no_affine.verify(tmp_path, vary_parameters=False)


def test_bad_usage_raises(tmp_path):
    paths = Case(RELU, "x").write(tmp_path)
    with pytest.raises(FileNotFoundError):
        verify(paths[0], tmp_path / "missing.py")
    with pytest.raises(ValueError, match="no device called"):
        verify(*paths, device="abacus")
    with pytest.raises(ValueError, match="cannot write"):
        verify(*paths, output=tmp_path, **QUICK)
    with pytest.raises(ValueError, match="contradicts"):
        verify(*paths, device="cuda:1", device_id=0)
    with pytest.raises(TypeError, match="runtimes"):
        verify(*paths, runtimes=3)
    if importlib.util.find_spec("torch_npu") is None:
        with pytest.raises(ValueError, match="needs the torch_npu"):
            verify(*paths, device="npu")
