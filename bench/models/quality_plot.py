"""Draws KL against bits per weight, for the records in which only the experts are quantised."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib import ticker
from matplotlib.figure import Figure

from moekit._files import replacing
from moekit.bench.harness.schema import OURS, Record

_STYLES = {OURS: ("#0050c8", "o"), "ggml": ("#d55e00", "s")}


def draw(records: Iterable[Record], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    shown = [r for r in records if r["status"] == "ok" and "bits_per_weight" in r]
    for record in shown:
        name, point = record["implementation"], (record["bits_per_weight"], record["kl"])
        colour, marker = _STYLES[name]
        axes.errorbar(*point, record["kl_standard_error"], color=colour, marker=marker, capsize=2)
        label = f"{name} {record['settings']['variant']}"
        place: dict[str, Any] = {"xytext": (7, 0), "textcoords": "offset points", "va": "center"}
        axes.annotate(label, point, color=colour, fontsize=8, parse_math=False, **place)
    axes.set(xlabel="Bits per expert weight", ylabel="KL from float32", yscale="log")
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 3, 5)))
    axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    left, right = axes.get_xlim()
    axes.set_xlim(left, right + (right - left) / 3)  # The labels need room.
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.grid(alpha=0.3)
    with replacing(path) as file:
        figure.savefig(file, format="png")
