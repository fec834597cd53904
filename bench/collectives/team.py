"""What ranks must do together to check, time and record a collective."""

import contextlib
import dataclasses
import io
import math
import platform
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

from moekit._cli import UsageError, WrongResult
from moekit.bench.harness import display, machine
from moekit.bench.harness.devices import Device
from moekit.bench.harness.records import Recorder
from moekit.bench.harness.stats import Timing
from moekit.bench.harness.timing import Contender, Schedule, measure

_MAX_ITERATIONS = 300


@dataclasses.dataclass(frozen=True)
class Entry:
    """`judge` gets the result of `call` and returns what is wrong with it, or None, and its error.

    `prepare` runs, untimed, before each call.
    """

    call: Callable[[], torch.Tensor]
    judge: Callable[[torch.Tensor], tuple[str | None, float]]
    prepare: Callable[[], object] = lambda: None


class Result(NamedTuple):
    problem: str | None
    error: float
    wire_bytes: float | None  # The mean over ranks.
    timing: Timing | None


class Team:
    """Every rank makes one and calls the same methods. Rank 0 prints and records."""

    def __init__(self, device: Device, schedule: Schedule, output: Path | None) -> None:
        self.device, self._schedule = device, schedule
        self.rank, self.size, self.backend = (
            dist.get_rank(),
            dist.get_world_size(),
            dist.get_backend(),
        )
        self._recorder = Recorder("all_reduce", output, device) if self.rank == 0 else None
        self._wrong: list[str] = []

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def require_memory(self, nbytes: int, purpose: str) -> None:
        """Refuses on all ranks if those of one machine cannot have `nbytes` each."""
        needed = nbytes * self.gather(platform.node()).count(platform.node())
        if any(self.gather(needed > machine.available_memory_bytes())):
            raise UsageError(f"{purpose} needs {display.size(needed)}, more memory than is free")

    def compete(self, entries: Mapping[str, Entry], label: str) -> dict[str, Result]:
        """Checks each entry and times those that are right, each call by its slowest rank."""
        results = {name: self._check(entry) for name, entry in entries.items()}
        contenders = {
            name: Contender(entry.call, self._starting_line(entry))
            for name, entry in entries.items()
            if results[name].problem is None
        }
        if not contenders:
            return results
        schedule = self._fixed_schedule(next(iter(contenders.values())))
        with contextlib.redirect_stderr(io.StringIO()) if self.rank else contextlib.nullcontext():
            timings = self.gather(measure(contenders, schedule, device=self.device, label=label))
        for name in contenders:
            by_round = zip(*(timing[name].rounds for timing in timings), strict=True)
            slowest = [[max(call) for call in zip(*ranks, strict=True)] for ranks in by_round]
            results[name] = results[name]._replace(timing=Timing(slowest))
        return results

    def record(self, case: dict[str, Any], name: str, result: Result, **keys: Any) -> None:
        if result.problem:
            self._wrong.append(f"{name}: {result.problem}")
        if self._recorder:
            self._recorder.add(
                case={**case, "ranks": self.size, "backend": self.backend},
                implementation=name,
                status="wrong" if result.problem else "ok",
                reason=result.problem,
                timing=result.timing,
                error=result.error,
                extra={"wire_bytes": result.wire_bytes, **keys.pop("extra", {})},
                **keys,
            )

    def show(self, title: str, header: list[str], rows: list[list[str]], left: int) -> None:
        if self.rank == 0:
            print(f"{title}; {self.size} {self.backend} ranks on {self.device.device.type}")
            print(display.table(header, rows, left=left), flush=True)

    def finish(self) -> None:
        dist.barrier()  # No rank may fail before rank 0 has printed.
        if self._wrong:
            raise WrongResult(self._wrong[0])

    def _starting_line(self, entry: Entry) -> Callable[[], None]:
        def line_up() -> None:
            entry.prepare()
            self.device.synchronize()
            dist.barrier()

        return line_up

    def _check(self, entry: Entry) -> Result:
        entry.prepare()
        entry.call()  # Compiling kernels writes files, which would count as traffic.
        self._starting_line(entry)()
        before = _written_bytes()
        output = entry.call()
        self.device.synchronize()
        written = _written_bytes() - before
        problems, errors, counts = zip(*self.gather((*entry.judge(output), written)), strict=True)
        # gloo writes to sockets, where the system counts. NCCL does not.
        wire_bytes = sum(counts) / self.size if self.backend == "gloo" and any(counts) else None
        error = math.sqrt(sum(error**2 for error in errors) / self.size)
        return Result(next(filter(None, problems), None), error, wire_bytes, None)

    def _fixed_schedule(self, contender: Contender) -> Schedule:
        if self._schedule.iterations is not None:
            return self._schedule
        contender.before_call()
        seconds = max(self.gather(self.device.wall_seconds(contender.call)))
        iterations = min(math.ceil(self._schedule.seconds / seconds), _MAX_ITERATIONS)
        return dataclasses.replace(
            self._schedule, iterations=max(iterations, self._schedule.rounds)
        )


def relative_error(actual: torch.Tensor, reference: torch.Tensor) -> float:
    """The whole tensor's, for the report. Only the comparison rule decides what is right."""
    return float((actual - reference).norm() / reference.norm()) if reference.numel() else 0.0


def _written_bytes() -> int:
    try:
        return int(psutil.Process().io_counters().write_chars)
    except (AttributeError, OSError, RuntimeError, ValueError, psutil.Error):
        return 0  # Some sandboxes keep no such count.
