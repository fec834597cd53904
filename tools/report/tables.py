"""Results and changes as rows of text."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from moekit.bench.harness import display
from moekit.tools.report.baseline import Change
from moekit.tools.report.grouping import group, varying
from moekit.tools.report.naming import describe, labels, short_case
from moekit.tools.report.result import Result

# Keys of single benchmarks that deserve a column, where the records have them.
_EXTRA_COLUMNS = {
    "tokens_per_second": "tokens/s",
    "wire_bytes": "wire bytes",
    "kl": "KL",
    "top1_agreement": "top-1 agreement",
}


@dataclasses.dataclass(frozen=True)
class Row:
    """A row with fewer cells than the header ends in a remark."""

    cells: list[str]
    style: str = ""
    detail: str = ""


@dataclasses.dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[Row]
    left: int
    caption: str = ""


def results_table(results: Sequence[Result]) -> Table:
    """Of one benchmark on one machine. Columns that no result fills are left out."""
    names, keys = labels(results), varying(result.case for result in results)
    cases = group(results, lambda result: describe(result.case))

    def speed_up(result: Result) -> float | None:
        """Only over peers of the same run: a machine's speed drifts between runs."""
        peers = [
            peer.kernel_seconds
            for peer in cases[describe(result.case)]
            if not peer.is_ours and peer.record.get("run_id") == result.record.get("run_id")
        ]
        fastest = min(filter(None, peers), default=None)
        return _ratio(fastest, result.kernel_seconds) if result.is_ours else None

    columns: dict[str, tuple[Callable[[Result], Any], Callable[[Any], str]]] = {
        "median": (lambda r: r.seconds, display.duration),
        "on device": (lambda r: r.device_seconds, display.duration),
        "spread": (lambda r: r.spread, display.percent),
        "GB/s": (lambda r: _ratio(r.nbytes, r.kernel_seconds), lambda v: f"{v / 1e9:.1f}"),
        "TOPS": (lambda r: _ratio(r.operations, r.kernel_seconds), lambda v: f"{v / 1e12:.3f}"),
        "of limit": (lambda r: r.share_of_limit, display.percent),
        "error": (lambda r: r.error, _plain),
        **{title: (_extra(key), _plain) for key, title in _EXTRA_COLUMNS.items()},
        "vs best peer": (speed_up, "{:.2f}x".format),
    }
    columns = {
        title: column
        for title, column in columns.items()
        if any(column[0](result) is not None for result in results)
    }
    rows = []
    for members in cases.values():
        for result in members:
            cells = [short_case(result.case, keys) if result is members[0] else ""]
            cells.append(_with_variant(names[result], result))
            if result.status == "ok":
                values = [(get(result), show) for get, show in columns.values()]
                cells += ["" if value is None else show(value) for value, show in values]
            else:
                cells.append(f"{result.status}: {result.record.get('reason')}")
            style = ["first"] * (result is members[0]) + ["ours"] * result.is_ours
            tiles = found if isinstance(found := result.record.get("variant"), dict) else {}
            detail = describe({**result.case, **result.settings, **tiles})
            rows.append(Row(cells, " ".join([*style, result.status]), detail))
    shared = {key: value for key, value in results[0].case.items() if key not in keys}
    return Table(["case", "implementation", *columns], rows, 2, short_case(shared, shared))


def changes_table(changes: Sequence[Change]) -> Table:
    rows = []
    for benchmark, members in group((c.new for c in changes), lambda r: r.benchmark).items():
        names, keys = labels(members), varying(result.case for result in members)
        for change in (change for change in changes if change.new.benchmark == benchmark):
            old, new = change.old, change.new
            cells = [
                f"{benchmark} {short_case(new.case, keys)}".strip(),
                names[new],
                change.verdict,
                *(display.duration(r.seconds) if r and r.seconds else "-" for r in (old, new)),
                "-" if change.ratio is None else f"{change.ratio - 1:+.1%}",
                "-" if change.margin is None else f"{change.margin:.1%}",
            ]
            rows.append(Row(cells, change.verdict.lower(), describe(new.case)))
    return Table(["case", "implementation", "verdict", "before", "now", "change", "noise"], rows, 3)


def _with_variant(name: str, result: Result) -> str:
    return name if result.variant in name else f"{name} ({result.variant})"


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def _extra(key: str) -> Callable[[Result], Any]:
    return lambda result: result.record.get(key)


def _plain(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
