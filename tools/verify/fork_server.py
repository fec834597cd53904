"""A process that imports torch once and forks for each request, which then starts in milliseconds.

It never computes or touches a device, since neither thread pools nor drivers survive a fork.
multiprocessing's own fork server would import the caller's main script again in every child.
"""

import atexit
import contextlib
import importlib
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from moekit._cli import UsageError
from moekit._machine import unbound
from moekit.tools.verify.options import BadUsage

# Libraries read these as they load, so a change needs a new server.
_READ_AT_IMPORT = ("OMP_", "MKL_", "OPENBLAS_", "TORCH", "PYTORCH", "CUDA", "ASCEND", "LD_")


class _Server:
    def __init__(self) -> None:
        self.identity = _identity()
        self.control, theirs = socket.socketpair()
        path = [os.path.abspath(entry) for entry in sys.path]
        program = f"import sys; sys.path[:] = {path!r}; from {__name__} import serve; serve()"
        with theirs, unbound():
            self.process = subprocess.Popen(
                [sys.executable, "-c", program], stdin=theirs.fileno(), stdout=subprocess.DEVNULL
            )
        atexit.register(self.stop)

    def stop(self) -> None:
        """Requests that are under way go on without it."""
        self.control.close()
        self.process.kill()
        self.process.wait()


_server: _Server | None = None
_lock = threading.Lock()


def _identity() -> object:
    return os.getpid(), {k: v for k, v in os.environ.items() if k.startswith(_READ_AT_IMPORT)}


def _running_server() -> _Server:
    global _server
    if _server is None or _server.identity != _identity() or _server.process.poll() is not None:
        if _server is not None:
            _server.control.close()
        _server = _Server()
    return _server


class Request:
    """Calls a function of the watchdog in a new process. Closing `connection` cancels it."""

    def __init__(self, function: str, argument: Any) -> None:
        ours, theirs = socket.socketpair()
        with _lock, theirs:
            socket.send_fds(_running_server().control, [b"."], [theirs.fileno()])
        self.connection = Connection(ours.detach())
        self.connection.send((dict(os.environ), os.getcwd(), sys.path))
        self.connection.send((function, argument))

    def wait(self) -> Any:
        with self.connection:
            try:
                answer = self.connection.recv()
            except (EOFError, ConnectionError):
                raise RuntimeError("the verifier's watchdog ended without an answer") from None
        if isinstance(answer, Exception):
            raise answer
        return answer


def serve() -> NoReturn:
    """Forks for each socket that arrives on standard input, until the caller closes that."""
    # Ctrl-C reaches the caller too, which cancels its requests.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    watchdog = importlib.import_module("moekit.tools.verify.watchdog_process.main")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        if os.fork() == 0:
            try:
                control.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.set_inheritable(descriptors[0], False)
                _answer(Connection(descriptors[0]), watchdog)
            finally:
                os._exit(0)
        os.close(descriptors[0])
    os._exit(0)


def _answer(caller: Connection, watchdog: Any) -> None:
    try:
        environment, directory, sys.path[:] = caller.recv()
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(directory)
        function, argument = caller.recv()
        answer = getattr(watchdog, function)(argument, caller)
    except (BadUsage, UsageError, OSError) as error:
        answer = BadUsage(str(error))
    except Exception:
        answer = RuntimeError(f"the verifier failed:\n{traceback.format_exc()}")
    with contextlib.suppress(ConnectionError):
        caller.send(answer)
