"""Progress on standard error, tables on standard output."""

import sys
from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar

import tqdm

from moekit._machine import size as size

Item = TypeVar("Item")


def note(text: str) -> None:
    tqdm.tqdm.write(text, file=sys.stderr)


def progress(items: Iterable[Item], label: str, total: int | None = None) -> Iterable[Item]:
    """Draws a bar on a terminal, and writes one line to a log."""
    if not sys.stderr.isatty():
        note(f"{label} ...")
        return items
    bar: Iterable[Item] = tqdm.tqdm(items, desc=label, total=total, leave=False)
    return bar


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, left: int = 1) -> str:
    """Aligns the first `left` columns to the left and the others to the right.

    The last cell of a row with fewer cells than the header is a remark: it spans the rest.
    """
    lines = [header, *rows]
    aligned = [line if len(line) == len(header) else line[:-1] for line in lines]
    widths = [
        max(len(cells[column]) for cells in aligned if column < len(cells))
        for column in range(len(header))
    ]
    text = []
    for line, cells in zip(lines, aligned, strict=True):
        padded = [
            cell.ljust(widths[column]) if column < left else cell.rjust(widths[column])
            for column, cell in enumerate(cells)
        ]
        text.append("  ".join([*padded, *line[len(cells) :]]).rstrip())
    return "\n".join(text)


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.3f} s"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def listed(values: Collection[object]) -> str:
    return ", ".join(map(str, values))
