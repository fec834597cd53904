"""Results as JSON lines, with the keys that all benchmarks share."""

import datetime
import fcntl
import json
import math
import os
import statistics
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moekit._cli import UsageError
from moekit.bench.harness import machine
from moekit.bench.harness.devices import Device
from moekit.bench.harness.schema import SCHEMA_VERSION, Record, Status
from moekit.bench.harness.stats import Timing


class Recorder:
    """Makes the records of one run, and appends each to `path` at once if there is one."""

    def __init__(self, benchmark: str, path: Path | None, device: Device | None = None) -> None:
        self._path = path
        self._run = {"benchmark": benchmark, "run_id": uuid.uuid4().hex}
        self._context = {
            **machine.describe_commit(),
            **machine.describe_machine(),
            **(device or Device()).describe(),
        }
        if path is not None:
            _append(path, b"")  # A bad path should fail before the work, not after.

    def add(
        self,
        *,
        case: Mapping[str, Any],
        implementation: str,
        settings: Mapping[str, Any] | None = None,
        status: Status = "ok",
        reason: str | None = None,
        timing: Timing | None = None,
        nbytes: float | None = None,
        operations: float | None = None,
        error: float | None = None,
        ceilings: Mapping[str, float] | None = None,
        extra: Mapping[str, Any] | None = None,
    ) -> Record:
        """`case` says what was computed and `settings` how; both must be equal between runs."""
        if timing is not None and status != "ok":
            raise ValueError(f"a {status} result cannot have a time")
        now = datetime.datetime.now().astimezone()
        record = {
            "schema_version": SCHEMA_VERSION,
            **self._run,
            "test_name": "/".join([self._run["benchmark"], *(f"{k}={v}" for k, v in case.items())]),
            "timestamp": now.strftime("%Y-%m-%d %H:%M:%S"),
            "unix_time": round(now.timestamp(), 3),
            "case": dict(case),
            "implementation": implementation,
            "settings": dict(settings or {}),
            "status": status,
            "reason": reason,
            **(_timing_keys(timing, nbytes, operations) if timing else {}),
            "error": error,
            "ceilings": dict(ceilings or {}),
            **(extra or {}),
            **self._context,
        }
        if self._path is not None:
            _append(self._path, json.dumps(_finite(record), allow_nan=False).encode() + b"\n")
        return record


def _timing_keys(timing: Timing, nbytes: float | None, operations: float | None) -> Record:
    samples = timing.samples
    return {
        "iterations": len(samples),
        "total_time_seconds": sum(samples),
        "time_per_iteration_us": statistics.fmean(samples) * 1e6,
        "median_us": timing.median * 1e6,
        "min_us": min(samples) * 1e6,
        "max_us": max(samples) * 1e6,
        "device_median_us": timing.on_device.median * 1e6 if timing.on_device else None,
        "spread": timing.spread,
        "noise": timing.noise,
        "bytes": nbytes,
        "operations": operations,
        "bandwidth_GBs": None if nbytes is None else nbytes / timing.median / 1e9,
        "flops_TFLOPS": None if operations is None else operations / timing.median / 1e12,
    }


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _append(path: Path, line: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if line and _ends_mid_line(path):
                line = b"\n" + line
            file.write(line)
    except OSError as error:
        raise UsageError(f"cannot write records to {path}: {error.strerror}") from error


def _ends_mid_line(path: Path) -> bool:
    """A writer that was killed may have left half a record, which must not swallow the next."""
    if not path.is_file() or path.stat().st_size == 0:
        return False
    with open(path, "rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read(1) != b"\n"
