"""The process that runs the reference and gives the verdict. No code of the candidate enters it."""

import dataclasses
import socket
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch

from moekit.bench.harness.stats import Timing
from moekit.tools.verify import interpreter, source, tensors, worker
from moekit.tools.verify.checker import Checker, FatalVariant, Wrong
from moekit.tools.verify.options import Job
from moekit.tools.verify.oracle import Oracle
from moekit.tools.verify.race import Race
from moekit.tools.verify.result import Measurement, Result, Status
from moekit.tools.verify.runner import Runner, prepare_process
from moekit.tools.verify.tensors import Refused

_SMALLER = "the problem is too large for this machine; --set NAME=VALUE overrides its sizes"


@dataclasses.dataclass(frozen=True)
class Step:
    """Tells the supervisor whom to blame if nothing more is heard."""

    side: str
    doing: str
    device: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Finished:
    result: Result
    device: Mapping[str, Any]
    timings: Mapping[str, Timing] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Retry:
    """Asks for new processes, which must leave this variant out."""

    variant: str


def main(
    job: Job, fatal: Sequence[str], channel: socket.socket, worker_pid: int, reports: Connection
) -> None:
    reports.send(_Judge(job, worker.Worker(channel, worker_pid), reports).decide(fatal))


class _Judge:
    def __init__(self, job: Job, candidate: worker.Worker, reports: Connection) -> None:
        self._job, self._worker, self._reports = job, candidate, reports
        self._step = Step("reference", "starting")

    def _begin(self, side: str, doing: str) -> None:
        self._step = dataclasses.replace(self._step, side=side, doing=doing)
        self._reports.send(self._step)

    def _finished(self, status: Status, message: str, **fields: Any) -> Finished:
        device = self._step.device
        label = device.get("device_name") or device.get("device")
        return Finished(Result(self._job.name, status, message, label, **fields), device)

    def decide(self, fatal: Sequence[str]) -> Finished | Retry | worker.Lost:
        try:
            return self._verify(fatal)
        except Wrong as wrong:
            return self._finished("wrong", str(wrong), **wrong.fields)
        except worker.Failed as failure:
            status, summary, log = failure.args
            verb = "was refused" if status == "wrong" else "failed"
            message = f"the candidate {verb} while {self._step.doing}: {summary}"
            needs_gpu = self._job.options.device == "cpu" and "cuda" in summary.lower()
            cause = "it needs a CUDA GPU, and this run was on the CPU" if needs_gpu else None
            return self._finished(status, message, cause=cause, log=log)
        except worker.Lost as lost:
            return lost
        except FatalVariant as variant:
            return Retry(str(variant))
        except Refused as refusal:
            return self._finished("broken_reference", f"the reference is unusable: {refusal}")
        except Exception as error:
            summary, log = source.describe(error)
            message = f"the reference failed while {self._step.doing}: {summary}"
            cause = _SMALLER if worker.is_out_of_memory(error) else None
            return self._finished("broken_reference", message, cause=cause, log=log)

    def _verify(self, fatal: Sequence[str]) -> Finished:
        job, options = self._job, self._job.options
        clock = prepare_process(job)
        self._step = dataclasses.replace(self._step, device=clock.describe())
        self._begin("reference", "loading")
        reference = Runner(job, clock)
        reference.load("reference")
        checker = Checker(job, clock, Oracle(reference, options), self._worker, self._begin)
        checker.set_up()
        checker.check_inputs(fatal)

        race = Race(job, reference, self._worker, checker, self._begin)
        measurements: dict[str, Measurement] = {}
        timings: dict[str, Timing] = {}
        if checker.interpreted:
            self._remark_on_interpreter(checker)
            race.rehearse()
        elif options.run_times:
            measurements, timings = race.run()
        # Only now, as it starts the profiler, which may slow the process's later launches.
        checker.check_for_cache(fatal)

        row_error, row_tolerance = checker.worst or (None, None)
        finished = self._finished(
            "right",
            checker.summary(),
            row_error=row_error,
            row_tolerance=row_tolerance,
            measurements=measurements,
            notes=checker.caveats(),
        )
        return dataclasses.replace(finished, timings=timings)

    def _remark_on_interpreter(self, checker: Checker) -> None:
        checker.notes.append(
            "Triton ran in its interpreter: the verdict stands, but nothing is timed"
        )
        line = interpreter.default_precision_dot(self._job.candidate)
        dtypes = {value.dtype for value in tensors.named_inputs(checker.draw()).values()}
        if line and torch.float32 in dtypes and not self._job.options.allow_tf32:
            checker.notes.append(
                f"on a GPU, tl.dot (line {line}) would use TF32 for float32 inputs, and need "
                'input_precision="ieee" or --allow_tf32'
            )
