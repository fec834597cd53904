"""The runner of a collective, whose ranks check and time each implementation together."""

import contextlib
import dataclasses
import io
import math
import platform
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from moekit._machine import require_memory
from moekit.bench.harness import tables
from moekit.bench.harness.devices import Device
from moekit.bench.harness.runner import Implementation, Runner, Verdict
from moekit.bench.harness.schema import Record
from moekit.bench.harness.stats import Timing
from moekit.bench.harness.tables import Column, column
from moekit.bench.harness.timing import Schedule, TimedCall, measure
from moekit.golden.compare import Tolerance, compare

_MAX_ITERATIONS = 300


class Ranks(Runner):
    """Every rank makes one and calls the same methods. Rank 0 prints, and writes the records."""

    def __init__(self, output: Path | None, schedule: Schedule, device: Device) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.backend = dist.get_backend()
        self.case = {"ranks": self.size, "backend": self.backend}
        super().__init__("all_reduce", None if self.rank else output, schedule, device)

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def require_memory(self, purpose: str, on_host: int, on_device: int) -> None:
        """Refuses on all ranks if those of one machine or GPU cannot have these bytes each."""
        node, device, refusal = platform.node(), self.device.device, None
        needs = {torch.device("cpu"): on_host}
        needs[device] = needs.get(device, 0) + on_device
        for place, nbytes in needs.items():
            sharers = self.gather((node, place)).count((node, place))
            try:
                require_memory(nbytes * sharers, purpose, place)
            except MemoryError as error:
                refusal = refusal or error
        if refusal := next(filter(None, self.gather(refusal)), None):
            raise refusal

    def implementation(
        self,
        name: str,
        call: Callable[[], Tensor],
        judge: Callable[[Tensor], Verdict],
        prepare: Callable[[], object] = lambda: None,
        **keys: Any,
    ) -> Implementation:
        """`judge` gets this rank's result of `call`. `prepare` runs, untimed, before each call."""

        def start_together() -> None:
            prepare()
            self.device.synchronize()
            dist.barrier()

        def check() -> Verdict:
            prepare()
            call()  # Compiling kernels writes files, which would count as traffic.
            start_together()
            before = _written_bytes()
            output = call()
            self.device.synchronize()
            written = _written_bytes() - before
            verdicts, counts = zip(*self.gather((judge(output), written)), strict=True)
            # gloo writes to sockets, where the system counts. NCCL does not.
            sent = sum(counts) / self.size if self.backend == "gloo" and any(counts) else None
            error = math.sqrt(sum(verdict.error**2 for verdict in verdicts) / self.size)
            problem = next((verdict.problem for verdict in verdicts if verdict.problem), None)
            return Verdict(error, problem, extra={"wire_bytes": sent})

        return Implementation(name, check, TimedCall(call, start_together), self.case, **keys)

    def time(self, calls: Mapping[Any, TimedCall], label: str) -> dict[Any, Timing]:
        """A call's time is that of its slowest rank."""
        schedule = self._fixed_schedule(next(iter(calls.values())))
        with contextlib.redirect_stderr(io.StringIO()) if self.rank else contextlib.nullcontext():
            own = measure(calls, schedule, device=self.device, label=label)
        timings = {}
        for key, timing in own.items():
            by_round = zip(*self.gather(timing.rounds), strict=True)
            timings[key] = Timing([list(map(max, zip(*r, strict=True))) for r in by_round])
        return timings

    def excuse(self, item: Implementation, error: Exception) -> str:
        """Nothing is skipped, since the other ranks would wait for this one."""
        raise error

    def warn_of_spreads(self, records: Sequence[Record]) -> None:
        if self.rank == 0:
            super().warn_of_spreads(records)

    def columns(self, baseline: str) -> dict[str, Column]:
        baselines = [record for record in self.records if record["implementation"] == baseline]
        return {
            "time": tables.duration("median_us"),
            "speed-up": tables.speedup(baselines),
            "sent": column("wire_bytes", lambda nbytes: f"{nbytes / 1024:,.1f} KiB"),
            "sent / peer": column(tables.relative("wire_bytes", baselines), "{:.3f}"),
            "error": column("error", "{:.2%}"),
        }

    def show(self, title: str, names: Mapping[str, Column], figures: Mapping[str, Column]) -> None:
        if self.rank == 0:
            print(f"{title}; {self.size} {self.backend} ranks on {self.device.device.type}")
            print(tables.table(self.records, names, figures), flush=True)

    def finish(self) -> None:
        dist.barrier()  # No rank may fail before rank 0 has printed.
        super().finish()

    def _fixed_schedule(self, first: TimedCall) -> Schedule:
        if self.schedule.iterations is not None:
            return self.schedule
        first.before_call()
        seconds = max(self.gather(self.device.wall_seconds(first.call)))
        iterations = min(math.ceil(self.schedule.seconds / seconds), _MAX_ITERATIONS)
        return dataclasses.replace(self.schedule, iterations=max(iterations, self.schedule.rounds))


def judged(actual: Tensor, reference: Tensor, tolerance: Tolerance, dtype: torch.dtype) -> Verdict:
    """The comparison rule decides what is right. The error, for the report, is the tensor's."""
    error = float((actual - reference).norm() / reference.norm()) if reference.numel() else 0.0
    return Verdict(error, Verdict.of(compare(actual, reference, tolerance, dtype=dtype)).problem)


def _written_bytes() -> int:
    try:
        return int(psutil.Process().io_counters().write_chars)
    except (AttributeError, OSError, RuntimeError, ValueError, psutil.Error):
        return 0  # Some sandboxes keep no such count.
