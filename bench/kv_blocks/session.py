"""Checks a contest's entrants, times those that pass beside the ceilings, and tabulates them."""

from collections.abc import Sequence
from typing import Any

import torch

from moekit.bench.harness import ceilings, display
from moekit.bench.harness.devices import Device
from moekit.bench.harness.records import Recorder
from moekit.bench.harness.schema import COPY, OURS, Record, peak_name
from moekit.bench.harness.stats import Timing
from moekit.bench.harness.timing import Contender, Schedule, measure
from moekit.bench.kv_blocks.contests import Contest

_PEAK = peak_name("bfloat16")
_PEAK_MATRIX_SIZE = 4096


class Session:
    def __init__(
        self, device: Device, schedule: Schedule, recorder: Recorder, settings: dict[str, Any]
    ) -> None:
        self._device, self._schedule, self._recorder = device, schedule, recorder
        self._settings = settings
        self._copy = ceilings.copy(device)
        self._peak = []
        if not device.is_cpu:
            self._peak = [ceilings.matmul(device, torch.bfloat16, _PEAK_MATRIX_SIZE)]

    def run(self, contest: Contest) -> list[Record]:
        common: dict[str, Any] = {"case": contest.case, "settings": self._settings}
        failures, errors = [], {}
        for name, entrant in contest.entrants.items():
            try:
                verdict = entrant.check()
            except RuntimeError as error:
                if name.startswith(OURS):
                    raise
                # Such as torch.compile on a machine with no compiler.
                outcome: dict[str, Any] = {"status": "skipped", "reason": str(error).split("\n")[0]}
            else:
                if verdict.ok:
                    errors[name] = verdict.row_error
                    continue
                outcome = {"status": "wrong", "reason": str(verdict)}
            failures.append(self._recorder.add(implementation=name, **common, **outcome))

        in_graph = self._settings.get("cuda_graph", False)
        contenders = ceilings.contenders(self._copy + (self._peak if contest.operations else []))
        for name in errors:
            contenders[name] = Contender(contest.entrants[name].call, cuda_graph=in_graph)
        timings = measure(contenders, self._schedule, device=self._device, label=contest.case["op"])
        rates = ceilings.rates(timings)
        return failures + [
            self._recorder.add(
                implementation=name,
                timing=timings[name],
                nbytes=contest.nbytes,
                operations=contest.operations,
                error=error,
                ceilings=rates,
                extra=_shares(contest, timings[name], rates),
                **common,
            )
            for name, error in errors.items()
        ]


def _shares(contest: Contest, timing: Timing, rates: dict[str, float]) -> dict[str, float]:
    """On a GPU, the ceilings are in device time, so the shares are too."""
    seconds = (timing.on_device or timing).median
    shares = {"share_of_copy": contest.nbytes / seconds / 1e9 / rates[COPY]}
    if contest.operations and _PEAK in rates:
        shares["share_of_peak"] = contest.operations / seconds / 1e12 / rates[_PEAK]
    return shares


def _seconds(record: Record) -> float:
    return float(record["device_median_us"] or record["median_us"]) / 1e6


def table(records: Sequence[Record]) -> str:
    timed = [record for record in records if record["status"] == "ok"]
    ours = next((_seconds(record) for record in timed if record["implementation"] == OURS), None)
    rows = [
        [
            record["implementation"],
            display.duration(_seconds(record)),
            "-" if ours is None else f"{_seconds(record) / ours:.2f}x",
            display.duration(record["median_us"] / 1e6),
            f"{record['bytes'] / _seconds(record) / 1e9:.1f}",
            display.percent(record["share_of_copy"]),
            f"{record['operations'] / _seconds(record) / 1e12:.3g}"
            if record["operations"]
            else "-",
            display.percent(record.get("share_of_peak")),
            f"{record['error']:.1e}" if record["error"] else "exact",
        ]
        for record in timed
    ]
    rows += [
        [record["implementation"], f"{record['status']}: {record['reason']}"]
        for record in records
        if record["status"] != "ok"
    ]
    header = ["", "time", "/ moekit", "wall", "GB/s", "of copy", "TFLOPS", "of peak", "row error"]
    limits = [f"{name} {rate:.1f}" for name, rate in timed[0]["ceilings"].items()] if timed else []
    return f"{display.table(header, rows)}\nceilings: {display.listed(limits) or '-'}"
