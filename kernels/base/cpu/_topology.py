"""The CPUs, cores and NUMA nodes that this process may use."""

import dataclasses
import math
from collections.abc import Iterable
from pathlib import Path

from moekit._machine import cgroups, read_text, usable_cpus


@dataclasses.dataclass(frozen=True)
class Topology:
    # Node -> its cores -> each core's CPUs.
    nodes: dict[int, list[list[int]]]
    # The cgroup's CPU quota, rounded down but at least 1.
    quota: int | None = None

    def cpus(self, node: int) -> list[int]:
        """One CPU of every core, then their second hardware threads."""
        cores = self.nodes[node]
        return [core[i] for i in range(max(map(len, cores))) for core in cores if i < len(core)]


def _parse_cpus(text: str) -> set[int]:
    """Reads the kernel's form, such as 0-3,8."""
    ranges = (part.partition("-") for part in text.split(",") if part)
    return {cpu for first, _, last in ranges for cpu in range(int(first), int(last or first) + 1)}


def _quota_of(folder: Path) -> float:
    quota, _, period = read_text(folder / "cpu.max").partition(" ")
    if not quota:
        quota, period = (
            read_text(folder / "cpu.cfs_quota_us"),
            read_text(folder / "cpu.cfs_period_us"),
        )
    return int(quota) / int(period) if quota.isdigit() and period.isdigit() else math.inf


def _cgroup_quota(root: Path) -> int | None:
    """The tightest quota of this process's cgroup and its ancestors, in version 1 or 2."""
    quota = min(map(_quota_of, cgroups("cpu", root)), default=math.inf)
    return None if quota == math.inf else max(1, int(quota))


def discover(root: Path = Path("/"), allowed: Iterable[int] | None = None) -> Topology:
    """Reads sysfs under `root`. Where it is silent, each CPU is a core of node 0."""
    usable = set(usable_cpus() if allowed is None else allowed)
    system = root / "sys/devices/system"
    node_of = {
        cpu: int(folder.name.removeprefix("node"))
        for folder in system.glob("node/node[0-9]*")
        for cpu in _parse_cpus(read_text(folder / "cpulist"))
    }
    nodes: dict[int, list[list[int]]] = {}
    while usable:
        cpu = min(usable)
        siblings = _parse_cpus(read_text(system / f"cpu/cpu{cpu}/topology/thread_siblings_list"))
        core = (siblings & usable) | {cpu}
        nodes.setdefault(node_of.get(cpu, 0), []).append(sorted(core))
        usable -= core
    return Topology(dict(sorted(nodes.items())), _cgroup_quota(root))
