"""The whole-model benchmark's records as tables."""

from collections.abc import Sequence

from moekit.bench.harness import display
from moekit.bench.harness.schema import Record
from moekit.bench.harness.tables import column, table
from moekit.bench.models.loaded import PHASES, label


def _label(record: Record) -> str:
    return label(record["implementation"], record["settings"])


def _rest(record: Record) -> float | None:
    experts = record.get("experts_share")
    return experts and 1 - experts - record["linear_share"]


_SPEED = {
    "tokens/s": column("tokens_per_second", "{:.1f}"),
    "spread": column("spread", "{:.0%}"),
    "vs stock": column("speedup_over_transformers", "{:.2f}x"),
    "vs llama.cpp": column("speedup_over_llama.cpp", "{:.2f}x"),
    "KL": column("kl", "{:.5f}"),
    "top-1": column("top1_agreement", "{:.3f}"),
    "experts": column("experts_share", "{:.0%}"),
    "linear": column("linear_share", "{:.0%}"),
    "rest": column(_rest, "{:.0%}"),
    "experts / alone": column("experts_time_over_alone", "{:.2f}x"),
}
_LOADING = {
    "checkpoint": column("load_seconds", "{:.2f} s"),
    "packed": column("reopen_seconds", "{:.2f} s"),
    "peak memory": column("peak_memory_bytes", display.size),
}


def report(records: Sequence[Record]) -> str:
    """A table for each phase, one of loading, and a line for each engine that has no time."""
    timed = [record for record in records if record["status"] == "ok"]
    name = column(lambda record: f"{_label(record)}, {record['variant']}".removesuffix(", "))
    tables = [
        table([r for r in timed if r["case"]["phase"] == phase], {phase: name}, _SPEED)
        for phase in PHASES
    ]
    tables.append(table({_label(r): r for r in timed}.values(), {"loading": _label}, _LOADING))
    # A reason starts with the engine's label.
    remarks = [r["reason"].replace(":", f" {r['status']}:", 1) for r in records if r["reason"]]
    return "\n".join(["\n\n".join(tables), *remarks])
