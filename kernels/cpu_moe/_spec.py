"""What a layer is, apart from its weights."""

import dataclasses
from typing import Any, NamedTuple

import torch

from moekit._machine import require_memory
from moekit.kernels._native import cpu_moe as _native
from moekit.kernels.base.cpu import CpuPool, find_isa
from moekit.kernels.base.torch.checks import check_choice, check_integer
from moekit.kernels.cpu_matmul import MAX_SIDE, packed_bytes
from moekit.kernels.formats import (
    DTYPE_CODES,
    FP8,
    UNGATED,
    WEIGHT_FORMATS,
    find_activation,
    layer_formats,
)

SCALE_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
NO_TABLE = (0,) * 16


def checked_formats(format: Any) -> tuple[str, str]:
    formats = layer_formats(format) if isinstance(format, str) else (format, format)
    for each in formats:
        if each == FP8:
            raise ValueError("format fp8 runs only on a GPU; use GpuExperts, or int8 on the CPU")
        check_choice("format", each, WEIGHT_FORMATS)
    return formats


def checked_table(table: Any, format: str) -> tuple[int, ...]:
    limit = 128 if format == "group4_wide" else 16
    values = tuple(check_integer("each entry of table", v, -limit, limit - 1) for v in table)
    if len(values) != 16:
        raise ValueError(f"table must have 16 entries, got {len(values)}")
    return values


class Encoding(NamedTuple):
    """How one matrix is stored. Only some group formats use the table and the scales' type."""

    format: str
    table: tuple[int, ...] = NO_TABLE
    scale_type: str = "float16"


@dataclasses.dataclass(frozen=True)
class Spec:
    format: str
    num_experts: int
    hidden_size: int
    intermediate_size: int
    activation: str = "silu"
    table: tuple[int, ...] = NO_TABLE
    scale_type: str = "float16"
    # Only where `format` names two.
    down_table: tuple[int, ...] = NO_TABLE
    down_scale_type: str = "float16"

    def __post_init__(self) -> None:
        formats = self._formats()
        find_activation(self.activation)
        check_choice("scale_type", self.scale_type, SCALE_TYPES)
        check_choice("down_scale_type", self.down_scale_type, SCALE_TYPES)
        check_integer("num_experts", self.num_experts, 1)
        check_integer("hidden_size", self.hidden_size, 1, MAX_SIDE)
        check_integer("intermediate_size", self.intermediate_size, 1, MAX_SIDE)
        for name, format in zip(("table", "down_table"), formats, strict=True):
            object.__setattr__(self, name, checked_table(getattr(self, name), format))

    def _formats(self) -> tuple[str, str]:
        return checked_formats(self.format)

    @property
    def encodings(self) -> tuple[Encoding, Encoding]:
        """Of gate and up, and of down."""
        first, second = layer_formats(self.format)
        gate_up = Encoding(first, self.table, self.scale_type)
        down = Encoding(second, self.down_table, self.down_scale_type)
        return gate_up, gate_up if first == self.format else down

    @property
    def scheme(self) -> str:
        """What files call the format."""
        return "+".join(WEIGHT_FORMATS[name].scheme for name in self.format.split("+"))

    @property
    def expert_bytes(self) -> tuple[int, int]:
        """One expert's packed gate and up, and its packed down."""
        shapes, (gate_up, down) = self.matrix_shapes, layer_formats(self.format)
        inward = packed_bytes(gate_up, *shapes["up"], len(shapes) - 1)
        return inward, packed_bytes(down, *shapes["down"])

    @property
    def tensors(self) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        """The type of each tensor of weights in a file, and the shape of one expert's share."""
        gate_up, down = self.expert_bytes
        return {"gate_up": (torch.uint8, (gate_up,)), "down": (torch.uint8, (down,))}

    @property
    def matrix_shapes(self) -> dict[str, tuple[int, int]]:
        inward = self.intermediate_size, self.hidden_size
        gate = {} if self.activation == UNGATED else {"gate": inward}
        return {**gate, "up": inward, "down": inward[::-1]}

    @property
    def bias_sizes(self) -> dict[str, int]:
        return {f"{name}_bias": rows for name, (rows, _) in self.matrix_shapes.items()}

    def allocate(self, pool: CpuPool, isa: str | None, borrowed: tuple[int, int] = (0, 0)) -> Any:
        """Makes the native layer, on its own memory unless addresses are `borrowed`."""
        needed = 0 if any(borrowed) else self.num_experts * sum(self.expert_bytes)
        require_memory(needed, "a layer of packed experts")
        activation = find_activation(self.activation)
        try:
            return _native.make_layer(
                [
                    (WEIGHT_FORMATS[format].code, table, DTYPE_CODES[SCALE_TYPES[scale_type]])
                    for format, table, scale_type in self.encodings
                ],
                self.num_experts,
                self.hidden_size,
                self.intermediate_size,
                (activation.code, activation.custom),
                find_isa(isa).name,
                pool.native,
                *borrowed,
            )
        except MemoryError:
            raise MemoryError(f"cannot allocate {needed:,} bytes for the packed experts") from None


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Zero is automatic. No value changes the result of an integer format.

    Attributes:
        m_block: The most tokens that one pass over an expert's weights serves.
        k_block: The reduced columns that the GEMM takes at a time; a multiple of 64.
        n_block_up_gate, n_block_down: The output columns of a task; multiples of 32.
        n_block_up_gate_prefill, n_block_down_prefill: The same where the GEMM runs.
        prefill_min_tokens: An expert with this many tokens uses the GEMM; with fewer, it streams.
    """

    m_block: int = 0
    k_block: int = 0
    n_block_up_gate: int = 0
    n_block_down: int = 0
    n_block_up_gate_prefill: int = 0
    n_block_down_prefill: int = 0
    prefill_min_tokens: int = 0

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            step = 64 if name == "k_block" else 32 if name.startswith("n_block") else 1
            object.__setattr__(self, name, check_integer(name, value, 0))
            if value % step:
                raise ValueError(f"{name} must be a multiple of {step}, got {value}")

    def native(self) -> Any:
        return _native.Tiling(*dataclasses.astuple(self))


def packed_nbytes(format: str, num_experts: int, hidden_size: int, intermediate_size: int) -> int:
    """The memory that a layer without biases takes."""
    return num_experts * sum(Spec(format, num_experts, hidden_size, intermediate_size).expert_bytes)
