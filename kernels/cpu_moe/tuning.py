"""This CPU's table of tuned tile sizes, which `moekit bench cpu_moe --autotune` fills."""

import dataclasses
import fcntl
import functools
import json
import platform
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moekit._files import replacing
from moekit._machine import cache_dir, read_text
from moekit.kernels.cpu_moe._spec import Tiling

if TYPE_CHECKING:
    from moekit.kernels.cpu_moe._experts import CpuExperts

__all__ = ["save_tuning", "table_path"]

_VERSION = 1


@functools.cache
def _cpu_name() -> str:
    text = read_text(Path("/proc/cpuinfo"))
    # A virtual machine may give several generations one name, so the numbers count too.
    fields = "model name", "cpu family", "model", "CPU implementer", "CPU part"
    found = (re.search(rf"^{field}\s*:(.*)", text, re.MULTILINE) for field in fields)
    words = re.findall(r"[a-z0-9]+", " ".join(match[1] for match in found if match).lower())
    return "-".join(words) or platform.machine()


def table_path() -> Path:
    return cache_dir() / "tuning" / f"{_cpu_name()}.json"


def _key(layer: "CpuExperts") -> str:
    sizes = f"H={layer.hidden_size} I={layer.intermediate_size}"
    return f"{layer.isa} {layer.format} {sizes} threads={layer.pool.threads}"


def _read_table(path: Path) -> dict[str, Tiling]:
    try:
        table: Any = json.loads(path.read_bytes())
        if table["version"] != _VERSION:
            raise ValueError(f"this release reads version {_VERSION}, not {table['version']!r}")
        return {key: Tiling(**sizes) for key, sizes in table["tilings"].items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"cannot read the tuning table {path}: {error!r}") from None


def saved_tiling(layer: "CpuExperts") -> Tiling:
    try:
        return _read_table(table_path()).get(_key(layer), Tiling())
    except ValueError as error:
        warnings.warn(f"{error}; using the default tile sizes", stacklevel=1)
        return Tiling()


def save_tuning(layer: "CpuExperts", tiling: Tiling) -> Path:
    """Makes `tiling` the default of later layers like this one. A damaged table is kept."""
    path = table_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        tilings = _read_table(path) | {_key(layer): tiling}
        rows = {key: dataclasses.asdict(tilings[key]) for key in sorted(tilings)}
        with replacing(path) as file:
            file.write(json.dumps({"version": _VERSION, "tilings": rows}, indent=1).encode())
    return path
