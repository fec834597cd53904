"""Runs an engine in a process of its own, so that its memory and its threads are its own."""

import abc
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
from typing import Any, ClassVar

import numpy as np


class Engine(abc.ABC):
    """One implementation with one weight format, running one sequence."""

    # The settings worth trying in each phase. An engine starts in the first.
    variants: ClassVar[Mapping[str, Sequence[str]]] = {"prefill": [""], "decode": [""]}

    @abc.abstractmethod
    def load(self) -> None:
        """The timed part of starting; imports belong in the constructor."""

    def select(self, variant: str) -> None:  # noqa: B027
        """Switches to one of `variants`, if there are several."""

    @abc.abstractmethod
    def run(self, tokens: Sequence[int], *, restart: bool, outputs: int = 1) -> Any:
        """Appends to the sequence, or starts anew. Returns the logits of the last `outputs`."""

    def as_numpy(self, logits: Any) -> np.ndarray:
        return np.asarray(logits)

    def prefill(self, tokens: Sequence[int]) -> None:
        self.run(tokens, restart=True)

    def decode(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self.run([token], restart=False)

    def prefill_logits(self, tokens: Sequence[int]) -> np.ndarray:
        return self.as_numpy(self.run(tokens, restart=True, outputs=len(tokens)))

    def decode_logits(self, tokens: Sequence[int]) -> np.ndarray:
        return np.concatenate([self.as_numpy(self.run([t], restart=False)) for t in tokens])

    def seconds_to_first_logits(self, token: int) -> float:
        """With one token, because a loader that maps its file has yet to read it."""
        start = time.perf_counter()
        self.load()
        self.prefill([token])
        return time.perf_counter() - start

    def list_variants(self) -> Mapping[str, Sequence[str]]:
        return self.variants

    def peak_memory_bytes(self) -> int | None:
        # Not getrusage, whose peak starts at the parent's.
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
        return None


class EngineFailed(Exception):
    """The engine raised an error, or its process died."""


class Worker:
    """`engine` is "module:Class". `call` runs one of its methods."""

    def __init__(
        self, engine: str, options: Mapping[str, Any], environment: Mapping[str, str]
    ) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env={**os.environ, **environment},
                pass_fds=[theirs.fileno()],
                stdout=sys.stderr,
            )
        try:
            self.call(engine, options)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            self._connection.send((method, arguments))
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
