"""Starts the reference's and the candidate's processes, and reports their crashes and time-outs."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil
import torch

from moekit.tools.verify.candidate_process import CandidateProcess, Died, serve
from moekit.tools.verify.options import BadUsage, Job
from moekit.tools.verify.reference_process.main import Finished, Retry, Step, Verification
from moekit.tools.verify.result import Result, Status
from moekit.tools.verify.shared import messages, source
from moekit.tools.verify.watchdog_process import recording

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.2
_EXIT_SECONDS = 10
_LOG_BYTES = 8000
_LOG_LINES = 30


def find_devices(kind: str, _: Connection) -> tuple[str, int]:
    """Resolves "auto", and counts the devices."""
    if kind == "auto":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        kind = accelerator.type if accelerator else "cpu"
    if kind == "npu":
        try:
            __import__("torch_npu")
        except ImportError as error:
            raise BadUsage(f"device npu needs the torch_npu package: {error}") from error
    try:
        module = torch.get_device_module(kind)
    except RuntimeError as error:
        raise BadUsage(f"torch knows no device called {kind}") from error
    if not module.is_available():
        raise BadUsage(f"this machine has no {kind} device")
    return kind, module.device_count()


def share_sizes(
    request: tuple[Sequence[Sequence[Path]], Mapping[str, Any]], _: Connection
) -> list[dict[str, Any]]:
    """Gives each pair the overrides that it assigns. One that no pair assigns is a mistake."""
    pairs, sizes = request
    names = [source.assigned_names(pair) for pair in pairs]
    for name in sizes:
        if not any(known is None or name in known for known in names):
            choices = ", ".join(sorted({other for known in names for other in known or ()}))
            raise BadUsage(f"cannot set {name}: the files assign only {choices or 'nothing'}")
    return [{name: sizes[name] for name in sizes if name in (known or ())} for known in names]


def run_job(job: Job, caller: Connection) -> Result:
    share_sizes(([(job.reference, job.candidate)], job.options.set), caller)
    fingerprint = job.fingerprint()
    for path in filter(None, (job.output, job.trace)):
        # A bad path should fail before the work, not after.
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path if path.exists() else path.parent, os.W_OK) or path.is_dir():
            raise BadUsage(f"cannot write a file at {path}")
    # Orphans of the candidate come here, where they can be found and ended.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    fatal: list[str] = []
    while isinstance(outcome := _attempt(job, fatal, caller), Retry):
        fatal.append(outcome.variant)
    if job.output:
        recording.record(job, fingerprint, outcome)
    return outcome.result


class _Child:
    def __init__(self, target: Callable[[], None], close: Sequence[Any]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the child)
        self.process = multiprocessing.get_context("fork").Process(
            target=self._run, args=(target, close)
        )
        self.process.start()

    def _run(self, target: Callable[[], None], close: Sequence[Any]) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        for end in close:
            end.close()
        for stream in (sys.stdout, sys.stderr):
            os.dup2(self._log.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True, errors="replace")  # type: ignore[union-attr]
        faulthandler.enable(all_threads=False)
        faulthandler.register(signal.SIGUSR1, all_threads=False)
        target()

    def log(self) -> str:
        descriptor = self._log.fileno()
        tail = os.pread(descriptor, _LOG_BYTES, max(os.fstat(descriptor).st_size - _LOG_BYTES, 0))
        ours = ("Extension modules:", f'  File "{Path(__file__).parents[1]}/', '  File "<string>"')
        lines = [
            line
            for line in tail.decode(errors="replace").splitlines()
            if line.strip() and not line.startswith(ours) and "/multiprocessing/" not in line
        ]
        return "\n".join(lines[-_LOG_LINES:])

    def dump_stack(self) -> None:
        if self.process.pid and self.process.is_alive():
            os.kill(self.process.pid, signal.SIGUSR1)
            self.process.join(_POLL_SECONDS)

    def death(self) -> tuple[Status, str]:
        self.process.join(_POLL_SECONDS * 5)
        code = self.process.exitcode
        if code == -signal.SIGKILL:
            return "out_of_memory", "was killed by SIGKILL, as happens when memory runs out,"
        if code is not None and code < 0:
            return "crashed", f"died of {signal.Signals(-code).name}"
        return "crashed", "stopped answering" if code is None else f"exited with status {code}"


def _attempt(job: Job, fatal: Sequence[str], caller: Connection) -> Finished | Retry:
    left, right = messages.pipe()
    reports, reporter = multiprocessing.Pipe(duplex=False)
    try:
        candidate = _Child(lambda: serve(job, right), [caller, left, reports, reporter])
        pid = candidate.process.pid
        assert pid is not None
        verification = Verification(job, CandidateProcess(left, pid), reporter)
        reference = _Child(lambda: reporter.send(verification.run(fatal)), [caller, right, reports])
        for end in (left, right, reporter):
            end.close()
        return _watch(job, {"reference": reference, "candidate": candidate}, reports, caller)
    finally:
        _end_descendants()


def _watch(
    job: Job, children: Mapping[str, _Child], reports: Connection, caller: Connection
) -> Finished | Retry:
    step, since = Step("reference", "starting"), time.monotonic()

    def failure(side: str, status: Status, what: str, cause: str | None = None) -> Finished:
        status = status if side == "candidate" else "broken_reference"
        message = f"the {side} {what} while {step.doing}"
        log = children[side].log()
        return Finished(Result(job.name, status, message, cause=cause, log=log), step.device)

    while True:
        ready = wait([reports, caller], _POLL_SECONDS)
        if caller in ready:
            raise ConnectionAbortedError("the caller has gone")
        if reports in ready:
            try:
                report = reports.recv()
            except EOFError:
                return failure("reference", *children["reference"].death())
            if isinstance(report, Step):
                step, since = report, time.monotonic()
            elif isinstance(report, Died):
                return failure("candidate", *children["candidate"].death())
            else:
                outcome: Finished | Retry = report
                return outcome
        elif not children[step.side].process.is_alive():
            return failure(step.side, *children[step.side].death())
        elif time.monotonic() - since > job.options.timeout:
            children[step.side].dump_stack()
            what = f"took over {job.options.timeout:g} s"
            return failure(step.side, "timed_out", what, "it hangs, or needs a longer --timeout")


def _end_descendants() -> None:
    # Waiting frees the device's memory before the next pair starts.
    deadline = time.monotonic() + _EXIT_SECONDS
    while (processes := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=_POLL_SECONDS)
