"""Runs the reference and gives the verdict. No code of the candidate enters this process."""

import dataclasses
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch

from moekit._machine import is_out_of_memory
from moekit.bench.harness.stats import Timing
from moekit.tools.verify.candidate_process import CandidateProcess, Died, Failed
from moekit.tools.verify.options import Job
from moekit.tools.verify.reference_process.benchmark import Benchmark
from moekit.tools.verify.reference_process.reference import Reference
from moekit.tools.verify.reference_process.trials import FatalVariant, Trials, Wrong
from moekit.tools.verify.result import Measurement, Result, Status
from moekit.tools.verify.shared import source, tensors, triton_source
from moekit.tools.verify.shared.model import LoadedModel, prepare_process
from moekit.tools.verify.shared.tensors import Refused

_SMALLER = "the problem is too large for this machine; --set NAME=VALUE overrides its sizes"


@dataclasses.dataclass(frozen=True)
class Step:
    """Tells the watchdog which side is at fault if the step crashes or times out."""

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


class Verification:
    def __init__(self, job: Job, candidate: CandidateProcess, reports: Connection) -> None:
        self._job, self._candidate, self._reports = job, candidate, reports
        self._step = Step("reference", "starting")

    def _begin(self, side: str, doing: str) -> None:
        self._step = dataclasses.replace(self._step, side=side, doing=doing)
        self._reports.send(self._step)

    def _finished(self, status: Status, message: str, **fields: Any) -> Finished:
        device = self._step.device
        label = device.get("device_name") or device.get("device")
        return Finished(Result(self._job.name, status, message, label, **fields), device)

    def run(self, fatal: Sequence[str]) -> Finished | Retry | Died:
        try:
            return self._verify(fatal)
        except Wrong as wrong:
            return self._finished("wrong", str(wrong), **wrong.fields)
        except Failed as failure:
            status, summary, log = failure.args
            verb = "was refused" if status == "wrong" else "failed"
            message = f"the candidate {verb} while {self._step.doing}: {summary}"
            needs_gpu = self._job.options.device == "cpu" and "cuda" in summary.lower()
            cause = "it needs a CUDA GPU, and this run was on the CPU" if needs_gpu else None
            return self._finished(status, message, cause=cause, log=log)
        except Died as died:
            return died
        except FatalVariant as variant:
            return Retry(str(variant))
        except Refused as refusal:
            return self._finished("broken_reference", f"the reference is unusable: {refusal}")
        except MemoryError as error:
            reason = str(error) or "out of memory"
            return self._finished("broken_reference", f"{reason}: {_SMALLER}")
        except Exception as error:
            summary, log = source.describe(error)
            message = f"the reference failed while {self._step.doing}: {summary}"
            cause = _SMALLER if is_out_of_memory(error) else None
            return self._finished("broken_reference", message, cause=cause, log=log)

    def _verify(self, fatal: Sequence[str]) -> Finished:
        job, options = self._job, self._job.options
        timer = prepare_process(job)
        self._step = dataclasses.replace(self._step, device=timer.describe())
        self._begin("reference", "loading")
        reference = Reference(
            LoadedModel(job, timer), options, lambda: self._reports.send(self._step)
        )
        reference.model.load("reference")
        trials = Trials(job, timer, reference, self._candidate, self._begin)
        trials.set_up()
        trials.check_inputs(fatal)

        benchmark = Benchmark(job, reference, self._candidate, trials, self._begin)
        measurements: dict[str, Measurement] = {}
        timings: dict[str, Timing] = {}
        if trials.interpreted:
            self._note_interpreter(trials)
            benchmark.run_untimed()
        elif options.run_times:
            measurements, timings = benchmark.run()
        # Only now, as it starts the profiler, which may slow the process's later launches.
        trials.check_for_cache(fatal)

        row_error, row_tolerance = trials.worst or (None, None)
        finished = self._finished(
            "right",
            trials.summary(),
            row_error=row_error,
            row_tolerance=row_tolerance,
            measurements=measurements,
            notes=trials.caveats(),
        )
        return dataclasses.replace(finished, timings=timings)

    def _note_interpreter(self, trials: Trials) -> None:
        trials.notes.append(
            "Triton ran in its interpreter: the verdict stands, but nothing is timed"
        )
        line = triton_source.default_precision_dot(self._job.candidate)
        dtypes = {value.dtype for value in tensors.named_inputs(trials.draw()).values()}
        if line and torch.float32 in dtypes and not self._job.options.allow_tf32:
            trials.notes.append(
                f"on a GPU, tl.dot (line {line}) would use TF32 for float32 inputs, and need "
                'input_precision="ieee" or --allow_tf32'
            )
