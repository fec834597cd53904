"""The available memory, and the guard on it."""

import types

import pytest
import torch

from moekit import _machine

V2 = {"memory.max": "5000", "memory.stat": "anon 900\nfile 3000\nshmem 100\nanon_thp 50"}
V1 = {"memory.limit_in_bytes": "5000", "memory.stat": "rss 1\ntotal_rss 1000\ntotal_cache 3000"}


@pytest.mark.parametrize(
    ("groups", "folders", "available"),
    [
        ("0::/", {"": V2}, 4000),
        ("0::/job/step", {"job": V2, "job/step": {"memory.max": "max"}}, 4000),
        ("0::/job/step", {"job": V2, "job/step": V2 | {"memory.max": "700"}}, 0),
        ("4:memory:/job\n0::/", {"memory/job": V1}, 4000),
        ("4:memory:/docker/unseen", {"memory": V1}, 4000),
        ("4:memory:/", {"memory": V1 | {"memory.limit_in_bytes": str(2**63 - 4096)}}, 10**6),
        ("0::/mine", {"other": V2}, 10**6),
        ("", {}, 10**6),
    ],
)
def test_the_tightest_limit_bounds_the_memory(tmp_path, monkeypatch, groups, folders, available):
    host = types.SimpleNamespace(available=10**6)
    monkeypatch.setattr(_machine.psutil, "virtual_memory", lambda: host)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(groups)
    for folder, files in folders.items():
        (path := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (path / name).write_text(text + "\n")
    assert _machine.available_memory(tmp_path) == available


def test_a_size_beyond_any_float_is_named():
    with pytest.raises(MemoryError, match=r"^it needs 1\.0e\+391 GB of memory, and .*; lower it$"):
        _machine.require_memory(10**400, "it", advice="lower it")


def test_a_gpu_has_its_free_memory_and_torchs_cache(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (70 * 10**9, 80 * 10**9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 9 * 10**9)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 4 * 10**9)
    _machine.require_memory(75 * 10**9, "it", torch.device("cuda:1"))
    with pytest.raises(MemoryError, match=r"76\.0 GB of memory on cuda:1, and 75\.0 GB is"):
        _machine.require_memory(76 * 10**9, "it", torch.device("cuda:1"))
