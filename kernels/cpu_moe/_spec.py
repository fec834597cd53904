"""What a layer is, apart from its weights."""

import dataclasses
from typing import Any

import psutil
import torch

from moekit.kernels._native import cpu_moe as _native
from moekit.kernels.base.cpu import CpuPool, find_isa
from moekit.kernels.base.torch.checks import check_choice, check_integer
from moekit.kernels.cpu_matmul import MAX_SIDE, packed_bytes
from moekit.kernels.formats import ACTIVATIONS, DTYPE_CODES, WEIGHT_FORMATS

SCALE_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
GROUP_SIZE = 32


def checked_table(table: Any) -> tuple[int, ...]:
    values = tuple(check_integer("each entry of table", value, -16, 15) for value in table)
    if len(values) != 16:
        raise ValueError(f"table must have 16 entries, got {len(values)}")
    return values


@dataclasses.dataclass(frozen=True)
class Spec:
    format: str
    num_experts: int
    hidden_size: int
    intermediate_size: int
    activation: str = "silu"
    # group4 only.
    table: tuple[int, ...] = (0,) * 16
    scale_type: str = "float16"

    def __post_init__(self) -> None:
        check_choice("format", self.format, WEIGHT_FORMATS)
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("scale_type", self.scale_type, SCALE_TYPES)
        check_integer("num_experts", self.num_experts, 1)
        check_integer("hidden_size", self.hidden_size, 1, MAX_SIDE)
        check_integer("intermediate_size", self.intermediate_size, 1, MAX_SIDE)
        object.__setattr__(self, "table", checked_table(self.table))

    @property
    def expert_bytes(self) -> tuple[int, int]:
        """One expert's packed gate and up, and its packed down."""
        shapes = self.matrix_shapes
        return packed_bytes(self.format, *shapes["gate"], 2), packed_bytes(
            self.format, *shapes["down"]
        )

    @property
    def matrix_shapes(self) -> dict[str, tuple[int, int]]:
        inward = self.intermediate_size, self.hidden_size
        return {"gate": inward, "up": inward, "down": inward[::-1]}

    @property
    def bias_sizes(self) -> dict[str, int]:
        return {f"{name}_bias": rows for name, (rows, _) in self.matrix_shapes.items()}

    def allocate(self, pool: CpuPool, isa: str | None, borrowed: tuple[int, int] = (0, 0)) -> Any:
        """Makes the native layer, on its own memory unless addresses are `borrowed`."""
        needed = 0 if any(borrowed) else self.num_experts * sum(self.expert_bytes)
        try:
            # The kernel would grant it, and kill the process once it was used.
            if needed > psutil.virtual_memory().available:
                raise MemoryError
            return _native.make_layer(
                WEIGHT_FORMATS[self.format].code,
                self.num_experts,
                self.hidden_size,
                self.intermediate_size,
                ACTIVATIONS[self.activation].code,
                self.table,
                DTYPE_CODES[SCALE_TYPES[self.scale_type]],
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
