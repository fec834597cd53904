"""One expert layer of a checkpoint: its geometry, and where its experts come from."""

import abc
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from moekit.kernels.checkpoints._weights import Scheme, Weight
from moekit.kernels.cpu_moe import CpuExperts, CpuPool, Group4

Triple = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Gating:
    activation: str
    interleaved: bool

    def split(self, gate_up: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of the gate and up halves along `dim`, which counts from the front."""
        if self.interleaved:
            gate, up = gate_up.unflatten(dim, (-1, 2)).unbind(dim + 1)
        else:
            gate, up = gate_up.chunk(2, dim)
        return gate, up


@dataclasses.dataclass(frozen=True)
class Geometry:
    """What the model says of a layer. `name` is the path of its experts module."""

    name: str
    num_experts: int
    hidden_size: int
    intermediate_size: int
    gating: Gating
    transposed: bool
    has_bias: bool


class Matrix(NamedTuple):
    weight: Weight
    transposed: bool = False

    def read(self) -> torch.Tensor:
        values = self.weight.read_for_packing()
        values = values.float() if values.dtype == torch.float64 else values
        return values.mT if self.transposed else values


def unstack(
    weight: Weight, count: int, rows: int, columns: int, transposed: bool = False
) -> list[Matrix]:
    """Each expert's matrix, from a weight that holds `count` of them."""
    weight.expect_shape((count, columns, rows) if transposed else (count, rows, columns))
    weight.expect_floats()
    return [Matrix(weight[expert], transposed) for expert in range(count)]


@dataclasses.dataclass
class Layer(abc.ABC):
    geometry: Geometry
    biases: Sequence[Weight]  # Empty, or the fused gate and up bias, then the down bias.

    def read_biases(self, experts: Sequence[int]) -> Triple | None:
        if not self.biases:
            return None
        gate_up, down = (bias.read()[list(experts)].float() for bias in self.biases)
        gate, up = self.geometry.gating.split(gate_up, 1)
        return gate.contiguous(), up.contiguous(), down

    @abc.abstractmethod
    def read(self, experts: Sequence[int]) -> Iterator[Triple]:
        """Each one's gate, up and down, as [out, in] floats."""

    @abc.abstractmethod
    def pack(self, experts: Sequence[int], format: str | None, pool: CpuPool | None) -> CpuExperts:
        """A layer that holds just `experts`, in order, or else all of them."""


@dataclasses.dataclass
class StreamedLayer(Layer):
    """Each expert is (gate, up, down), or (gate and up fused as in the model, down)."""

    experts: Sequence[Sequence[Matrix]]

    def read(self, experts: Sequence[int]) -> Iterator[Triple]:
        for expert in experts:
            yield self._unfused([matrix.read() for matrix in self.experts[expert]])

    def pack(self, experts: Sequence[int], format: str | None, pool: CpuPool | None) -> CpuExperts:
        triples: Iterator[Any]
        # Stored four-bit values are smaller than int8 and more exact than a second quantisation.
        if format != "bf16" and (scheme := self._shared_scheme()):
            format, triples = "group4", (self._groups(expert, scheme) for expert in experts)
        else:
            triples = self.read(experts)
        gate_bias, up_bias, down_bias = self.read_biases(experts) or (None, None, None)
        try:
            return CpuExperts.from_experts(
                triples,
                len(experts),
                format or "int8",
                pool=pool,
                activation=self.geometry.gating.activation,
                gate_bias=gate_bias,
                up_bias=up_bias,
                down_bias=down_bias,
            )
        except ValueError:
            self._check_finite(experts)
            raise

    def _shared_scheme(self) -> Scheme | None:
        schemes = {matrix.weight.scheme for expert in self.experts for matrix in expert}
        return schemes.pop() if len(schemes) == 1 else None

    def _groups(self, expert: int, scheme: Scheme) -> tuple[Group4, ...]:
        codes, scales = zip(
            *(matrix.weight.groups() for matrix in self.experts[expert]), strict=True
        )
        pairs = zip(self._unfused(codes), self._unfused(scales), strict=True)
        return tuple(Group4(*pair, scheme.table) for pair in pairs)

    def _unfused(self, matrices: Sequence[torch.Tensor]) -> Triple:
        if len(matrices) == 2:
            return (*self.geometry.gating.split(matrices[0], 0), matrices[1])
        return matrices[0], matrices[1], matrices[2]

    def _check_finite(self, experts: Sequence[int]) -> None:
        """The packer knows that a value is bad, but not which tensor it came from."""
        matrices = (matrix.weight for expert in experts for matrix in self.experts[expert])
        for weight in (*self.biases, *matrices):
            if not weight.read().isfinite().all():
                raise weight.values.error("holds or scales to NaN or infinity") from None
