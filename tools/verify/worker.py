"""The candidate's process, and the judge's handle on it. No expected output ever enters it."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

from moekit.tools.verify import source, wire
from moekit.tools.verify.options import Job
from moekit.tools.verify.result import Status
from moekit.tools.verify.runner import Runner, prepare_process
from moekit.tools.verify.tensors import Refused

_OUT_OF_MEMORY_TEXTS = ("can't allocate memory", "out of memory", "bad_alloc")


class Lost(Exception):
    """The worker has gone. Only the supervisor can tell how."""


class Failed(Exception):
    """The candidate raised: (status, summary, traceback)."""


def is_out_of_memory(error: BaseException) -> bool:
    known = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return known or any(text in str(error) for text in _OUT_OF_MEMORY_TEXTS)


def serve(job: Job, channel: socket.socket) -> None:
    # If memory runs out, the kernel should pick this process.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    runner = Runner(job, prepare_process(job))
    while True:
        try:
            method, arguments, keywords = wire.receive(channel)
            wire.send(channel, getattr(runner, method)(*arguments, **keywords))
        except Refused as error:
            wire.send(channel, Failed("wrong", str(error), ""))
        except Exception as error:
            status: Status = "out_of_memory" if is_out_of_memory(error) else "crashed"
            wire.send(channel, Failed(status, *source.describe(error)))


class Worker:
    def __init__(self, channel: socket.socket, pid: int) -> None:
        self._channel, self._pid = channel, pid

    def call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Calls a method of the candidate's Runner."""
        try:
            wire.send(self._channel, (method, arguments, keywords))
            answer = wire.receive(self._channel)
        except (EOFError, ConnectionError):
            raise Lost from None
        if isinstance(answer, Failed):
            raise answer
        return answer

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps the candidate's threads from slowing the reference down."""
        try:
            process = psutil.Process(self._pid)
            process.suspend()
            yield
            process.resume()
        except psutil.NoSuchProcess:
            raise Lost from None
