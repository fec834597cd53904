"""The whole-model benchmark's records as tables."""

from collections.abc import Sequence

from moekit.bench.harness import display
from moekit.bench.harness.schema import READ, Record
from moekit.bench.harness.tables import column, table
from moekit.bench.models.loaded import label


def _label(record: Record) -> str:
    return label(record["implementation"], record["settings"], record["case"].get("n_cpu_moe"))


_SPEED = {
    "tokens/s": column("tokens_per_second", "{:.1f}"),
    "spread": column("spread", "{:.0%}"),
    "vs stock": column("speedup_over_transformers", "{:.2f}x"),
    "vs llama.cpp": column("speedup_over_llama.cpp", "{:.2f}x"),
    "KL": column("kl", "{:.5f}"),
    "limit": column("kl_limit", "{:.3g}"),
    "top-1": column("top1_agreement", "{:.3f}"),
}
_BYTES = {
    "a token": column("token_bytes", lambda size: f"{size / 1e6:.0f} MB"),
    "of read": column("share_of_read", "{:.0%}"),
}
_LOADING = {
    "load": column("load_seconds", "{:.2f} s"),
    "first token": column("first_token_seconds", "{:.2f} s"),
    "packed": column("reopen_seconds", "{:.2f} s"),
    "peak memory": column("peak_memory_bytes", display.size),
}


def speed(title: str, records: Sequence[Record]) -> str:
    """One case's table, the peers' settings, and a line for each engine that has no time."""
    timed = [record for record in records if record["status"] == "ok"]
    read = next((r["ceilings"][READ] for r in timed if READ in r["ceilings"]), None)
    lines = [table(timed, {title: _label}, _SPEED | (_BYTES if read else {}))] if timed else []
    lines += [f"read bandwidth: {read:.1f} GB/s"] if read else []
    lines += [f"{_label(r)}: {r['variant']}" for r in timed if r["variant"]]
    # A reason starts with the engine's label.
    lines += [r["reason"].replace(":", f" {r['status']}:", 1) for r in records if r["reason"]]
    return "\n".join(lines)


def loading(records: Sequence[Record]) -> str:
    timed = {_label(record): record for record in records if record["status"] == "ok"}
    return table(timed.values(), {"loading": _label}, _LOADING)
