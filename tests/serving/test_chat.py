"""`moekit chat`: one real process on a terminal, and the rest in this one."""

import io
import os
import re
import select
import signal
import subprocess
import sys
import time

import psutil
import pytest

from moekit.kernels.models.serving import Source
from moekit.tools import chat
from moekit.tools._conversation import Conversation
from tests.models import tiny
from tests.serving import chatty


@pytest.mark.parametrize("model", [chatty.folder, chatty.packed])
def test_a_pipe_gets_only_the_answer(piped, model):
    status, out, err = piped("w10\nw11\n", model(), "--max_tokens=9", "--system=w70")
    messages = [{"role": "system", "content": "w70"}, *chatty.turns("w10 w11")]
    assert (status, out) == (0, chatty.answer(messages, 9) + "\n")
    assert re.search(r"6 prompt tokens.* 9 generated, [\d.]+ tokens/s", err)


def test_an_answer_ends_with_the_context(piped):
    options = "--context=10", "--dense_format=exact", "--temperature=0.7"
    status, out, _ = piped("w10 w11", chatty.folder(), *options)
    assert (status, len(out.split())) == (0, 6)


@pytest.mark.parametrize(
    ("text", "flag", "cause"),
    [
        (" \n", "--verify", "no prompt"),
        ("w9 " * 8, "--context=10", "the prompt has 10 tokens"),
        ("w9", "--gpu_experts=many", "a number or auto"),
        ("w9", "--dtype=int3", "dtype must be"),
        ("w9", f"--routing_counts={__file__}", "not a tensor"),
        ("w9", "--temperature=inf", "the temperature must be"),
        ("w9", "another", "give one model"),
    ],
)
def test_bad_input_is_one_line(piped, text, flag, cause):
    status, out, err = piped(text, chatty.folder(), flag)
    assert (status, out) == (2, "") and cause in err.splitlines()[-1]


def test_a_model_without_a_chat_template_is_refused(piped):
    status, _, err = piped("w9", tiny.published("mixtral"))
    assert status == 2 and "no chat template" in err


def test_a_full_context_does_not_end_the_chat(monkeypatch, capsys):
    lines = ["w10 w11", "w12", "/clear", "w10 w11"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    source = Source(str(chatty.packed()), device="cpu", context=10)
    chat._talk(Conversation(source, None, 100, None))
    out, err = capsys.readouterr()
    assert out.count(chatty.answer(chatty.turns("w10 w11"), 6)) == 2
    assert re.search("error: the prompt has 13 tokens.*\n.*/clear", err)


def test_a_chat_streams_survives_ctrl_c_and_keeps_its_cache():
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "moekit.tools._command", "chat", chatty.packed()]
    command += ["--max_tokens=9000", "--device=cpu", "--threads=1"]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)

    def read_until(pattern):
        seen = ""
        while not (match := re.search(pattern, seen, re.DOTALL)):
            assert select.select([ours], [], [], 240)[0], seen
            seen += os.read(ours, 65536).decode(errors="replace")
        return match

    def interrupted_turn():
        os.write(ours, b"w10 w11\n")
        read_until(r"(w\d+ ){5}")
        process.send_signal(signal.SIGINT)
        figures = read_until(r"\[(\d+) prompt tokens, (\d+) from the cache.*; (\d+) generated.*> ")
        return map(int, figures.groups())

    try:
        read_until("> ")
        prompt, reused, generated = interrupted_turn()
        assert (prompt, reused) == (4, 0) and 5 <= generated < 9000
        prompt, reused, _ = interrupted_turn()
        assert (prompt, reused) == (4 + generated + 4, 4 + generated - 1)
        os.write(ours, b"w9")
        read_until("w9")
        # Python's readline notices a signal only while it waits for a key, not just after an echo.
        while psutil.Process(process.pid).status() == psutil.STATUS_RUNNING:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        read_until("ends the chat.*> ")
        os.write(ours, b"/clear\n")
        read_until("> ")
        assert tuple(interrupted_turn())[:2] == (4, 3)
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
