import pytest

from moekit.tools import verify
from moekit.tools.verify.folders import pair_files
from moekit.tools.verify.result import Measurement, Result, Summary
from tests.verify.corpus import QUICK, RELU, Case, Problem


def write(root, cases):
    for name, case in cases.items():
        for folder, side in (("references", case.problem), ("candidates", case)):
            (root / folder).mkdir(exist_ok=True)
            (root / folder / f"{name}.py").write_text(side.source())
    return root / "references", root / "candidates"


def test_pairing(tmp_path):
    references = ["relu", "relu_backward", "19_ReLU", "1_Matmul", "deep/relu", "lonely", "_shared"]
    partners = {
        "deep/relu": "deep/relu",
        "level_1_problem_19_sample_0_kernel": "19_ReLU",
        "relu": "relu",
        "relu_backward_v2": "relu_backward",
        "relu_triton": "relu",
    }
    # The candidates lie inside the references' folder.
    for name in references + [f"new/{name}" for name in (*partners, "relux", "_shared")]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.py").touch()
    pairs, unpaired = pair_files(tmp_path, tmp_path / "new")
    assert pairs == [(tmp_path / f"{r}.py", tmp_path / f"new/{c}.py") for c, r in partners.items()]
    assert [path.stem for path in unpaired] == ["1_Matmul", "lonely", "relux"]


def test_survives_crashes_and_resumes(tmp_path):
    folders = write(
        tmp_path,
        {
            "a": Case(RELU, "os.kill(os.getpid(), 11)"),
            "b": Case(Problem("x", "torch.rand(n, 9)", "x * 2", top="n = 1 << 50"), "x + x"),
            "c": Case(RELU, "x"),
            "d": Case(Problem("x", "1 / 0", "x"), "x"),
        },
    )
    options = {**QUICK, "output": tmp_path / "results.jsonl", "set": {"n": 4}}

    def interrupt(result):
        if result.name == "b":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        verify(*folders, on_result=interrupt, **options)
    with options["output"].open("a") as file:
        file.write('{"fingerprint": "cut sho')

    summary = verify(*folders, **options)
    assert [r.status for r in summary.results] == ["crashed", "right", "wrong", "broken_reference"]
    assert (summary.resumed, summary.exit_status) == (2, 1)
    assert "pass rate: 33% (1 of 3)" in str(summary)

    write(tmp_path, {"a": Case(RELU, "x.relu()"), "c": Case(RELU, "x.relu()")})
    summary = verify(*folders, **options)
    assert (summary.resumed, summary.pass_rate, summary.exit_status) == (2, 1, 2)
    assert verify(*folders, **options, seeds=1).resumed == 0


def test_each_device_id_gets_a_worker(tmp_path):
    def waits_for(own, other):
        top = f"""
        open({str(tmp_path / own)!r}, "w")
        while not os.path.exists({str(tmp_path / other)!r}):
            time.sleep(0.01)
        """
        return Case(RELU, "x.relu()", top=top)

    folders = write(tmp_path, {"a": waits_for("a", "b"), "b": waits_for("b", "a")})
    assert verify(*folders, device_id=[0, 1], timeout=120, **QUICK).pass_rate == 1


def test_folders_without_a_pair_or_a_size_are_bad_usage(tmp_path):
    references, candidates = write(tmp_path, {"a": Case(RELU, "x")})
    with pytest.raises(ValueError, match="cannot set n"):
        verify(references, candidates, set={"n": 1}, **QUICK)
    (candidates / "a.py").rename(candidates / "b.py")
    with pytest.raises(ValueError, match="no file"):
        verify(references, candidates, **QUICK)


def test_the_summary_names_problems_that_a_constant_would_pass(tmp_path):
    constant = Case(Problem("x", "torch.rand(70)", "x * 0 + 1"), "torch.ones(70)")
    summary = verify(*write(tmp_path, {"a": Case(RELU, "x.relu()"), "b": constant}), **QUICK)
    assert str(summary).endswith("does not depend on the inputs: b")


def test_faster_means_beyond_the_noise():
    def timed(speedup, low):
        measurement = Measurement(1.0, speedup=speedup, speedup_interval=(low, 9.0))
        return Result("op", "right", "", measurements={"reference": measurement})

    summary = Summary([timed(2, 1.5), timed(1.1, 0.9), timed(0.5, 0.4), Result("op", "wrong", "")])
    assert (summary.pass_rate, summary.faster_share) == (0.75, 0.25)
