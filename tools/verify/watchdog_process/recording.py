"""Writes a verdict and its times as benchmark records."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from moekit.bench.harness.devices import Device
from moekit.bench.harness.records import Recorder
from moekit.tools.verify.options import Job
from moekit.tools.verify.reference_process.main import Finished


class _Described(Device):
    """A device as the reference's process described it. A process that opens one cannot fork."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        self._description = dict(description)

    def describe(self) -> dict[str, Any]:
        return self._description


def record(job: Job, fingerprint: str, outcome: Finished) -> None:
    result, options = outcome.result, job.options
    recorder = Recorder("verify", job.output, _Described(outcome.device))
    sizes = {name: repr(value) for name, value in options.set.items()}
    case = {**sizes, "op": job.name, "dtype": options.dtype, "backward": options.backward}
    if options.train_mode:
        case["train_mode"] = True
    settings = {"allow_tf32": options.allow_tf32, "cold_cache": options.cold_cache}
    for side, timing in outcome.timings.items():
        if side != "candidate":
            recorder.add(case=case, implementation=side, settings=settings, timing=timing)
    # Last, since a resumed run takes this record to mean that the pair is done.
    recorder.add(
        case=case,
        implementation="candidate",
        settings=settings,
        status="ok" if result else "skipped" if result.status == "broken_reference" else "wrong",
        reason=None if result else result.message,
        timing=outcome.timings.get("candidate"),
        error=result.row_error,
        extra={
            "reference_path": str(job.reference),
            "candidate_path": str(job.candidate),
            "fingerprint": fingerprint,
            "result": dataclasses.asdict(result),
        },
    )
