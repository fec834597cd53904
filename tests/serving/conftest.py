import io
import sys

import pytest
from absl.testing import flagsaver

from moekit import _cli
from moekit.tools import chat


@pytest.fixture
def piped(monkeypatch, capsys):
    """Runs `moekit chat` in this process, and returns its status, its output and its errors."""

    def run(text, *arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        with flagsaver.flagsaver(), pytest.raises(SystemExit) as end:
            capsys.readouterr()
            _cli.run(chat.main, ["moekit chat", "--device=cpu", *map(str, arguments)])
        return end.value.code, *capsys.readouterr()

    return run
