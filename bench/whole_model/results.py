"""The whole-model benchmark's records and tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from moekit.bench.harness import display, stats
from moekit.bench.harness.records import Recorder
from moekit.bench.whole_model.entrant import PHASES, Entrant


def _peer(entrants: Sequence[Entrant], ours: Entrant, phase: str, name: str) -> Entrant | None:
    """Stock transformers at its fastest, or llama.cpp at the same width."""
    for peer in entrants:
        comparable = name == "transformers" or peer.format == ours.format
        if peer.implementation == name and phase in peer.timings and comparable:
            return peer
    return None


def _figures(entrants: Sequence[Entrant], entrant: Entrant, phase: str) -> dict[str, Any]:
    timing = entrant.timings[phase]
    figures = {
        "tokens_per_second": len(entrant.text.tokens(phase)) / timing.median,
        **entrant.figures,
        **entrant.quality[phase],
    }
    if profile := entrant.profiles.get(phase):
        for part in ("experts", "linear"):
            figures[f"{part}_share"] = profile[part].median / profile["total"].median
        slowdown = stats.speedup(profile["experts_alone"], over=profile["experts"])
        figures["experts_time_over_alone"] = slowdown.ratio
    for name in ("transformers", "llama.cpp") if entrant.implementation == "moekit" else ():
        if peer := _peer(entrants, entrant, phase, name):
            figures[f"speedup_over_{name}"] = stats.speedup(timing, over=peer.timings[phase]).ratio
    return figures


def _cell(value: float | None, pattern: str) -> str:
    return "-" if value is None else pattern.format(value)


def report(entrants: Sequence[Entrant], recorder: Recorder, case: Mapping[str, Any]) -> str:
    """Records each timed phase, and returns the tables."""
    tables = []
    for phase in PHASES:
        rows = []
        for entrant in (entrant for entrant in entrants if phase in entrant.timings):
            figures, tokens = _figures(entrants, entrant, phase), len(entrant.text.tokens(phase))
            recorder.add(
                case={**case, "phase": phase, "tokens": tokens, "quant_mode": entrant.format},
                implementation=entrant.implementation,
                settings=entrant.settings,
                timing=entrant.timings[phase],
                extra={"variant": entrant.variants[phase], **figures},
            )
            shares = [figures.get(f"{part}_share") for part in ("experts", "linear")]
            rest = None if None in shares else 1 - sum(filter(None, shares))
            rows.append(
                [
                    ", ".join(filter(None, [entrant.label, entrant.variants[phase]])),
                    f"{figures['tokens_per_second']:.1f}",
                    display.percent(entrant.timings[phase].spread),
                    _cell(figures.get("speedup_over_transformers"), "{:.2f}x"),
                    _cell(figures.get("speedup_over_llama.cpp"), "{:.2f}x"),
                    f"{figures['kl']:.5f}",
                    f"{figures['top1_agreement']:.3f}",
                    *map(display.percent, (*shares, rest)),
                    _cell(figures.get("experts_time_over_alone"), "{:.2f}x"),
                ]
            )
        header = [phase, "tokens/s", "spread", "vs stock", "vs llama.cpp", "KL", "top-1"]
        header += ["experts", "linear", "rest", "experts / alone"]
        tables.append(display.table(header, rows))
    loading = [
        [
            entrant.label,
            _cell(entrant.figures["load_seconds"], "{:.2f} s"),
            _cell(entrant.figures.get("reopen_seconds"), "{:.2f} s"),
            display.size(peak) if (peak := entrant.figures["peak_memory_bytes"]) else "-",
        ]
        for entrant in entrants
        if entrant.timings
    ]
    tables.append(display.table(["loading", "checkpoint", "packed", "peak memory"], loading))
    return "\n\n".join(tables)
