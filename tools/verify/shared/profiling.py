"""What one call launches and allocates."""

import collections
import dataclasses
import itertools
import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType, profiler

from moekit import _files

# These only make or describe a tensor; on the CPU they would bury the operators that compute.
_BOOKKEEPING = frozenset(
    f"aten::{name}"
    for name in (
        *("empty", "empty_like", "empty_strided", "new_empty", "view", "reshape", "as_strided"),
        *("t", "transpose", "permute", "expand", "select", "slice", "split", "chunk", "detach"),
        *("squeeze", "unsqueeze", "flatten", "lift_fresh", "resolve_conj", "resolve_neg"),
        *("to", "contiguous", "_unsafe_view", "unbind", "narrow", "alias", "view_as"),
    )
)


@dataclasses.dataclass(frozen=True)
class Profile:
    kernels: Mapping[str, int]
    peak_bytes: int
    other_streams: bool
    trace_events: list[dict[str, Any]]


def _profiler(**options: Any) -> Any:
    # torch.profiler's wrapper imports the compiler, which takes seconds.
    return profiler.profile(use_kineto=True, **options)


def count_operators(call: Callable[[], object]) -> collections.Counter[str]:
    with _profiler() as session:
        call()
    names = (event.name() for event in session.kineto_results.events())
    return collections.Counter(name for name in names if "::" in name)


def profile(call: Callable[[], object], device: torch.device, *, trace: bool) -> Profile:
    """Peak memory is that of torch's allocator, over what was in use before the call."""
    if device.type == "cpu":
        with _profiler(profile_memory=True) as session:
            call()
        changes = [e for e in session.kineto_results.events() if e.name() == "[memory]"]
        changes.sort(key=lambda event: event.start_ns())
        peak = max(itertools.accumulate((event.nbytes() for event in changes), initial=0))
        names = [e.name for e in session.function_events if _is_outer_operator(e)]
        other_streams = False
    else:
        module: Any = torch.get_device_module(device)
        marker = torch.empty(1, device=device)
        module.reset_peak_memory_stats(device)
        before = module.memory_allocated(device)
        with _profiler(use_device=device.type) as session:
            # The first launch, by which the profiler's number for the current stream is known.
            marker.fill_(1)
            module.synchronize(device)
            call()
            module.synchronize(device)
        peak = module.max_memory_allocated(device) - before
        launches = sorted(
            (
                event
                for event in session.function_events
                if event.device_type != DeviceType.CPU and not event.is_user_annotation
            ),
            key=lambda event: event.time_range.start,
        )
        names = [event.name for event in launches[1:]]
        other_streams = len({event.device_resource_id for event in launches}) > 1
    events = _trace_events(session) if trace else []
    return Profile(dict(collections.Counter(names)), peak, other_streams, events)


def _is_outer_operator(event: Any) -> bool:
    def is_operator(name: str) -> bool:
        return (
            "::" in name
            and name not in _BOOKKEEPING
            and not name.startswith(("autograd::", "torch::"))
        )

    parent = event.cpu_parent
    while parent is not None and not is_operator(parent.name):
        parent = parent.cpu_parent
    return parent is None and is_operator(event.name)


def _trace_events(session: Any) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        session.export_chrome_trace(str(path))
        events: list[dict[str, Any]] = json.loads(path.read_bytes())["traceEvents"]
    return events


def write_trace(path: Path, profiles: Mapping[str, Profile]) -> None:
    """One Chrome trace in which each side is a process, and all start at time 0."""
    merged: list[dict[str, Any]] = []
    for number, (side, side_profile) in enumerate(profiles.items()):
        spans = [e for e in side_profile.trace_events if e["ph"] == "X" and e.get("cat") != "Trace"]
        start = min((event["ts"] for event in spans), default=0)
        merged.append({"ph": "M", "name": "process_name", "pid": number, "args": {"name": side}})
        merged += [{**event, "pid": number, "ts": event["ts"] - start} for event in spans]
    _files.write(path, json.dumps({"traceEvents": merged}).encode())
