"""The thread pool, and where its threads run."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from moekit._machine import openmp_places
from moekit.kernels._native import base as _native
from moekit.kernels.base.cpu import _topology
from moekit.kernels.base.torch import ops
from moekit.kernels.base.torch.checks import check_integer

_MAX_THREADS = 4096
_ANY_NODE = -1
Result = TypeVar("Result")


def _choose_nodes(topology: _topology.Topology, numa_nodes: Any) -> list[int]:
    if numa_nodes is None:
        return list(topology.nodes)
    if not isinstance(numa_nodes, Sequence):
        raise TypeError(f"numa_nodes must be a list of node numbers, got {numa_nodes!r}")
    nodes = [check_integer("numa_nodes", node, 0) for node in numa_nodes]
    if not nodes or len(set(nodes)) < len(nodes) or not topology.nodes.keys() >= set(nodes):
        raise ValueError(
            f"numa_nodes must be distinct nodes on which this process may run, which are "
            f"{list(topology.nodes)}; got {nodes}"
        )
    return nodes


def _given_counts(nodes: list[int], threads: int | None, threads_per_node: Any) -> dict[int, int]:
    if not isinstance(threads_per_node, Sequence):
        threads_per_node = [threads_per_node] * len(nodes)
    counts = [check_integer("threads_per_node", n, 1, _MAX_THREADS) for n in threads_per_node]
    if len(counts) != len(nodes):
        raise ValueError(f"threads_per_node has {len(counts)} counts for the nodes {nodes}")
    if threads not in (None, sum(counts)):
        raise ValueError(f"threads is {threads}, but threads_per_node adds up to {sum(counts)}")
    return dict(zip(nodes, counts, strict=True))


def _spread(topology: _topology.Topology, nodes: list[int], threads: int) -> dict[int, int]:
    """Gives each thread to the node whose cores are then least loaded."""
    counts = dict.fromkeys(nodes, 0)
    for _ in range(threads):
        counts[min(nodes, key=lambda node: (counts[node] + 1) / len(topology.nodes[node]))] += 1
    return {node: count for node, count in counts.items() if count}


def _can_borrow(topology: _topology.Topology, threads: int) -> bool:
    """Whether OpenMP has bound each of torch's first `threads` threads to a core of its own."""
    places = openmp_places()
    is_stacked = os.getenv("OMP_PROC_BIND", "").strip().lower().startswith(("master", "primary"))
    if is_stacked or torch.get_num_threads() > len(places):
        return False
    cpus = set().union(*places[:threads])
    cores = itertools.chain(*topology.nodes.values())
    return sum(not cpus.isdisjoint(core) for core in cores) >= threads


def _move_to(cpus: list[int]) -> None:
    if cpus:
        with contextlib.suppress(OSError):  # A refusal is slower at worst.
            os.sched_setaffinity(0, cpus)


class CpuPool:
    """Persistent threads for the CPU ops. It runs one call at a time, in which the caller joins.

    Args:
        threads: By default one for each core that the affinity mask and the cgroup quota allow.
            Unless nodes are named, that is capped by `torch.get_num_threads()`.
        numa_nodes: The nodes to use; by default all. Each holds a slice of every expert.
        threads_per_node: One count for every node, or a count for each.
        pin: Whether each worker keeps to one CPU. By default it does when nodes are named, and
            otherwise keeps to its node.
    """

    def __init__(
        self,
        threads: int | None = None,
        *,
        numa_nodes: Sequence[int] | None = None,
        threads_per_node: int | Sequence[int] | None = None,
        pin: bool | None = None,
    ) -> None:
        topology = _topology.discover()
        nodes = _choose_nodes(topology, numa_nodes)
        if threads is not None:
            threads = check_integer("threads", threads, 1, _MAX_THREADS)
        if threads_per_node is not None:
            self._counts = _given_counts(nodes, threads, threads_per_node)
        else:
            if threads is None:
                cores = sum(len(topology.nodes[node]) for node in nodes)
                cap = torch.get_num_threads() if numa_nodes is None else cores
                threads = min(cores, topology.quota or cores, cap)
            self._counts = _spread(topology, nodes, threads)

        is_named = numa_nodes is not None or threads_per_node is not None
        is_placed = is_named or len(self._counts) > 1
        # Once OpenMP has bound this thread, new threads must be given the other CPUs back.
        usable = [cpu for node in topology.nodes for cpu in topology.cpus(node)]
        self._anywhere = usable if len(openmp_places()) > 1 else []
        placements: list[tuple[int, list[int]]] = []
        for index, (node, count) in enumerate(self._counts.items()):
            cpus = topology.cpus(node)
            if pin or (pin is None and is_named):
                placements += [
                    (index, [cpu]) for cpu in itertools.islice(itertools.cycle(cpus), count)
                ]
            else:
                placements += [(index, cpus if pin is None and is_placed else [])] * count
        if self._anywhere and not placements[0][1]:
            placements = [(index, self._anywhere) for index, _ in placements]
            if _can_borrow(topology, self.threads):
                placements[0] = (0, [])
        self.native = _native.Pool(placements, list(self._counts) if is_placed else [_ANY_NODE])
        self.handle = ops.new_handle(self)
        # A `moekit::Pool*`, valid while this pool lives.
        self.address: int = self.native.address()
        self._executors: dict[int, ThreadPoolExecutor] = {}

    @property
    def threads(self) -> int:
        return sum(self._counts.values())

    @property
    def threads_per_node(self) -> dict[int, int]:
        return dict(self._counts)

    def submit(self, call: Callable[[], Result]) -> Future[Result]:
        """Runs `call` after those queued before it, on a thread of its own."""
        # By process, since a forked child lacks its parent's thread.
        if (process := os.getpid()) not in self._executors:
            executor = ThreadPoolExecutor(1, "moekit-submit", _move_to, (self._anywhere,))
            self._executors.setdefault(process, executor)
        return self._executors[process].submit(call)

    def __repr__(self) -> str:
        return f"CpuPool(threads={self.threads}, numa_nodes={list(self._counts)})"


@functools.cache
def default_pool() -> CpuPool:
    """The pool of every op that is given none."""
    return CpuPool()


def pool_or_default(pool: CpuPool | None) -> CpuPool:
    if pool is not None and not isinstance(pool, CpuPool):
        raise TypeError(f"pool must be a CpuPool, got {pool!r}")
    return pool or default_pool()
