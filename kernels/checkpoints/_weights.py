"""A weight as the model sees it, whatever tensors it is stored in."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import torch

from moekit.kernels.checkpoints._stored import Stored
from moekit.kernels.formats.group4 import MATRIX_TYPES, GroupMatrix, nibbles

INT4_TABLE = tuple(range(-8, 8))
# Twice the e2m1 values, which makes them integers. `halved_e8m0` makes up for it.
MXFP4_TABLE = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

_HALVED_E8M0 = torch.tensor(
    [2.0 ** (exponent - 128) for exponent in range(255)] + [float("nan")],
    dtype=torch.bfloat16,
    device="cpu",
)


class Scheme(NamedTuple):
    """A way of storing four-bit groups that a group format runs unchanged."""

    format: str
    scale_dtype: torch.dtype
    table: tuple[int, ...] = ()

    def matrix(self, *groups: torch.Tensor) -> GroupMatrix:
        fields: tuple[Any, ...] = (*groups, self.table) if self.table else groups
        return MATRIX_TYPES[self.format](*fields)


MXFP4 = Scheme("group4", torch.bfloat16, MXFP4_TABLE)


def halved_e8m0(exponents: torch.Tensor) -> torch.Tensor:
    return _HALVED_E8M0[exponents.view(torch.uint8).int()]


def scaled_e2m1(codes: torch.Tensor, halved_scales: torch.Tensor) -> torch.Tensor:
    """Each row of `codes` is as many groups as it has scales."""
    table = torch.tensor(MXFP4_TABLE, dtype=torch.float32, device="cpu")
    groups = table[nibbles(codes).int()].unflatten(-1, (halved_scales.shape[-1], -1))
    return groups.mul_(halved_scales.unsqueeze(-1)).flatten(-2)


@dataclasses.dataclass(frozen=True)
class Weight:
    """An unquantised tensor. Each quantised encoding is a subclass."""

    values: Stored

    # Whether a matrix is [out, in] even where the model holds it as [in, out].
    always_out_in: ClassVar[bool] = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def quantised(self) -> bool:
        return type(self) is not Weight

    @property
    def encoding(self) -> str:
        """What messages call the way that it is stored."""
        return str(self.values.dtype).removeprefix("torch.")

    @property
    def nbytes(self) -> int:
        """In the file."""
        return sum(part.nbytes for part in vars(self).values() if isinstance(part, Stored))

    @property
    def scheme(self) -> Scheme | None:
        return None

    def read(self) -> torch.Tensor:
        """The values, exactly: float32 if they were quantised."""
        return self.values.read()

    def read_for_packing(self) -> torch.Tensor:
        """May round to bf16, which is faster and at least as fine as any packed format."""
        return self.read()

    def groups(self) -> tuple[torch.Tensor, ...]:
        """For a weight with a scheme: the tensors of its `Scheme.matrix`."""
        raise NotImplementedError

    @property
    def fp8_block(self) -> tuple[int, int] | None:
        """For e4m3 in which no block of 128 by 128 has two scales: what one scale covers."""
        return None

    def fp8_rows(self, transposed: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """For a matrix with an `fp8_block`: its values, and each row's scale for each 128."""
        raise NotImplementedError

    def expect_shape(self, shape: tuple[int, ...]) -> None:
        if self.shape != shape:
            raise self.values.error(
                f"holds a weight of shape {list(self.shape)}, but config.json implies {list(shape)}"
            )

    def expect_floats(self) -> None:
        if not self.quantised and not self.values.dtype.is_floating_point:
            raise self.values.error(f"has the unsupported type {self.values.dtype}")

    def __getitem__(self, expert: int) -> Self:
        """One matrix of a stack. Every stored tensor with axes has the experts on its first."""
        parts = {
            name: part[expert]
            for name, part in vars(self).items()
            if isinstance(part, Stored) and part.shape
        }
        return dataclasses.replace(self, **parts)


@dataclasses.dataclass(frozen=True)
class Rearranged(Weight):
    """A weight that a converter reshaped or split. `values` only names it in errors."""

    parts: tuple[Weight, ...]
    restore: Callable[..., torch.Tensor]

    @classmethod
    def of(cls, restore: Callable[..., torch.Tensor], *parts: Weight) -> Self:
        return cls(parts[0].values, parts, restore)

    @property
    def shape(self) -> tuple[int, ...]:
        try:
            parts = [torch.empty(part.shape, device="meta") for part in self.parts]
            return tuple(self.restore(*parts).shape)
        except (RuntimeError, IndexError):
            shape = list(self.parts[0].shape)
            raise self.values.error(f"has shape {shape}, which does not fit the model") from None

    @property
    def quantised(self) -> bool:
        return any(part.quantised for part in self.parts)

    def read(self) -> torch.Tensor:
        return self.restore(*(part.read() for part in self.parts)).contiguous()
