"""Describes the machine and the commit that a result came from."""

import functools
import os
import platform
import subprocess
from pathlib import Path
from typing import Any

import psutil

from moekit import _machine
from moekit._machine import cache_dir as cache_dir
from moekit._machine import read_text

_CPUS = Path("/sys/devices/system/cpu")
_SIZE_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30}
_ASSUMED_CACHE_BYTES = 64 * 2**20


def _cpuinfo(key: str) -> list[str]:
    lines = (line.partition(":") for line in read_text(Path("/proc/cpuinfo")).splitlines())
    return [value.strip() for name, _, value in lines if name.strip() == key]


@functools.cache
def cpu_flags() -> frozenset[str]:
    return frozenset((_cpuinfo("flags") or _cpuinfo("Features") or [""])[0].split())


def usable_cpus() -> int:
    return len(_machine.usable_cpus())


@functools.cache
def cpu_cache_bytes() -> int:
    """The sum of the last-level caches of the CPUs that this process may run on."""
    caches: dict[int, dict[str, int]] = {}
    for cpu in _machine.usable_cpus():
        for cache in _CPUS.glob(f"cpu{cpu}/cache/index*"):
            size, level = read_text(cache / "size"), read_text(cache / "level")
            if level and size[-1:] in _SIZE_UNITS:
                sharers = read_text(cache / "shared_cpu_list")
                caches.setdefault(int(level), {})[sharers] = int(size[:-1]) * _SIZE_UNITS[size[-1]]
    if caches:
        return sum(caches[max(caches)].values())
    # Sandboxes hide sysfs. Intel CPUs report their last level here.
    reported = [int(size.split()[0]) * 1024 for size in _cpuinfo("cache size")]
    return max([_ASSUMED_CACHE_BYTES, *reported])


def describe_machine() -> dict[str, Any]:
    return {
        "system_name": platform.system(),
        "node_name": platform.node(),
        "cpu_model": (_cpuinfo("model name") or [platform.machine()])[0],
        "memory_size_GB": round(psutil.virtual_memory().total / 2**30, 2),
        "cpu_core_count": os.cpu_count(),
        "cpu_socket_count": len(set(_cpuinfo("physical id"))) or 1,
        "python_version": platform.python_version(),
    }


def describe_commit(root: Path | None = None) -> dict[str, Any]:
    """The state of moekit's own checkout; unknown (None) for an installed package."""
    root = root or Path(__file__).resolve().parents[2]

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(root), *arguments]
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, errors="replace")

    unknown = dict.fromkeys(("commit", "commit_message", "dirty", "dirty_files"))
    # Left to search upwards, git would describe whichever repository holds the user's venv.
    if not (root / ".git").exists():
        return unknown
    try:
        commit, _, message = git("log", "-1", "--format=%H%n%B").partition("\n")
        changes = git("status", "--porcelain").splitlines()
    except (OSError, subprocess.CalledProcessError):
        return unknown
    return {
        "commit": commit,
        "commit_message": message.strip(),
        "dirty": bool(changes),
        "dirty_files": changes,
    }
