"""The CPU benchmark's records as tables."""

import dataclasses
from collections.abc import Sequence

from moekit.bench.harness import display, tables
from moekit.bench.harness.schema import OURS, READ, Record
from moekit.bench.harness.tables import column
from moekit.bench.shapes import Shape


def table(records: Sequence[Record]) -> str:
    """Of one shape, format and thread count. A skipped peer is named once, below."""
    ran = [record for record in records if record["status"] != "skipped"]
    peers = list(dict.fromkeys(name for record in ran for name in record.get("speedup", ())))
    vs = {f"vs {p}": tables.speedup(r for r in ran if r["implementation"] == p) for p in peers}
    lines = [tables.table(ran, _NAMES, _FIGURES | vs)]
    limits: dict[str, list[float]] = {}
    for record in records:
        for name, rate in record["ceilings"].items():
            limits.setdefault(name, []).append(rate)
        if "pack_seconds" in record and record["settings"].get("tuned", True):
            lines.append(
                f"{_name(record)}: a layer is {display.size(record['packed_bytes'])}, packed at "
                f"{record['pack_GBs_per_thread']:.2f} GB of bf16 a second per thread"
            )
        if record["status"] == "skipped":
            lines.append(f"{record['implementation']} skipped: {record['reason']}")
    ranges = [f"{name} {min(rates):.3g} to {max(rates):.3g}" for name, rates in limits.items()]
    return "\n".join([*dict.fromkeys(lines), f"limits: {display.listed(ranges)}"])


def scaling_table(records: Sequence[Record]) -> str:
    """moekit's speed at each thread count, over its speed at the lowest."""
    series: dict[tuple[str, ...], dict[int, float]] = {}
    for record in records:
        if record["implementation"] == OURS and record["status"] == "ok":
            case = record["case"]
            key = (_shape(case), case["quant_mode"], _name(record), case["routing"])
            times = series.setdefault((*key, str(case["tokens"])), {})
            times[case["threads"]] = record["median_us"]
    counts = sorted({threads for times in series.values() for threads in times})
    rows = [
        [*key, *(f"{times[min(times)] / times[n]:.2f}x" if n in times else "-" for n in counts)]
        for key, times in series.items()
    ]
    header = ["shape", "format", "implementation", "routing", "tokens", *map(str, counts)]
    return display.table(header, rows, left=4)


def _shape(case: Record) -> str:
    """One run may have several custom shapes, which only their sizes tell apart."""
    if case["shape"] != "custom":
        return str(case["shape"])
    return str(Shape(*(case[field.name] for field in dataclasses.fields(Shape))))


def _name(record: Record) -> str:
    return f"{record['implementation']} {record['variant']}"


_NAMES = {
    "tokens": column("tokens"),
    "routing": column("routing"),
    "implementation": column(_name),
    "threads": column(lambda r: r["test_parameters"]["CPUInfer_parameter"]),
}
_FIGURES = {
    "median": tables.duration("median_us"),
    "spread": column("spread", "{:.0%}"),
    "GB/s": column("bandwidth_GBs", "{:.1f}"),
    "TOPS": column("flops_TFLOPS", "{:.3f}"),
    "of read": column(lambda r: r["bandwidth_GBs"] / r["ceilings"][READ], "{:.0%}"),
    "of peak": column(lambda r: r["flops_TFLOPS"] / [*r["ceilings"].values()][-1], "{:.0%}"),
    "error": column("error", "{:.4f}"),
    "scratch": column("scratch_bytes", display.size),
}
