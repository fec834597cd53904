"""Moves a packed layer between its file and the CPU's memory."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from moekit._machine import available_memory
from moekit.kernels.base.cpu import CpuPool
from moekit.kernels.cpu_moe import layer_file, sources
from moekit.kernels.cpu_moe._packing import Packed


def save(packed: Packed, path: Path) -> None:
    buffers = {
        name: torch.empty(shape, dtype=dtype, device="cpu")
        for name, (dtype, shape) in packed.spec.tensors.items()
    }

    def export(name: str, expert: int) -> torch.Tensor:
        getattr(packed.native, name).export_expert(expert, buffers[name].data_ptr())
        return buffers[name]

    layer_file.write(path, packed.spec, export, packed.biases)


def _copy_is_faster(pool: CpuPool) -> bool:
    """A copy gets huge pages and the right nodes, where a mapping gets the page cache's."""
    try:
        has_huge_pages = (
            "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
        )
    except OSError:
        has_huge_pages = False
    return has_huge_pages or len(pool.threads_per_node) > 1


def load(
    path: Path, pool: CpuPool, isa: str | None, mmap: bool | None, verify: bool, expert_map: Any
) -> Packed:
    if mmap and expert_map is not None:
        raise ValueError("expert_map copies the experts that it names, so mmap must not be True")
    spec, tensors = layer_file.read(path, verify)
    gate_up, down = (tensors.pop(name) for name in spec.tensors)
    by_slot = sources.by_slot(expert_map, spec.num_experts)
    spec = dataclasses.replace(spec, num_experts=len(by_slot))
    biases = {name: tensors[name][by_slot] for name in spec.bias_sizes if name in tensors}
    if mmap is None and expert_map is None:
        fits = 2 * (gate_up.nbytes + down.nbytes) < available_memory()
        mmap = not (fits and _copy_is_faster(pool))
    if mmap:
        native = spec.allocate(pool, isa, (gate_up.data_ptr(), down.data_ptr()))
        return Packed(spec, native, pool, biases, (gate_up, down))
    native = spec.allocate(pool, isa)
    for slot, expert in enumerate(by_slot):
        native.gate_up.import_expert(slot, gate_up[expert].data_ptr())
        native.down.import_expert(slot, down[expert].data_ptr())
    return Packed(spec, native, pool, biases)
