"""Big machines, described by a sysfs tree made here."""

import os
from pathlib import Path

import pytest
import torch

from moekit.kernels import CpuExperts, CpuPool
from moekit.kernels.base.cpu import _pool, _topology
from moekit.kernels.cpu_moe import ceilings
from tests import support
from tests.cpu_moe.child import run_in_child
from tests.cpu_moe.layers import assert_same_bits, random_inputs, random_layer

discover = _topology.discover


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Nodes 0 and 2 have three cores of two threads each, and node 1 has only memory."""
    nodes = {"node0/cpulist": "0-2,6-8", "node1/cpulist": "", "node2/cpulist": "3-5,9-11"}
    write(tmp_path / "sys/devices/system/node", nodes)
    siblings = {f"cpu{i}/topology/thread_siblings_list": f"{i % 6},{i % 6 + 6}" for i in range(12)}
    write(tmp_path / "sys/devices/system/cpu", siblings)
    monkeypatch.setattr(_topology, "discover", lambda: discover(tmp_path, range(12)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    return tmp_path


def test_discovery_keeps_to_the_affinity_mask(machine):
    topology = discover(machine, [0, 1, 6, 10])
    assert topology.nodes == {0: [[0, 6], [1]], 2: [[10]]}
    assert topology.cpus(0) == [0, 1, 6]
    assert discover(machine / "absent", [4, 5]).nodes == {0: [[4], [5]]}


@pytest.mark.parametrize(
    ("threads", "groups", "files"),
    [
        (6, "0::/a/b", {"a/b/cpu.max": "max 100000"}),
        (2, "0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "250000 100000"}),
        (1, "0::/outside", {"cpu.max": "50000 100000"}),
        (3, "4:cpu,x:/a", {"cpu,x/a/cpu.cfs_quota_us": "300", "cpu,x/a/cpu.cfs_period_us": "100"}),
        (6, "4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}),
    ],
)
def test_the_default_is_a_thread_a_core_within_the_quota(machine, threads, groups, files):
    write(machine, {"proc/self/cgroup": groups})
    write(machine / "sys/fs/cgroup", files)
    assert CpuPool().threads == threads


def test_threads_are_shared_among_the_nodes(machine):
    assert CpuPool().threads_per_node == {0: 3, 2: 3}
    assert CpuPool(5).threads_per_node == {0: 3, 2: 2}
    assert CpuPool(1).threads_per_node == {0: 1}
    assert CpuPool(numa_nodes=[2]).threads_per_node == {2: 3}
    assert CpuPool(numa_nodes=[2, 0], threads_per_node=[1, 4]).threads_per_node == {2: 1, 0: 4}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("numa_nodes", {"numa_nodes": [1]}),
        ("numa_nodes", {"numa_nodes": [0, 0]}),
        ("numa_nodes", {"numa_nodes": []}),
        ("threads_per_node", {"threads_per_node": [1, 2, 3]}),
        ("threads_per_node", {"threads_per_node": 0}),
        ("threads", {"threads": 3, "threads_per_node": 2}),
    ],
)
def test_a_bad_placement_is_named(machine, name, options):
    with pytest.raises(ValueError, match=name):
        CpuPool(**options)


@pytest.mark.parametrize("shape", [(3, 200, 130), (2, 20, 10)])
def test_nodes_change_no_bit_and_no_file(machine, shape, format):
    alone = random_layer(format, *shape, pool=CpuPool(1))
    sliced = random_layer(format, *shape, pool=CpuPool(threads_per_node=[1, 2]))
    alone.save(machine / "alone")
    sliced.save(machine / "sliced")
    assert (machine / "alone").read_bytes() == (machine / "sliced").read_bytes()
    loaded = [CpuExperts.load(machine / "alone", pool=sliced.pool, mmap=m) for m in (False, True)]
    for tokens in (1, 70):
        inputs = random_inputs(alone, tokens)
        for layer in (sliced, *loaded):
            assert_same_bits(layer(*inputs), alone(*inputs))


def test_each_node_gets_its_share_of_the_rows_and_the_kernel_is_told(machine):
    layer = random_layer("int8", 2, 128, 192, pool=CpuPool(threads_per_node=[1, 2]))
    (*first, address), (*second, _) = layer._packed.native.gate_up.placement()
    assert (first, second) == ([0, 4], [4, 12])
    if not Path("/proc/self/numa_maps").exists():
        pytest.skip("this kernel has no NUMA support")
    rows = [line.split() for line in Path("/proc/self/numa_maps").read_text().splitlines()]
    policies = {int(row[0], 16): row[1] for row in rows}
    if (
        set(policies.values()) == {"default"}
        and "Seccomp:\t2" in Path("/proc/self/status").read_text()
    ):
        pytest.skip("a system call filter refuses mbind")
    assert policies[max(start for start in policies if start <= address)] == "prefer:0"


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_pinned_workers_keep_to_one_cpu():
    def check():
        before = set(os.listdir("/proc/self/task"))
        pool = CpuPool(2, pin=True)
        (worker,) = set(os.listdir("/proc/self/task")) - before
        while len(os.sched_getaffinity(int(worker))) > 1:
            os.sched_yield()
        assert pool.threads == 2

    run_in_child(check)


BOUND = """
import os, time, torch
from moekit._machine import unbound
from moekit.kernels import CpuPool
own, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
pool = CpuPool()
masks = []
for worker in set(os.listdir("/proc/self/task")) - before:
    deadline = time.monotonic() + 20
    while os.sched_getaffinity(int(worker)) == own and time.monotonic() < deadline:
        time.sleep(0.01)
    masks.append(sorted(os.sched_getaffinity(int(worker))))
submitted = sorted(pool.submit(lambda: os.sched_getaffinity(0)).result())
with unbound():
    inherited = sorted(os.sched_getaffinity(0))
print([len(own), own == os.sched_getaffinity(0), masks, submitted, inherited])
"""


@pytest.mark.parametrize("variable", ["OMP_PROC_BIND", "GOMP_CPU_AFFINITY"])
def test_the_pool_has_every_core_when_openmp_has_bound_the_caller(variable):
    topology = discover()
    cpus = [core[0] for core in next(iter(topology.nodes.values()))][:2]
    if len(cpus) < 2 or topology.quota == 1:
        pytest.skip("needs two cores")
    value = "CLOSE" if variable == "OMP_PROC_BIND" else f"{cpus[0]} {cpus[1]}"
    program = f"import os; os.sched_setaffinity(0, {cpus}){BOUND}"
    done = support.run_python("-c", program, env={variable: value, "OMP_NUM_THREADS": "2"})
    assert done.stdout.strip() == str([1, True, [cpus], cpus, cpus]), done.stderr


@pytest.mark.parametrize(
    ("places", "policy", "borrows"),
    [
        ([0, 1, 2], "close", True),
        ([0, 1, 2], "primary", False),
        ([0, 6, 1], "close", False),
        ([0, 1], "close", False),
    ],
)
def test_bound_torch_threads_are_borrowed_only_if_each_has_a_core(
    machine, monkeypatch, places, policy, borrows
):
    monkeypatch.setattr(_pool, "openmp_places", lambda: [{cpu} for cpu in places])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setenv("OMP_PROC_BIND", policy)
    assert _pool._can_borrow(_topology.discover(), 2) == borrows


def test_the_read_probe_reads_every_byte_on_every_node(machine):
    probe = ceilings.ReadProbe(CpuPool(3), 3 * 2**20)
    sums = {probe(variant) for variant in range(probe.variants)}
    assert sums == {probe.nbytes // 4 * 0x01010101 % 2**32}
