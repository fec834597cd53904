"""Writes the page and its plots."""

import base64
import collections
import re
from collections.abc import Sequence
from pathlib import Path

import jinja2

from moekit import _cli, _files
from moekit.tools.report import plots, tables
from moekit.tools.report.baseline import Comparison
from moekit.tools.report.grouping import group, latest
from moekit.tools.report.result import Result

_TEMPLATE = Path(__file__).with_name("page.html")
_TITLE = b"<title>moekit benchmark report</title>"  # Every release's page has it.


def write(
    folder: Path, results: Sequence[Result], comparison: Comparison | None, warnings: Sequence[str]
) -> Path:
    path = folder / "index.html"
    if path.is_file() and path.stat().st_size and _TITLE not in path.read_bytes():
        raise _cli.UsageError(f"{path} is not a moekit report: choose another --output")
    sections = []
    taken: collections.Counter[str] = collections.Counter()
    parts = group(latest(results), lambda result: (result.benchmark, result.hardware))
    for (benchmark, hardware), members in parts.items():
        title = f"{benchmark} on {hardware}"
        images = []
        for plot in plots.draw(members, title):
            # A benchmark's name comes from the file, so it must not be able to name a folder.
            stem = f"{re.sub(r'[^a-z0-9_]+', '_', benchmark.lower())[:60]}-{plot.kind}"
            taken[stem] += 1
            suffix = f"-{taken[stem]}" if taken[stem] > 1 else ""
            _files.write(folder / f"{stem}{suffix}.png", plot.png)
            images.append((plot.caption, base64.b64encode(plot.png).decode()))
        runs = group(members, lambda result: str(result.record.get("commit")))
        sections.append(
            {
                "title": title,
                "images": images,
                "table": tables.results_table(members),
                "commits": [run[-1].record for run in runs.values()],
            }
        )
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    html = environment.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(
        sections=sections,
        warnings=warnings,
        remarks=comparison.remarks() if comparison else [],
        changes=tables.changes_table(comparison.changes) if comparison else None,
    )
    _files.write(path, html.encode(errors="replace"))
    return path
