"""Checks source weights and packs them, one expert at a time."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from moekit.kernels.base.cpu import CpuPool
from moekit.kernels.base.torch.checks import (
    address,
    check_choice,
    check_cpu_tensor,
    check_integer,
    check_shape,
)
from moekit.kernels.cpu_moe import _spec
from moekit.kernels.cpu_moe._spec import Spec
from moekit.kernels.formats import DTYPE_CODES, WEIGHT_FORMATS
from moekit.kernels.formats.group4 import Group4


@dataclasses.dataclass(frozen=True)
class Packed:
    spec: Spec
    native: Any
    pool: CpuPool
    # float32, by slot.
    biases: Mapping[str, torch.Tensor]
    # Memory that `native` uses but does not own.
    borrowed: tuple[torch.Tensor, ...] = ()

    def __post_init__(self) -> None:
        biases = (self.biases.get(name) for name in self.spec.bias_sizes)
        gate, up, down = (0 if bias is None else bias.data_ptr() for bias in biases)
        self.native.gate_up.set_bias([gate, up])
        self.native.down.set_bias([down])


def _sources_by_slot(expert_map: Any, num_experts: int) -> list[int]:
    if expert_map is None:
        return list(range(num_experts))
    if not isinstance(expert_map, Iterable):
        raise TypeError(f"expert_map must be a list of experts, got {expert_map!r}")
    sources = [check_integer("each entry of expert_map", e, 0, num_experts - 1) for e in expert_map]
    if not sources:
        raise ValueError("expert_map is empty")
    return sources


def _check_types(name: str, matrix: Any, format: str) -> None:
    if WEIGHT_FORMATS[format].packs_floats:
        check_cpu_tensor(name, matrix)
    elif isinstance(matrix, Group4):
        check_cpu_tensor(f"{name}.codes", matrix.codes, [torch.uint8])
        check_cpu_tensor(f"{name}.scales", matrix.scales, _spec.SCALE_TYPES.values())
    else:
        raise TypeError(f"{name} must be a Group4 for that format, got {type(matrix).__name__}")


def _spec_from_gate(gate: Any, format: str, slots: int, activation: str) -> Spec:
    _check_types("gate", gate, format)
    shape = (gate if WEIGHT_FORMATS[format].packs_floats else gate.codes).shape
    if len(shape) != 2:
        raise ValueError(f"each expert's gate must be a matrix, got shape {list(shape)}")
    rows, columns = shape
    if WEIGHT_FORMATS[format].packs_floats:
        return Spec(format, slots, columns, rows, activation)
    scale_type = str(gate.scales.dtype).removeprefix("torch.")
    return Spec(format, slots, 2 * columns, rows, activation, gate.table, scale_type)


def _pack_floats(native: Any, spec: Spec, slot: int, matrices: Mapping[str, torch.Tensor]) -> None:
    for name, matrix in matrices.items():
        check_shape(name, matrix, spec.matrix_shapes[name])
    held = {name: m if m.stride(1) == 1 else m.contiguous() for name, m in matrices.items()}
    sources = [(address(name, m), DTYPE_CODES[m.dtype], m.stride(0)) for name, m in held.items()]
    native.pack_floats(slot, sources)


def _pack_groups(native: Any, spec: Spec, slot: int, matrices: Mapping[str, Group4]) -> None:
    held = {}
    for name, (codes, scales, table) in matrices.items():
        rows, columns = spec.matrix_shapes[name]
        check_shape(f"{name}.codes", codes, (rows, columns // 2))
        check_shape(f"{name}.scales", scales, (rows, columns // _spec.GROUP_SIZE))
        check_cpu_tensor(f"{name}.scales", scales, [_spec.SCALE_TYPES[spec.scale_type]])
        if _spec.checked_table(table) != spec.table:
            raise ValueError(f"{name}.table differs from the first gate's")
        held[name] = codes.contiguous(), scales.contiguous()
    native.pack_groups(slot, [[address(name, t) for t in held[name]] for name in held])


def _biases_by_slot(
    spec: Spec, biases: Mapping[str, Any], num_experts: int, sources: list[int]
) -> dict[str, torch.Tensor]:
    by_slot = {}
    for name, bias in biases.items():
        if bias is not None:
            check_cpu_tensor(name, bias)
            check_shape(name, bias, (num_experts, spec.bias_sizes[name]))
            by_slot[name] = bias.detach()[sources].float().contiguous()
    return by_slot


def pack(
    triples: Iterable[Any],
    num_experts: int,
    format: str,
    activation: str,
    biases: Mapping[str, Any],
    expert_map: Any,
    pool: CpuPool,
    isa: str | None,
) -> Packed:
    check_choice("format", format, WEIGHT_FORMATS)
    num_experts = check_integer("num_experts", num_experts, 1)
    sources = _sources_by_slot(expert_map, num_experts)
    pack_expert = _pack_floats if WEIGHT_FORMATS[format].packs_floats else _pack_groups
    packed, expert = None, 0
    # Not enumerate(), which would hold each expert until the next had been made.
    for triple in triples:
        if expert == num_experts:
            raise ValueError(f"triples has more than num_experts = {num_experts} items")
        if not isinstance(triple, tuple | list) or len(triple) != 3:
            raise TypeError("each item of triples must be (gate, up, down)")
        if packed is None:
            spec = _spec_from_gate(triple[0], format, len(sources), activation)
            by_slot = _biases_by_slot(spec, biases, num_experts, sources)
            packed = Packed(spec, spec.allocate(pool, isa), pool, by_slot)
        matrices = dict(zip(("gate", "up", "down"), triple, strict=True))
        for name in matrices:
            _check_types(name, matrices[name], format)
        for slot, source in enumerate(sources):
            if source == expert:
                pack_expert(packed.native, packed.spec, slot, matrices)
        del triple, matrices
        expert += 1
    if packed is None or expert < num_experts:
        raise ValueError(f"triples has {expert} items, but num_experts is {num_experts}")
    return packed
