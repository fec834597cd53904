"""Verifies two folders: pairs their files, keeps every device busy, and resumes."""

import collections
import dataclasses
import json
import re
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from pathlib import Path

from moekit.tools.verify import fork_server
from moekit.tools.verify.options import BadUsage, Job
from moekit.tools.verify.result import Result, Summary

# How KernelBench names a generated kernel. Its problem is the file "<number>_<title>.py".
_KERNELBENCH_SAMPLE = re.compile(r"level_\d+_problem_(\d+)_sample_\d+_kernel")


def pair_files(references: Path, candidates: Path) -> tuple[list[tuple[Path, Path]], list[Path]]:
    """Returns the (reference, candidate) pairs, and the files that are in none."""
    problems = _sources(references, without=candidates)
    pairs, strays = [], []
    for candidate in _sources(candidates, without=references):
        folder = references / candidate.parent.relative_to(candidates)
        partner = _partner(candidate.stem, [path for path in problems if path.parent == folder])
        if partner:
            pairs.append((partner, candidate))
        else:
            strays.append(candidate)
    used = {reference for reference, _ in pairs}
    return pairs, [path for path in problems if path not in used] + strays


def _sources(folder: Path, *, without: Path) -> list[Path]:
    nested = without != folder and without.is_relative_to(folder)
    return sorted(
        path
        for path in folder.rglob("*.py")
        if path.is_file()
        and not any(part.startswith(("_", ".")) for part in path.relative_to(folder).parts)
        and not (nested and path.is_relative_to(without))
    )


def _partner(stem: str, problems: list[Path]) -> Path | None:
    if named := [path for path in problems if f"{stem}_".startswith(f"{path.stem}_")]:
        return max(named, key=lambda path: len(path.stem))
    sample = _KERNELBENCH_SAMPLE.fullmatch(stem)
    numbered = [path for path in problems if sample and path.stem.startswith(f"{sample[1]}_")]
    return numbered[0] if len(numbered) == 1 else None


def _earlier_results(path: Path | None) -> dict[str, Result]:
    if path is None or not path.is_file():
        return {}
    results = {}
    for line in path.read_bytes().splitlines():
        try:
            record = json.loads(line)
            results[record["fingerprint"]] = Result.from_dict(record["result"])
        except (ValueError, KeyError, TypeError):
            continue  # Another tool's record, or one that a killed run left unfinished.
    return results


def verify_all(
    folders: Job, device_ids: Sequence[int], on_result: Callable[[Result], object]
) -> Summary:
    """`folders` is a job whose reference, candidate and trace are folders."""
    pairs, unpaired = pair_files(folders.reference, folders.candidate)
    if not pairs:
        raise BadUsage(f"no file in {folders.candidate} is named after one in {folders.reference}")
    # A folder's problems have different sizes, so each takes the settings that it knows.
    sizes: list[dict[str, object]] = [{} for _ in pairs]
    if folders.options.set:
        sizes = fork_server.Request("share_sizes", (pairs, folders.options.set)).wait()
    jobs = []
    for (reference, candidate), known in zip(pairs, sizes, strict=True):
        name = str(candidate.relative_to(folders.candidate).with_suffix(""))
        options = dataclasses.replace(folders.options, set=known)
        trace = folders.trace and folders.trace / f"{name}.json"
        jobs.append(Job(name, reference, candidate, options, output=folders.output, trace=trace))

    earlier = _earlier_results(folders.output)
    results = {job.name: earlier[key] for job in jobs if (key := job.fingerprint()) in earlier}
    resumed = len(results)
    for result in results.values():
        on_result(result)

    waiting = collections.deque(job for job in jobs if job.name not in results)
    idle = list(device_ids)
    running: dict[fork_server.Request, Job] = {}
    try:
        while waiting or running:
            while waiting and idle:
                job = dataclasses.replace(waiting.popleft(), device_id=idle.pop(0))
                running[fork_server.Request("run_job", job)] = job
            ready = wait([request.connection for request in running])
            for request in [request for request in running if request.connection in ready]:
                job = running.pop(request)
                idle.append(job.device_id)
                results[job.name] = request.wait()
                on_result(results[job.name])
    finally:
        for request in running:
            request.connection.close()
    return Summary([results[job.name] for job in jobs], [path.name for path in unpaired], resumed)
