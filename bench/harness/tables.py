"""Records as tables. A column is a function from a record to a cell."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from moekit.bench.harness import display
from moekit.bench.harness.schema import COPY, Record

Column = Callable[[Record], str]


def table(
    records: Iterable[Record], names: Mapping[str, Column], figures: Mapping[str, Column]
) -> str:
    """A row for each record. One that is wrong or skipped has its reason in place of figures."""

    def row(record: Record) -> list[str]:
        cells = [cell(record) for cell in names.values()]
        if record["status"] == "ok":
            return cells + [cell(record) for cell in figures.values()]
        status = "WRONG" if record["status"] == "wrong" else "skipped"
        return [*cells, f"{status}: {record['reason']}"]

    return display.table([*names, *figures], map(row, records), left=len(names))


def column(
    value: str | Callable[[Record], Any], style: str | Callable[[Any], str] = "{}"
) -> Column:
    """Shows a key of the record or its case, or a function of the record. None is a dash."""

    def cell(record: Record) -> str:
        found = value(record) if callable(value) else record.get(value, record["case"].get(value))
        return "-" if found is None else style(found) if callable(style) else style.format(found)

    return cell


def duration(value: str | Callable[[Record], float | None]) -> Column:
    """Of a time in microseconds."""
    return column(value, lambda us: display.duration(us / 1e6))


def relative(
    value: str | Callable[[Record], Any], baselines: Iterable[Record]
) -> Callable[[Record], float | None]:
    """A record's value over the least among the `baselines` of its case that were timed."""
    get = value if callable(value) else operator.itemgetter(value)
    timed = [record for record in baselines if record["status"] == "ok"]

    def ratio(record: Record) -> float | None:
        bases = [get(base) for base in timed if base["case"] == record["case"]]
        return get(record) / min(bases) if bases and all([*bases, get(record)]) else None

    return ratio


def speedup(baselines: Iterable[Record]) -> Column:
    return column(relative("median_us", baselines), lambda ratio: f"{1 / ratio:.2f}x")


def kernel_us(record: Record) -> float:
    """Without the launch, where that is known: the time to hold against a ceiling."""
    return float(record["device_median_us"] or record["median_us"])


def _kernel_gbs(record: Record) -> float | None:
    return record["bytes"] / kernel_us(record) / 1e3 if record["bytes"] else None


IMPLEMENTATION = {"implementation": column("implementation")}
BANDWIDTH = {
    "GB/s": column(_kernel_gbs, "{:.1f}"),
    "of copy": column(lambda r: (rate := _kernel_gbs(r)) and rate / r["ceilings"][COPY], "{:.0%}"),
}
