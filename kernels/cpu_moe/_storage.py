"""Moves a packed layer between its file and the CPU's memory."""

from pathlib import Path

import torch

from moekit._machine import available_memory
from moekit.kernels.base.cpu import CpuPool
from moekit.kernels.cpu_moe import layer_file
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


def load(path: Path, pool: CpuPool, isa: str | None, mmap: bool | None, verify: bool) -> Packed:
    spec, tensors = layer_file.read(path, verify)
    gate_up, down = (tensors.pop(name) for name in spec.tensors)
    biases = {name: tensors[name].clone() for name in spec.bias_sizes if name in tensors}
    if mmap is None:
        fits = 2 * (gate_up.nbytes + down.nbytes) < available_memory()
        mmap = not (fits and _copy_is_faster(pool))
    if mmap:
        native = spec.allocate(pool, isa, (gate_up.data_ptr(), down.data_ptr()))
        return Packed(spec, native, pool, biases, (gate_up, down))
    native = spec.allocate(pool, isa)
    for expert in range(spec.num_experts):
        native.gate_up.import_expert(expert, gate_up[expert].data_ptr())
        native.down.import_expert(expert, down[expert].data_ptr())
    return Packed(spec, native, pool, biases)
