"""Sorts results into groups, and picks those to show."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

from moekit.tools.report.result import Result

Key = TypeVar("Key", bound=Hashable)


def group(results: Iterable[Result], key: Callable[[Result], Key]) -> dict[Key, list[Result]]:
    groups: dict[Key, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


def latest(results: Iterable[Result]) -> list[Result]:
    """The newest result of each kind on each machine.

    A skip hides nothing that was measured, and a wrong variant stays beside its run's right one.
    """
    kept: list[Result] = []
    for repeats in group(results, lambda result: (result.identity, result.hardware)).values():
        ran = [result for result in repeats if result.status != "skipped"] or repeats
        *older, newest = sorted(ran, key=lambda result: result.unix_time)
        run = newest.record.get("run_id")
        same_run = [result for result in older if run and result.record.get("run_id") == run]
        kept += {result.status: result for result in [*same_run, newest]}.values()
    return kept


def varying(mappings: Iterable[Mapping[str, Any]]) -> list[str]:
    """The keys whose values are not the same in all."""
    mappings = list(mappings)
    keys = dict.fromkeys(key for values in mappings for key in values)
    return [key for key in keys if any(m.get(key) != mappings[0].get(key) for m in mappings)]


def by_mode(results: Iterable[Result]) -> list[list[Result]]:
    """A benchmark's modes describe their cases with different keys.

    `dtype` does not count: the GPU layer's cases have it only where the weights have another type.
    """
    return list(group(results, lambda result: frozenset(result.case) - {"dtype"}).values())
