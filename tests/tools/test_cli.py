"""The shared runner and the `moekit` command, in real processes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import moekit
from tests import support

PROGRAM = '''
"""Echoes its input."""
import json, os, signal
from absl import flags
from moekit import _cli

flags.DEFINE_integer("top_k", 1, "Experts a token.")
flags.DEFINE_bool("dry_run", True, "Do nothing.")
flags.DEFINE_string("note", "", "Any text.")

def main(argv):
    match argv[1:]:
        case ["usage"]: raise _cli.UsageError("bad\\n  shape")
        case ["wrong"]: raise _cli.WrongResult("row 3")
        case ["missing"]: open("absent.jsonl")
        case ["hungry"]: raise MemoryError
        case ["torch"]: raise RuntimeError("CUDA out of memory.\\nTried 9 GiB")
        case ["bug"]: raise KeyError("oops")
        case ["status"]: return 1
        case ["interrupt"]: signal.default_int_handler(signal.SIGINT, None)
    print(json.dumps({**flags.FLAGS.flag_values_dict(), "rest": argv[1:], "cwd": os.getcwd()}))

if __name__ == "__main__":
    _cli.run(main)
'''


@pytest.fixture
def program(tmp_path):
    path = tmp_path / "echo.py"
    path.write_text(PROGRAM)
    return path


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--top-k=3", "--no-dry-run"], {"top_k": 3, "dry_run": False}),
        (["--top_k", "-3", "--nodry_run"], {"top_k": -3, "dry_run": False}),
        (["--note=a-b=c", "--dry-run", "x"], {"note": "a-b=c", "rest": ["x"]}),
        (["--note", "-a-b"], {"note": "-a-b"}),
        (["-1 1", "--top-k=2", "-.5", "--", "--a-b"], {"rest": ["-1 1", "-.5", "--a-b"]}),
    ],
)
def test_flags_and_positional_arguments(program, arguments, expected):
    assert expected.items() <= json.loads(support.run_python(program, *arguments).stdout).items()


def test_paths_are_the_callers_under_bazel_run(program, tmp_path):
    (tmp_path / "preset.flags").write_text("--top-k=5\n")
    env = {"BUILD_WORKING_DIRECTORY": str(tmp_path)}
    seen = json.loads(support.run_python(program, "--flagfile=preset.flags", env=env).stdout)
    assert (seen["cwd"], seen["top_k"]) == (str(tmp_path.resolve()), 5)


@pytest.mark.parametrize(
    ("argument", "status", "cause"),
    [
        ("usage", 2, "echo: error: bad shape"),
        ("missing", 2, "absent.jsonl"),
        ("--top_k=many", 2, "top_k"),
        ("--top_k", 2, "needs a value"),
        ("--unknown", 2, "unknown"),
        ("--flagfile=absent.flags", 2, "absent.flags"),
        ("hungry", 2, "out of memory"),
        ("torch", 2, "out of memory. Tried 9 GiB"),
        ("wrong", 1, "row 3"),
    ],
)
def test_errors_are_one_line(program, argument, status, cause):
    done = support.run_python(program, argument)
    (line,) = done.stderr.splitlines()
    assert done.returncode == status
    assert cause in line


@pytest.mark.parametrize(("argument", "status"), [("status", 1), ("interrupt", 130)])
def test_silent_exits(program, argument, status):
    done = support.run_python(program, argument)
    assert (done.returncode, done.stderr) == (status, "")


def test_a_bug_keeps_its_traceback_and_is_not_a_wrong_result(program):
    done = support.run_python(program, "bug")
    assert done.returncode == 70
    assert "Traceback" in done.stderr


def test_closed_pipe(program):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, program], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_help(program):
    done = support.run_python(program, "--help")
    assert done.returncode == 0
    assert "Echoes its input." in done.stdout
    assert "--top_k: Experts a token." in done.stdout


@pytest.fixture
def command(tmp_path):
    """`moekit`, in a copy of the package whose only commands are `bench cpu_moe` and `verify`."""
    package = tmp_path / "moekit"
    for folder in ("bench", "tools/verify"):
        (package / folder).mkdir(parents=True)
    for name in ("__init__.py", "_cli.py", "_machine.py", "tools/_command.py"):
        shutil.copy(Path(moekit.__file__).parent / name, package / name)
    for name in ("bench/cpu_moe.py", "tools/verify/__main__.py"):
        (package / name).write_text(PROGRAM)
    env = {"PYTHONPATH": str(tmp_path)}
    return lambda *words: support.run_python("-m", "moekit.tools._command", *words, env=env)


@pytest.mark.parametrize("words", [["bench", "cpu_moe"], ["bench", "cpu-moe"], ["verify"]])
def test_command_runs_its_module(command, words):
    seen = json.loads(command(*words, "--top-k=4", "file").stdout)
    assert (seen["top_k"], seen["rest"]) == (4, ["file"])


@pytest.mark.parametrize("words", [[], ["--help"], ["bench", "--help"]])
def test_command_lists_only_what_exists(command, words):
    done = command(*words)
    assert done.returncode == 0
    assert "bench cpu_moe" in done.stdout
    assert "gpu_moe" not in done.stdout


@pytest.mark.parametrize("words", [["bench"], ["bench", "gpu_moe"], ["nonsense"]])
def test_unknown_command_names_the_choices(command, words):
    done = command(*words)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert "choose from: bench cpu_moe" in line
