"""The candidate's process, and a handle on it. No expected output ever enters that process."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from moekit._machine import is_out_of_memory
from moekit.tools.verify.options import Job
from moekit.tools.verify.result import Status
from moekit.tools.verify.shared import messages, source
from moekit.tools.verify.shared.model import LoadedModel, prepare_process
from moekit.tools.verify.shared.tensors import Refused


class Died(Exception):
    """The candidate's process has ended. Only the watchdog can tell how."""


class Failed(Exception):
    """The candidate raised: (status, summary, traceback)."""


def serve(job: Job, channel: messages.Channel) -> None:
    # If memory runs out, the kernel should pick this process.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    model = LoadedModel(job, prepare_process(job))

    def call(method: str, arguments: Any, keywords: Any) -> Any:
        # In a function, so that the arguments are freed before the answer is sent.
        return getattr(model, method)(*arguments, **keywords)

    while True:
        try:
            channel.send(call(*channel.receive()))
        except Refused as error:
            channel.send(Failed("wrong", str(error), ""))
        except Exception as error:
            status: Status = "out_of_memory" if is_out_of_memory(error) else "crashed"
            channel.send(Failed(status, *source.describe(error)))


class CandidateProcess:
    """The handle, which the reference's process holds."""

    def __init__(self, channel: messages.Channel, pid: int) -> None:
        self._channel, self._pid = channel, pid

    def call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Calls a method of the candidate's LoadedModel."""
        try:
            self._channel.send((method, arguments, keywords))
            answer = self._channel.receive()
        except (EOFError, ConnectionError):
            raise Died from None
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
            raise Died from None
