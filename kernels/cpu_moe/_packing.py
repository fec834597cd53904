"""Checks source weights and packs them, one expert at a time."""

import ctypes
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from moekit.kernels.base.cpu import CpuPool, default_pool
from moekit.kernels.base.torch.checks import (
    address,
    check_cpu_tensor,
    check_shape,
)
from moekit.kernels.cpu_moe import _spec, sources
from moekit.kernels.cpu_moe._spec import Encoding, Spec
from moekit.kernels.formats import DTYPE_CODES, WEIGHT_FORMATS, layer_formats
from moekit.kernels.formats.group4 import GROUP_SIZE, MATRIX_TYPES, SCALE_BLOCK, Group4K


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
        *inward, down = (0 if bias is None else bias.data_ptr() for bias in biases)
        self.native.gate_up.set_bias(inward)
        self.native.down.set_bias([down])

    def views(self, name: str) -> list[torch.Tensor]:
        """Each NUMA node's share of "gate_up" or "down", as uint8 [E, bytes]."""
        slices, (size,) = getattr(self.native, name).placement(), self.spec.tensors[name][1]
        strip_bytes, experts, views = size // slices[-1][1], self.spec.num_experts, []
        for begin, end, start in slices:
            if end > begin:
                nbytes = experts * (end - begin) * strip_bytes
                array = (ctypes.c_uint8 * nbytes).from_address(start)
                array.owner = self  # The tensor holds the array, and so this memory.
                views.append(torch.frombuffer(array, dtype=torch.uint8).view(experts, -1))
        return views

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "packed experts cannot be pickled or deep-copied; use CpuExperts.save and"
            " CpuExperts.load, or `moekit pack` for a model"
        )


def _group_parts(
    encoding: Encoding, columns: int
) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    """The type of each field that a group matrix may have, and its shape after the rows."""
    groups, scale_type = columns // GROUP_SIZE, _spec.SCALE_TYPES[encoding.scale_type]
    return {
        "codes": (torch.uint8, (columns // 2,)),
        "scales": (scale_type, (groups,)),
        "offsets": (scale_type, (groups,)),
        "zero_points": (torch.uint8, (groups,)),
        "multiples": (torch.uint8, (groups, 2)),
        "units": (torch.float16, (math.ceil(columns / SCALE_BLOCK), 2)),
    }


def _encoding_of(name: str, matrix: Any, format: str) -> Encoding:
    if WEIGHT_FORMATS[format].packs_floats:
        check_cpu_tensor(name, matrix)
        return Encoding(format)
    if not isinstance(matrix, kind := MATRIX_TYPES[format]):
        raise TypeError(
            f"{name} must be a {kind.__name__} for {format}, got {type(matrix).__name__}"
        )
    check_cpu_tensor(f"{name}.codes", matrix.codes, [torch.uint8])
    if isinstance(matrix, Group4K):
        return Encoding(format)
    check_cpu_tensor(f"{name}.scales", matrix.scales, _spec.SCALE_TYPES.values())
    table = _spec.checked_table(getattr(matrix, "table", _spec.NO_TABLE), format)
    return Encoding(format, table, str(matrix.scales.dtype).removeprefix("torch."))


def _first_spec(gate: Any, down: Any, format: str, slots: int, activation: str) -> Spec:
    first, second = layer_formats(format)
    details = _encoding_of("gate", gate, first)[1:]
    is_float = WEIGHT_FORMATS[first].packs_floats
    rows, columns = sources.first_shape(gate if is_float else gate.codes)
    spec = Spec(format, slots, columns if is_float else 2 * columns, rows, activation, *details)
    if first == format:
        return spec
    _, table, scale_type = _encoding_of("down", down, second)
    return dataclasses.replace(spec, down_table=table, down_scale_type=scale_type)


def _source(
    name: str, matrix: Any, encoding: Encoding, shape: tuple[int, int]
) -> tuple[list[int], list[torch.Tensor]]:
    """What native code takes for a matrix, and the tensors that must outlive that."""
    found = _encoding_of(name, matrix, encoding.format)
    if WEIGHT_FORMATS[encoding.format].packs_floats:
        check_shape(name, matrix, shape)
        matrix = (matrix if matrix.stride(1) == 1 else matrix.contiguous()).resolve_neg()
        return [address(name, matrix), DTYPE_CODES[matrix.dtype], matrix.stride(0)], [matrix]
    held = []
    for field, (dtype, row_shape) in _group_parts(encoding, shape[1]).items():
        if field in matrix._fields:
            check_cpu_tensor(f"{name}.{field}", part := getattr(matrix, field), [dtype])
            check_shape(f"{name}.{field}", part, (shape[0], *row_shape))
            part = part.resolve_neg()
            if field == "zero_points":
                part = torch.nn.functional.pad(part, (0, row_shape[0] % 2))
            # Native code reads pairs of bytes as aligned words.
            held.append(part.clone() if address(name, part) % 2 else part)
    if found.table != encoding.table:
        raise ValueError(f"{name}.table differs from the first expert's")
    held = [part.contiguous() for part in held]
    return [*(address(name, part) for part in held), 0][:3], held


def _pack_expert(packed: Packed, expert: int, slots: list[int], triple: Sequence[Any]) -> None:
    gate_up, down = packed.spec.encodings
    arguments = [
        _source(name, matrix, down if name == "down" else gate_up, shape)
        for (name, shape), matrix in zip(packed.spec.matrix_shapes.items(), triple, strict=True)
    ]
    for slot in slots:
        try:
            # Without a gate, the first is ignored.
            packed.native.pack(slot, [arguments[at][0] for at in (0, -2, -1)])
        except ValueError as error:
            # The native layer knows an expert only by its slot.
            raise ValueError(str(error).replace(f"expert {slot} ", f"expert {expert} ")) from None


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
    _spec.checked_formats(format)
    by_slot = sources.by_slot(expert_map, num_experts)

    def start(matrices: Sequence[Any]) -> Packed:
        spec = _first_spec(matrices[0], matrices[-1], format, len(by_slot), activation)
        chosen = sources.biases_by_slot(spec, biases, num_experts, by_slot)
        return Packed(spec, spec.allocate(pool, isa), pool, chosen)

    return sources.consume(triples, num_experts, activation, by_slot, start, _pack_expert)


def unpack(spec: Spec, native: Any, expert: int) -> list[torch.Tensor]:
    """The gate if there is one, up and down, in float32."""
    *inward, down = (
        torch.empty(shape, dtype=torch.float32, device="cpu")
        for shape in spec.matrix_shapes.values()
    )
    native.gate_up.unpack(expert, [address("up", part) for part in inward])
    native.down.unpack(expert, [address("down", down)])
    return [*inward, down]


def unpack_expert(spec: Spec, gate_up: torch.Tensor, down: torch.Tensor) -> list[torch.Tensor]:
    """`unpack` for the contiguous bytes of one expert."""
    spec = dataclasses.replace(spec, num_experts=1)
    borrowed = address("gate_up", gate_up), address("down", down)
    return unpack(spec, spec.allocate(default_pool(), None, borrowed), 0)
