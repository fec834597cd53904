"""Helpers for all tests: `from tests import support`."""

import os
import subprocess
import sys
from pathlib import Path

# The checkout, or under Bazel its image in the runfiles, which holds the target's `data`.
ROOT = (
    Path(os.environ["TEST_SRCDIR"], "moekit")
    if "TEST_SRCDIR" in os.environ
    else Path(__file__).resolve().parents[1]
)


def run(*command, env=None, **options):
    """Runs a program to its end and captures its text. `env` adds to the environment."""
    return subprocess.run(
        [str(word) for word in command],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        check=False,
        **options,
    )


def run_python(*arguments, **options):
    """Runs a new interpreter that imports the same moekit, as in `run_python("-m", module)`."""
    return run(sys.executable, *arguments, **options)
