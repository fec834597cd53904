"""Decides what each plot shows. The results passed here are of one benchmark on one machine."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence

from moekit.tools.report.grouping import by_mode, group, varying
from moekit.tools.report.naming import SHAPE_KEYS, describe, labels, short_case
from moekit.tools.report.result import Result

# The first of these that a benchmark varies goes along the time plot's axis.
_SIZE_KEYS = ("tokens", "size_kib", "batch", "num_experts", "threads")
_FORMAT_KEYS = ("quant_mode", "format", "dtype")


@dataclasses.dataclass(frozen=True)
class Point:
    x: float
    y: float
    tag: str = ""


@dataclasses.dataclass(frozen=True)
class Panel:
    title: str
    series: Mapping[str, Sequence[Point]]
    x_label: str = ""
    y_label: str = ""
    # For a roofline: bytes a second, and operations a second by name.
    bandwidth: float | None = None
    peaks: Mapping[str, float] = dataclasses.field(default_factory=dict)


def time_against_size(results: Sequence[Result]) -> list[Panel]:
    timed = [result for result in results if result.seconds]
    names, panels = labels(timed), []

    def point(key: str, result: Result) -> Point:
        return Point(_size(result, key), result.seconds or 0)

    for kind in by_mode(timed):
        key = _size_key(kind)
        facets = _facets(kind, {key})
        # With one size there are bars, which have room for all formats side by side.
        if not _has_line(facets, key) and len(set(map(_format, kind))) > 1:
            facets = _facets(kind, {key, *_FORMAT_KEYS})
            names |= {result: _with_format(names[result], result) for result in kind}
        for title, members in facets.items():
            panels.append(Panel(title, _series(members, names, functools.partial(point, key)), key))
    # A lone bar compares nothing.
    return [panel for panel in panels if sum(map(len, panel.series.values())) > 1] or panels


def error_against_speed(results: Sequence[Result]) -> list[Panel]:
    """At the smallest and the largest size, with all formats in one panel."""
    judged = [result for result in results if result.seconds and (result.error or result.kl)]
    names, panels = labels(judged), []

    def point(result: Result) -> Point:
        tag = ("" if result.is_ours else result.variant) or _format(result)
        return Point(result.seconds or 0, result.error or result.kl or 0, tag)

    for kind in by_mode(judged):
        key = _size_key(kind)
        for title, members in _facets(kind, {key, *_FORMAT_KEYS}).items():
            sizes = [_size(result, key) for result in members]
            for size in dict.fromkeys((min(sizes), max(sizes))):
                chosen = [result for result in members if _size(result, key) == size]
                series = {
                    # A peer with one format of its own runs beside each of ours. Keep its best.
                    name: list({found.tag: found for found in reversed(points)}.values())[::-1]
                    for name, points in _series(chosen, names, point).items()
                }
                parts = [title, f"{key}={size:.12g}" if key else ""]
                tags = {found.tag for points in series.values() for found in points}
                if len(tags) == 1:  # The title says it once.
                    parts += tags
                    series = {n: [Point(p.x, p.y) for p in points] for n, points in series.items()}
                measure = "relative error" if chosen[0].error else "KL from float32"
                panels.append(Panel(", ".join(filter(None, parts)), series, y_label=measure))
    return panels


def roofline(results: Sequence[Result]) -> list[Panel]:
    """A panel for each format and thread count, since those move the roof."""
    counted = [r for r in results if r.kernel_seconds and r.nbytes and r.operations]
    names, panels = labels(counted), []

    def point(result: Result) -> Point:
        operations = result.operations or 0
        return Point(operations / (result.nbytes or 1), operations / (result.kernel_seconds or 1))

    def roof(result: Result) -> str:
        return describe({k: v for k, v in result.case.items() if k in (*_FORMAT_KEYS, "threads")})

    for title, members in group(counted, roof).items():
        bandwidths = [limit for result in members if (limit := result.bandwidth_limit)]
        peaks = {
            name: statistics.median(r.peaks[name] for r in members if name in r.peaks)
            for name in dict.fromkeys(name for result in members for name in result.peaks)
        }
        bandwidth = statistics.median(bandwidths) if bandwidths else None
        panels.append(Panel(title, _series(members, names, point), "", "", bandwidth, peaks))
    return panels


def _size(result: Result, key: str) -> float:
    value = result.case.get(key)
    return float(value) if isinstance(value, int | float) and 0 < value < 2**63 else 0.0


def _size_key(results: Sequence[Result]) -> str:
    """A key along which some line has two points, or else any size; "" if there is no size."""
    usable = [key for key in results[0].case if all(_size(result, key) for result in results)]
    known = [key for key in _SIZE_KEYS if key in usable]
    for key in (*known, *usable):
        if _has_line(_facets(results, {key}), key):
            return key
    return known[0] if known else ""


def _has_line(facets: Mapping[str, Sequence[Result]], key: str) -> bool:
    return any(len({_size(result, key) for result in members}) > 1 for members in facets.values())


def _format(result: Result) -> str:
    return str(next((result.case[key] for key in _FORMAT_KEYS if key in result.case), ""))


def _with_format(name: str, result: Result) -> str:
    return name if _format(result) in name else f"{name} {_format(result)}"


def _facets(results: Sequence[Result], free: Collection[str]) -> dict[str, list[Result]]:
    """Groups the results whose cases are equal but for the `free` keys, under short titles."""
    words = [key for key, value in results[0].case.items() if isinstance(value, str)]
    shown = {*varying(result.case for result in results), *words, *SHAPE_KEYS} - {*free}
    facets = group(results, lambda r: describe({k: v for k, v in r.case.items() if k not in free}))
    titled = {short_case(members[0].case, shown): members for members in facets.values()}
    return titled if len(titled) == len(facets) else facets


def _series(
    results: Sequence[Result], names: Mapping[Result, str], point: Callable[[Result], Point]
) -> dict[str, list[Point]]:
    return {
        name: sorted(map(point, members), key=lambda point: point.x)
        for name, members in group(results, names.__getitem__).items()
    }
