"""Integers that are packed into 32-bit words: compressed-tensors, GPTQ and AWQ."""

import dataclasses
import functools
from typing import ClassVar

import torch

from moekit.kernels.checkpoints._stored import Stored
from moekit.kernels.checkpoints._weights import INT4_TABLE, Scheme, Weight
from moekit.kernels.formats.group4 import GROUP_SIZE, nibbles

_SIXTEEN_BIT = (torch.float16, torch.bfloat16)
# The nibble of an AWQ word that holds each of its eight rows.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def _bytes(words: torch.Tensor) -> torch.Tensor:
    return words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)


@dataclasses.dataclass(frozen=True)
class PackedInt(Weight):
    """compressed-tensors' `pack-quantized`: 4- or 8-bit integers, offset to be unsigned."""

    scales: Stored
    zero_points: Stored | None
    group_of_column: Stored | None
    rows: int
    columns: int
    bits: int
    group: int

    always_out_in: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows, self.columns

    @property
    def encoding(self) -> str:
        order = "" if self._reordered_groups() is None else "reordered "
        scales = str(self.scales.dtype).removeprefix("torch.")
        return f"int{self.bits} in {order}groups of {self.group} with {scales} scales"

    @property
    def scheme(self) -> Scheme | None:
        return self._scheme

    @functools.cached_property
    def _scheme(self) -> Scheme | None:
        fits = self.bits == 4 and self.group % GROUP_SIZE == 0 and self.columns % GROUP_SIZE == 0
        if (
            not fits
            or self.scales.dtype not in _SIXTEEN_BIT
            or self._reordered_groups() is not None
        ):
            return None
        if self._is_symmetric():
            return Scheme("group4", self.scales.dtype, INT4_TABLE)
        return Scheme("group4_zero", self.scales.dtype)

    def groups(self) -> tuple[torch.Tensor, ...]:
        assert self.scheme is not None
        parts = [self._scales(), *([] if self.scheme.table else [self._zeros()])]
        repeated = (part.repeat_interleave(self.group // GROUP_SIZE, -1) for part in parts)
        return self._codes(), *(part[:, : self.columns // GROUP_SIZE] for part in repeated)

    def read(self) -> torch.Tensor:
        if (groups := self._reordered_groups()) is None:
            groups = torch.arange(self.columns, device="cpu") // self.group
        values = self._split(self._codes())[:, : self.columns].float()
        values -= 2 ** (self.bits - 1) if self.zero_points is None else self._zeros()[:, groups]
        return values.mul_(self._scales().float()[:, groups])

    def _reordered_groups(self) -> torch.Tensor | None:
        if self.group_of_column is None:
            return None
        listed = self.group_of_column.read().long()
        in_order = torch.arange(self.columns, device="cpu") // self.group
        if listed.max() > in_order[-1]:
            raise self.group_of_column.error("names a group that has no scale")
        # -1 means "not reordered".
        return None if (listed < 0).any() or torch.equal(listed, in_order) else listed

    def _split(self, codes: torch.Tensor) -> torch.Tensor:
        return nibbles(codes) if self.bits == 4 else codes

    def _is_symmetric(self) -> bool:
        return self.zero_points is None

    def _codes(self) -> torch.Tensor:
        """The bytes of each row."""
        return _bytes(self.values.read())

    def _scales(self) -> torch.Tensor:
        """[rows, groups]."""
        return self.scales.read()

    def _zeros(self) -> torch.Tensor:
        """[rows, groups]."""
        assert self.zero_points is not None
        return self._split(_bytes(self.zero_points.read().mT)).mT[: self.rows]


@dataclasses.dataclass(frozen=True)
class Gptq(PackedInt):
    """The same words, with every tensor transposed. The first version stores zero points less 1."""

    zero_offset: int
    claims_symmetry: bool

    def _is_symmetric(self) -> bool:
        return self.claims_symmetry and bool((self._zeros() == 8).all())

    def _codes(self) -> torch.Tensor:
        return _bytes(self.values.read().mT)

    def _scales(self) -> torch.Tensor:
        return self.scales.read().mT

    def _zeros(self) -> torch.Tensor:
        assert self.zero_points is not None
        zeros = self._split(_bytes(self.zero_points.read())).mT
        return (zeros if self.bits == 4 else zeros.short()) + self.zero_offset


@dataclasses.dataclass(frozen=True)
class Awq(PackedInt):
    """AWQ's GEMM layout: transposed, with eight rows of one column in each word."""

    def _codes(self) -> torch.Tensor:
        words = self.values.read()
        # Row r of a word is at one shift in both columns of a pair, so whole words can be paired.
        even, odd = (words[start::2].mT.contiguous() for start in (0, 1))
        rows = [(even >> 4 * n & 15 | (odd >> 4 * n & 15) << 4).byte() for n in _AWQ_NIBBLES]
        return torch.stack(rows, dim=1).flatten(0, 1)

    def _scales(self) -> torch.Tensor:
        return self.scales.read().mT

    def _zeros(self) -> torch.Tensor:
        assert self.zero_points is not None
        zeros = nibbles(_bytes(self.zero_points.read())).unflatten(1, (-1, 8))
        return zeros[..., _AWQ_NIBBLES].flatten(1).mT
