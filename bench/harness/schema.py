"""The names in records that their writers and their readers must agree on. Needs no torch."""

from typing import Any, Literal

SCHEMA_VERSION = 1

Record = dict[str, Any]
Status = Literal["ok", "skipped", "wrong"]

# The implementation that is ours. A benchmark may add a suffix, to time it in several ways.
OURS = "moekit"
READ = "read_GBs"
COPY = "copy_GBs"


def peak_name(kind: str) -> str:
    return f"peak_{kind}_TOPS"


def is_peak(ceiling: str) -> bool:
    return ceiling.endswith("_TOPS")


def is_bandwidth(ceiling: str) -> bool:
    return ceiling.endswith("_GBs")
