"""The memory, CPUs and cache folder that this process may use, and a guard against large sizes.

It is here, below every layer, because golden/ and kernels/ both need it and share nothing else.
"""

import contextlib
import ctypes
import decimal
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    import torch

# A limit's file, and the counts of memory that cannot be reclaimed, in cgroup versions 2 and 1.
_MEMORY_LIMITS = {
    "memory.max": ("anon", "shmem"),
    "memory.limit_in_bytes": ("total_rss", "total_shmem"),
}
_OUT_OF_MEMORY_TEXTS = ("can't allocate memory", "out of memory", "bad_alloc")


def read_text(path: Path) -> str:
    """For /proc and /sys, which a sandbox may hide. What cannot be read is empty."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def cache_dir() -> Path:
    """Where moekit keeps the files that it can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "moekit")


def cgroups(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, in version 1 or 2.

    A container may see its own group as the topmost, and then the others do not exist.
    """
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            for folder in (relative, *relative.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that can still be used, within every container's limit. Cached files give way."""
    available = int(psutil.virtual_memory().available)
    for folder in cgroups("memory", root):
        for file, kinds in _MEMORY_LIMITS.items():
            if (limit := read_text(folder / file)).isdigit():
                counts = map(str.split, read_text(folder / "memory.stat").splitlines())
                used = sum(int(count[1]) for count in counts if count[0] in kinds)
                available = min(available, max(int(limit) - used, 0))
    return available


def available_on_gpu(device: "torch.device") -> int:
    import torch

    module = torch.get_device_module(device)
    cached = module.memory_reserved(device) - module.memory_allocated(device)
    return int(module.mem_get_info(device)[0] + cached)


def size(nbytes: float) -> str:
    # A float could not hold every product of a user's sizes.
    exact = decimal.Decimal(nbytes)
    if exact >= 10**18:
        return f"{exact / 10**9:.1e} GB"
    return f"{exact / 10**9:.1f} GB" if exact >= 10**9 else f"{exact / 10**6:.1f} MB"


def require_memory(
    nbytes: float, purpose: str, device: "torch.device | None" = None, *, advice: str = ""
) -> None:
    """Raises MemoryError unless the host, or `device`, has room. Commands then exit with 2.

    Call it before allocating: Linux grants more than it has, and kills the process that uses it.
    """
    if device is None or device.type == "cpu":
        kind, available = "memory", available_memory()
    else:
        kind, available = f"memory on {device}", available_on_gpu(device)
    if nbytes > available:
        text = f"{purpose} needs {size(nbytes)} of {kind}, and {size(available)} is available"
        raise MemoryError(f"{text}; {advice}" if advice else text)


def trim_heap() -> None:
    """Returns freed memory to the system. glibc keeps any that lies below a block in use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    """torch's allocators raise a RuntimeError, which is known by its type's name or its text."""
    known = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return known or any(text in str(error) for text in _OUT_OF_MEMORY_TEXTS)


def openmp_places() -> list[set[int]]:
    """The sets of CPUs to which OpenMP binds torch's threads, in order. Usually there are none."""
    process = ctypes.CDLL(None)
    if not hasattr(process, "omp_get_place_proc_ids") or not process.omp_get_proc_bind():
        return []
    places = []
    for place in range(process.omp_get_num_places()):
        cpus = (ctypes.c_int * process.omp_get_place_num_procs(place))()
        process.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    return places


def usable_cpus() -> set[int]:
    """The calling thread's CPUs, or those of all OpenMP's places if it is bound to one of them.

    Under OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY, importing torch binds the main thread, and
    new threads inherit that. OpenMP takes its places from the CPUs that the process started with.
    """
    own, places = os.sched_getaffinity(0), openmp_places()
    return own.union(*places) if own in places else own


@contextlib.contextmanager
def unbound() -> Iterator[None]:
    """A process that the body starts gets all usable CPUs, and not just its parent's one place."""
    own, usable = os.sched_getaffinity(0), usable_cpus()
    if own == usable:
        yield
        return
    os.sched_setaffinity(0, usable)
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)
