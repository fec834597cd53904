"""Turns benchmark records into one self-contained HTML page and PNG plots.

moekit report RESULTS.jsonl... [--output=FOLDER] [--baseline=OLD.jsonl]
"""

from pathlib import Path

from absl import flags

from moekit import _cli
from moekit.bench.harness import display
from moekit.tools.report import baseline, reading, tables
from moekit.tools.report.grouping import latest
from moekit.tools.report.naming import describe

_OUTPUT = flags.DEFINE_string("output", "report", "The folder for index.html and the plots.")
_BASELINE = flags.DEFINE_string("baseline", None, "Earlier records. A slowdown then exits 1.")
_MIN_CHANGE = flags.DEFINE_float(
    "min_change", 0.03, "The smallest relative change in time that counts, however low the noise."
)
flags.register_validator(_MIN_CHANGE, lambda value: 0 <= value < float("inf"), "must be 0 or more")


def _print(comparison: baseline.Comparison) -> None:
    table = tables.changes_table(comparison.changes)
    if rows := [row.cells for row in table.rows if row.style not in ("same", "new")]:
        print(display.table(table.header, rows, left=table.left))
    print("\n".join(comparison.remarks()))


def main(argv: list[str]) -> int:
    if not argv[1:]:
        raise _cli.UsageError("name one or more files of records: moekit report RESULTS.jsonl")
    warnings: list[str] = []

    def warn(text: str) -> None:
        warnings.append(text)
        display.note(f"warning: {text}")

    paths = dict.fromkeys(Path(name).expanduser() for name in argv[1:])
    results = [result for path in paths for result in reading.read(path, warn)]
    for result in latest(results):
        if result.status == "wrong":
            name = f"{result.benchmark} {result.implementation}"
            warn(f"{name} was wrong at {describe(result.case)}: {result.record.get('reason')}")
    comparison = None
    if _BASELINE.value is not None:
        old = reading.read(Path(_BASELINE.value).expanduser(), warn)
        comparison = baseline.compare(old, results, _MIN_CHANGE.value)
    try:
        from moekit.tools.report import page
    except ModuleNotFoundError as error:
        raise _cli.UsageError(f"needs {error.name}: pip install jinja2 matplotlib") from error
    folder = Path(_OUTPUT.value).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        print(f"wrote {page.write(folder, results, comparison, warnings)}")
    except OSError as error:
        raise _cli.UsageError(f"cannot write to the folder {folder}: {error.strerror}") from error
    if comparison is None:
        return 0
    _print(comparison)
    if not comparison.matched and not comparison.failures:
        # Exit status 0 would tell a CI job that nothing got slower.
        raise _cli.UsageError(f"--baseline={_BASELINE.value} has no timed case in common")
    return 1 if comparison.failures else 0


if __name__ == "__main__":
    _cli.run(main)
