"""What a layer is, apart from its weights."""

import dataclasses
from typing import Any

import psutil
import torch

from moekit.kernels.cpu_moe import _checks, _native
from moekit.kernels.cpu_moe._isa import requested_isa
from moekit.kernels.cpu_moe._pool import CpuPool

# In the order of layout.h and microkernel.h.
FORMATS = ("bf16", "int8", "int4", "group4")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "gpt_oss")
SCALE_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
GROUP_SIZE = 32


def checked_table(table: Any) -> tuple[int, ...]:
    values = tuple(_checks.integer("each entry of table", value, -16, 15) for value in table)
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
        _checks.choice("format", self.format, FORMATS)
        _checks.choice("activation", self.activation, ACTIVATIONS)
        _checks.choice("scale_type", self.scale_type, SCALE_TYPES)
        _checks.integer("num_experts", self.num_experts, 1)
        _checks.integer("hidden_size", self.hidden_size, 1, _native.MAX_SIDE)
        _checks.integer("intermediate_size", self.intermediate_size, 1, _native.MAX_SIDE)
        object.__setattr__(self, "table", checked_table(self.table))

    @property
    def expert_bytes(self) -> tuple[int, int]:
        """One expert's packed gate and up, and its packed down."""
        sides = self.hidden_size, self.intermediate_size
        gate_up, down = _native.expert_bytes(FORMATS.index(self.format), *sides)
        return gate_up, down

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
                FORMATS.index(self.format),
                self.num_experts,
                self.hidden_size,
                self.intermediate_size,
                ACTIVATIONS.index(self.activation),
                self.table,
                _checks.FLOAT_TYPES[SCALE_TYPES[self.scale_type]],
                requested_isa(isa),
                pool._native,
                *borrowed,
            )
        except MemoryError:
            raise MemoryError(f"cannot allocate {needed:,} bytes for the packed experts") from None


def packed_nbytes(format: str, num_experts: int, hidden_size: int, intermediate_size: int) -> int:
    """The memory that a layer without biases takes."""
    return num_experts * sum(Spec(format, num_experts, hidden_size, intermediate_size).expert_bytes)
