"""`moekit verify` as a user runs it."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests import support
from tests.verify.corpus import RELU, Case, Problem

COMMAND = ("-m", "moekit.tools._command", "verify")
SIZED = Problem("x", "torch.rand(rows, 70)", "x.relu()", top="rows = 1 << 50\nmode = 'a'")


def run(*arguments, **options):
    return support.run_python(*COMMAND, *arguments, **options)


def test_no_files_run_the_triton_example():
    pytest.importorskip("triton")
    done = run("--device=cpu")
    assert done.returncode == 0, done.stderr
    assert "RIGHT" in done.stdout and "interpreter" in done.stdout
    assert "speed-up" not in done.stdout


def test_right_pair_is_timed_and_recorded(tmp_path):
    case = Case(SIZED, "assert mode == 'b'\nreturn x.clamp(min=0)", top="mode = 'a'")
    case.write(tmp_path)
    done = run(
        *("--torch-code-path", "reference.py", "--triton-code-path", "candidate.py"),
        *("--op-name", "my op", "--device", "cpu", "--device-id", "0", "--output", "out/r.jsonl"),
        *("--run-times", "4", "--warmup-times", "1", "--set", "rows=8", "--set", "mode=b"),
        env={"TORCH_CODE_PATH": "missing.py", "BUILD_WORKING_DIRECTORY": str(tmp_path)},
    )
    assert (done.returncode, done.stderr) == (0, "")
    for text in ("my op: RIGHT", " us ", "speed-up", "peak memory", "1 x aten::clamp"):
        assert text in done.stdout
    records = [json.loads(line) for line in (tmp_path / "out/r.jsonl").read_text().splitlines()]
    assert [(r["implementation"], r["status"], r["iterations"]) for r in records] == [
        ("reference", "ok", 4),
        ("candidate", "ok", 4),
    ]


def test_variables_name_the_files_and_a_wrong_candidate_exits_with_1(tmp_path):
    reference, candidate = Case(RELU, "x + 1").write(tmp_path)
    env = {"TORCH_CODE_PATH": str(reference), "TRITON_CODE_PATH": str(candidate), "DEVICE_ID": "0"}
    done = run("--device=cpu", env=env)
    assert done.returncode == 1
    for text in ("WRONG", "output in call 1", "got 1.", "expected 0.", "likely cause"):
        assert text in done.stdout


def test_broken_reference_exits_with_2(tmp_path):
    reference, candidate = Case(Problem("x", "1 / 0", "x"), "x").write(tmp_path)
    done = run("--reference", reference, "--candidate", candidate, "--device=cpu")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "the reference failed" in done.stderr
    assert "ZeroDivisionError: division by zero (reference.py, line " in done.stderr


@pytest.mark.parametrize(
    ("arguments", "env", "says"),
    [
        (["--reference=missing.py", "--candidate=missing.py"], {}, "missing.py does not exist"),
        ([], {"TORCH_CODE_PATH": "gone.py", "TRITON_CODE_PATH": "gone.py"}, "gone.py does not"),
        (["--reference=", "--candidate="], {}, "no reference"),
        ([f"--reference={__file__}"], {}, "no candidate"),
        ([f"--reference={__file__}", "--candidate=."], {}, "two files or two folders"),
        (["a.py", "b.py"], {}, "unexpected argument"),
        (["--set=N"], {}, "NAME=VALUE"),
        (["--dtype=int8"], {}, "dtype must be"),
        (["--row-tolerance=1"], {}, "all-zero output"),
        (["--run-times=-1"], {}, "run_times"),
        (["--timeout=nan"], {}, "timeout"),
        (["--variants=huge"], {}, "variants takes"),
        ([], {"DEVICE_ID": "first"}, "device id"),
    ],
)
def test_bad_usage_gets_one_line(arguments, env, says):
    done = run(*arguments, env=env)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert says in done.stderr


def test_interrupt_ends_the_candidate_and_its_children(tmp_path):
    forward = f"""
    child = subprocess.Popen(["sleep", "1000"])
    open({str(tmp_path / "new")!r}, "w").write(f"{{os.getpid()}} {{child.pid}}")
    os.rename({str(tmp_path / "new")!r}, {str(tmp_path / "pids")!r})
    return child.wait()
    """
    reference, candidate = Case(RELU, forward, top="import subprocess").write(tmp_path)
    flags = [f"--reference={reference}", f"--candidate={candidate}", "--device=cpu"]
    command = subprocess.Popen(
        [sys.executable, *COMMAND, *flags],
        # A shell ignores SIGINT in background jobs, and that is inherited.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not (tmp_path / "pids").exists():
        assert command.poll() is None
        time.sleep(0.05)
    processes = [psutil.Process(int(pid)) for pid in (tmp_path / "pids").read_text().split()]
    command.send_signal(signal.SIGINT)
    assert command.wait(60) == 130
    assert not psutil.wait_procs(processes, timeout=60)[1]
