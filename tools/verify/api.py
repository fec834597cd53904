"""The `verify` function. It runs in the caller's process, which imports no torch."""

import dataclasses
import importlib.util
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from moekit.tools.verify import folders, fork_server
from moekit.tools.verify.options import BadUsage, Job, Options
from moekit.tools.verify.result import Result, Summary

PathLike = str | os.PathLike[str]

_EXAMPLE = Path(__file__).with_name("example")


def verify(
    reference: PathLike | None = None,
    candidate: PathLike | None = None,
    *,
    op_name: str | None = None,
    device_id: int | Sequence[int] | None = None,
    output: PathLike | None = None,
    trace: PathLike | None = None,
    on_result: Callable[[Result], object] = lambda result: None,
    **options: Any,
) -> Result | Summary:
    """Checks a candidate against its reference, then times both. It runs the code in both files.

    Two files give a Result and two folders a Summary; either is true if all is right, and prints as
    a report. With neither, a built-in Triton example runs. `options` are the flags of `moekit
    verify`, as in `dtype="bfloat16", backward=True, set={"batch_size": 16}`. `on_result` gets each
    verdict as it comes.

    Raises FileNotFoundError or ValueError for bad usage. Whatever the files do is a verdict.
    """
    settings = Options(**options).checked()
    if reference is None and candidate is None:
        if importlib.util.find_spec("triton") is None:
            raise BadUsage("the built-in example needs Triton; install it, or name two files")
        reference, candidate = _EXAMPLE / "reference.py", _EXAMPLE / "candidate.py"
        op_name = op_name or "example (SwiGLU in Triton)"
    paths = _existing(reference, "reference"), _existing(candidate, "candidate")
    if paths[0].is_dir() != paths[1].is_dir():
        raise BadUsage("the reference and the candidate must be two files or two folders")

    kind, ids = _devices(settings.device, device_id)
    job = Job(
        op_name or paths[0].stem,
        *paths,
        dataclasses.replace(settings, device=kind),
        device_id=ids[0],
        output=None if output is None else _absolute(output),
        trace=None if trace is None else _absolute(trace),
    )
    if paths[0].is_dir():
        return folders.verify_all(job, ids, on_result)
    if len(ids) > 1 and device_id is not None:
        raise BadUsage("one pair runs on one device; several device ids need two folders")
    result: Result = fork_server.Request("run_job", job).wait()
    on_result(result)
    return result


def _absolute(path: PathLike) -> Path:
    # Not resolved: the modules that a linked file imports lie beside the link.
    return Path(os.path.abspath(os.path.expanduser(path)))


def _existing(path: PathLike | None, role: str) -> Path:
    if path is None or not os.fspath(path):
        raise BadUsage(f"no {role} was given; name both the reference and the candidate")
    absolute = _absolute(path)
    if not absolute.exists():
        raise FileNotFoundError(f"the {role} {os.fspath(path)} does not exist")
    if not os.access(absolute, os.R_OK):
        raise PermissionError(f"the {role} {os.fspath(path)} cannot be read")
    return absolute


def _devices(device: str, device_id: int | Sequence[int] | None) -> tuple[str, list[int]]:
    """Returns the kind of device and the ids to use, which default to all."""
    kind, _, index = device.partition(":")
    ids = [device_id] if isinstance(device_id, int) else list(dict.fromkeys(device_id or ()))
    if index and ids not in ([], [int(index)]):
        raise BadUsage(f"device {device} contradicts device id {ids[0]}")
    ids = [int(index)] if index else ids
    if any(not isinstance(number, int) or number < 0 for number in ids):
        raise BadUsage(f"a device id is an integer from 0 up, got {device_id!r}")
    if kind != "cpu":
        kind, count = fork_server.Request("find_devices", kind).wait()
    if kind == "cpu":
        return kind, ids or [0]
    if ids and max(ids) >= count:
        raise BadUsage(f"there is no {kind}:{max(ids)}; the ids here are 0 to {count - 1}")
    return kind, ids or list(range(count))
