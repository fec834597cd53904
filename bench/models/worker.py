"""Runs an engine in a process of its own, so that its memory and its threads are its own."""

import abc
import dataclasses
import importlib
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import numpy as np

from moekit._machine import unbound

# A value for each of an engine's settings.
Variant = dict[str, str]


@dataclasses.dataclass(frozen=True)
class Case:
    """Every engine gets the same tokens, so none samples and all route alike.

    Prefill times its one row. In decode each row is a sequence that follows `context`, and all
    its tokens but the first are timed.
    """

    phase: str
    rows: tuple[tuple[int, ...], ...]
    context: tuple[int, ...] = ()

    @property
    def tokens(self) -> int:
        """The timed ones of each row."""
        return len(self.rows[0]) - (self.phase == "decode")

    @property
    def label(self) -> str:
        if self.phase == "prefill":
            return f"prefill of {self.tokens}"
        return f"decode after {len(self.context)}, batch {len(self.rows)}"


class Engine(abc.ABC):
    """One implementation with one weight format. Imports belong in the constructor."""

    @abc.abstractmethod
    def load(self, source: Any) -> None:
        """Loads the model, and runs one token: a loader that maps its file has yet to read it."""

    def settings(self, case: Case) -> Mapping[str, Sequence[str]]:
        """The values worth trying for each setting, with the likeliest first."""
        return {}

    @abc.abstractmethod
    def select(self, case: Case, variant: Variant) -> None:
        """Prepares for the methods below, and fills the case's context if it has not yet."""

    @abc.abstractmethod
    def prefill_seconds(self, tokens: Sequence[int]) -> float: ...

    @abc.abstractmethod
    def prefill_logits(self, tokens: Sequence[int], outputs: int) -> np.ndarray:
        """The logits after each of the last `outputs` tokens."""

    @abc.abstractmethod
    def decode(self, rows: Sequence[Sequence[int]], logits: list[np.ndarray] | None) -> float:
        """Returns the timed tokens' seconds, and appends the last row's logits after each."""

    @abc.abstractmethod
    def token_bytes(self) -> float:
        """The weights that one token reads, and one sequence's cache after the last `decode`."""

    def decode_logits(self, rows: Sequence[Sequence[int]]) -> np.ndarray:
        logits: list[np.ndarray] = []
        self.decode(rows, logits)
        return np.stack(logits)

    def seconds_to_load(self, source: Any) -> float:
        start = time.perf_counter()
        self.load(source)
        return time.perf_counter() - start

    def first_token_seconds(self) -> float | None:
        """The part of the last `load` that came after the model was in memory, if it is known."""
        return None

    def peak_memory_bytes(self) -> int | None:
        # Not getrusage, whose peak starts at the parent's.
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
        return None


class EngineFailed(Exception):
    """The engine raised an error, or its process died."""


class Worker:
    """`engine` is "module:Class". `call` runs one of its methods.

    The engine starts while the caller goes on, so the first call reports a failure to start.
    """

    def __init__(
        self, engine: str, options: Mapping[str, Any], environment: Mapping[str, str]
    ) -> None:
        self._connection, theirs = Pipe()
        with theirs, unbound():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env={**os.environ, **environment},
                pass_fds=[theirs.fileno()],
                stdout=sys.stderr,
            )
        self._connection.send((engine, (options,)))
        self._starting = True

    def call(self, method: str, *arguments: Any) -> Any:
        if self._starting:
            self._starting = False
            self._exchange(None)
        return self._exchange((method, arguments))

    def _exchange(self, request: object) -> Any:
        try:
            if request:
                self._connection.send(request)
            error, result = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            cause = " (out of memory?)" if status == -signal.SIGKILL else ""
            raise EngineFailed(f"its process ended with status {status}{cause}") from None
        if error is not None:
            raise EngineFailed(error)
        return result

    def close(self) -> None:
        self._process.terminate()
        # An idle worker may sleep through the signal: NVRTC, for one, makes reads restart after it.
        self._connection.close()
        self._process.wait()


def _serve(connection: Connection) -> None:
    # The parent decides when to stop, and an exception lets temporary files be removed.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    engine = None
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            if engine is None:
                module, name = method.split(":")
                engine = getattr(importlib.import_module(module), name)(**arguments[0])
                result = None
            else:
                result = getattr(engine, method)(*arguments)
        except Exception as error:  # The parent reports it.
            connection.send((traceback.format_exception_only(error)[-1].strip(), None))
        else:
            connection.send((None, result))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
