"""A weight as the model sees it, whatever tensors it is stored in."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import torch

from moekit.kernels.checkpoints._stored import Stored

GROUP = 32
INT4_TABLE = tuple(range(-8, 8))
# Twice the e2m1 values, which makes them integers. `halved_e8m0` makes up for it.
MXFP4_TABLE = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

_HALVED_E8M0 = torch.tensor(
    [2.0 ** (exponent - 128) for exponent in range(255)] + [float("nan")],
    dtype=torch.bfloat16,
    device="cpu",
)


class Scheme(NamedTuple):
    """A way of storing four-bit groups that the `group4` kernels run unchanged."""

    table: tuple[int, ...]
    scale_dtype: torch.dtype


MXFP4 = Scheme(MXFP4_TABLE, torch.bfloat16)


def halved_e8m0(exponents: torch.Tensor) -> torch.Tensor:
    return _HALVED_E8M0[exponents.view(torch.uint8).int()]


def nibbles(codes: torch.Tensor) -> torch.Tensor:
    """Splits each byte of the last axis, low half first."""
    return torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)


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
    def scheme(self) -> Scheme | None:
        return None

    def read(self) -> torch.Tensor:
        """The values, exactly: float32 if they were quantised."""
        if self.scheme is None:
            return self.values.read()
        codes, scales = self.groups()
        table = torch.tensor(self.scheme.table, dtype=torch.float32, device="cpu")
        groups = table[nibbles(codes).int()].unflatten(-1, (-1, GROUP))
        return groups.mul_(scales.unsqueeze(-1)).flatten(-2)

    def read_for_packing(self) -> torch.Tensor:
        """May round to bf16, which is faster and at least as fine as any packed format."""
        return self.read()

    def groups(self) -> tuple[torch.Tensor, torch.Tensor]:
        """For a weight with a scheme: codes [..., K/2], even k low, and scales [..., K/32]."""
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
