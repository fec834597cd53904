"""One expert layer of a checkpoint: its geometry, and where its experts come from."""

import abc
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch

from moekit.kernels.checkpoints._weights import Scheme, Weight
from moekit.kernels.cpu_moe import CpuExperts, CpuPool
from moekit.kernels.formats import FP8, UNGATED, fp8
from moekit.kernels.formats.group4 import GROUP_SIZE
from moekit.kernels.gpu_experts import GpuExperts, expert_nbytes

Triple = tuple[Any, torch.Tensor, torch.Tensor]  # The gate may be None.
_Schemes = tuple[Scheme | None, Scheme | None]
_Experts = TypeVar("_Experts", CpuExperts, GpuExperts)

_DEFAULT_FORMAT = "int8"


@dataclasses.dataclass(frozen=True)
class Gating:
    activation: str
    interleaved: bool

    @property
    def gated(self) -> bool:
        return self.activation != UNGATED

    def split(self, gate_up: torch.Tensor, dim: int) -> tuple[Any, torch.Tensor]:
        """Views of the gate, or None, and of up along `dim`, which counts from the front."""
        if not self.gated:
            return None, gate_up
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
    parameters: tuple[str, ...] = ()  # The paths of those that hold its matrices; down is last.

    def expert_nbytes(self, format: str | torch.dtype) -> int:
        """The memory that one expert takes in a format, or unquantised in a type."""
        hidden, width = self.hidden_size, self.intermediate_size
        inward = width * (2 if self.gating.gated else 1)
        biases = (inward + hidden) * self.has_bias
        if isinstance(format, torch.dtype):
            return ((inward + width) * hidden + biases) * format.itemsize
        return expert_nbytes(format, hidden, width, self.gating.activation) + 4 * biases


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
        return None if gate is None else gate.contiguous(), up.contiguous(), down

    @abc.abstractmethod
    def read(self, experts: Sequence[int]) -> Iterator[Triple]:
        """Each one's gate, up and down, as [out, in] floats."""

    @abc.abstractmethod
    def pack(self, experts: Sequence[int], format: str | None, pool: CpuPool | None) -> CpuExperts:
        """A layer that holds just `experts`, in order, or else all of them."""

    @abc.abstractmethod
    def pack_for_gpu(
        self, experts: Sequence[int], format: str | None, pool: CpuPool | None, device: torch.device
    ) -> GpuExperts:
        """A layer that holds just `experts`, in order. `gpu_format` must not be None."""

    @abc.abstractmethod
    def cpu_format(self, format: str | None) -> str:
        """What `pack` gives when it is asked for `format`."""

    @abc.abstractmethod
    def gpu_format(self, format: str | None) -> str | None:
        """What `pack_for_gpu` gives, or None if the GPU's experts are not to be quantised."""


@dataclasses.dataclass
class StreamedLayer(Layer):
    """Each expert is (gate, up, down), or (gate and up fused as in the model, down)."""

    experts: Sequence[Sequence[Matrix]]

    def read(self, experts: Sequence[int]) -> Iterator[Triple]:
        for expert in experts:
            yield cast(Triple, self._for_packing(expert, (None, None)))

    def pack(self, experts: Sequence[int], format: str | None, pool: CpuPool | None) -> CpuExperts:
        schemes = self.schemes(format)
        triples = (self._for_packing(expert, schemes) for expert in experts)
        return self._build(CpuExperts, triples, experts, self.cpu_format(format), pool=pool)

    def pack_for_gpu(
        self, experts: Sequence[int], format: str | None, pool: CpuPool | None, device: torch.device
    ) -> GpuExperts:
        name, schemes, is_fp8 = self.gpu_format(format), self.schemes(format), self._is_fp8()
        assert name is not None
        triples = (self._in_fp8(e) if is_fp8 else self._for_packing(e, schemes) for e in experts)
        return self._build(GpuExperts, triples, experts, name, pool=pool, device=device)

    def cpu_format(self, format: str | None) -> str:
        schemes, converted = self.schemes(format), cpu_conversion(format)
        first, second = (scheme.format if scheme else converted for scheme in schemes)
        return first if schemes[0] == schemes[1] else f"{first}+{second}"

    def gpu_format(self, format: str | None) -> str | None:
        if format == "bf16":
            return None
        if self._is_fp8():
            return FP8
        return self.cpu_format(format) if any(self.schemes(format)) else format

    def _build(
        self,
        kind: type[_Experts],
        triples: Iterator[Sequence[Any]],
        experts: Sequence[int],
        format: str,
        **options: Any,
    ) -> _Experts:
        gate_bias, up_bias, down_bias = self.read_biases(experts) or (None, None, None)
        try:
            return kind.from_experts(
                triples,
                len(experts),
                format,
                activation=self.geometry.gating.activation,
                gate_bias=gate_bias,
                up_bias=up_bias,
                down_bias=down_bias,
                **options,
            )
        except ValueError:
            self._check_finite(experts)
            raise

    def _is_fp8(self) -> bool:
        """Whether format fp8 holds every stored value and scale."""
        gating, width = self.geometry.gating, self.geometry.intermediate_size
        splits_blocks = gating.gated and (gating.interleaved or width % fp8.BLOCK)
        for expert in self.experts:
            if not all(matrix.weight.fp8_block for matrix in expert):
                return False
            if len(expert) == 2 and splits_blocks:
                block = expert[0].weight.fp8_block
                if not block or block[expert[0].transposed] < 2 * width:
                    return False
        return True

    def _in_fp8(self, expert: int) -> list[fp8.Fp8Blocks | None]:
        stored = (matrix.weight.fp8_rows(matrix.transposed) for matrix in self.experts[expert])
        *inward, down = stored
        gate, up = zip(*map(self._unfused, zip(*inward, strict=True)), strict=True)
        return [
            None if values is None else fp8.Fp8Blocks(values, scales[:: fp8.BLOCK])
            for values, scales in (gate, up, down)
        ]

    def schemes(self, format: str | None) -> _Schemes:
        """Of gate and up, and of down; None for those that are converted to `format`.

        Stored four-bit values are smaller than int8 and more exact than a second quantisation.
        """
        sides = self.geometry.hidden_size, self.geometry.intermediate_size
        if format == "bf16" or any(side % GROUP_SIZE for side in sides):
            return None, None
        experts = range(len(self.experts))
        inward, down = ({weight.scheme for weight in weights} for weights in self.weights(experts))
        return inward.pop() if len(inward) == 1 else None, down.pop() if len(down) == 1 else None

    def weights(self, experts: Sequence[int]) -> tuple[list[Weight], list[Weight]]:
        """Their gates and ups, and their downs."""
        inward = [matrix.weight for expert in experts for matrix in self.experts[expert][:-1]]
        return inward, [self.experts[expert][-1].weight for expert in experts]

    def _for_packing(self, expert: int, schemes: _Schemes) -> tuple[Any, ...]:
        *inward, down = self.experts[expert]
        if schemes[0] is None:
            gate_up: Sequence[Any] = self._unfused([matrix.read() for matrix in inward])
        else:
            parts = zip(*(matrix.weight.groups() for matrix in inward), strict=True)
            halves = zip(*map(self._unfused, parts), strict=True)
            gate_up = [None if half[0] is None else schemes[0].matrix(*half) for half in halves]
        return *gate_up, schemes[1].matrix(*down.weight.groups()) if schemes[1] else down.read()

    def _unfused(self, inward: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        if len(inward) == 1:
            return self.geometry.gating.split(inward[0], 0)
        return inward[0], inward[1]

    def _check_finite(self, experts: Sequence[int]) -> None:
        """The packer knows that a value is bad, but not which tensor it came from."""
        matrices = (matrix.weight for expert in experts for matrix in self.experts[expert])
        for weight in (*self.biases, *matrices):
            if not weight.read().isfinite().all():
                raise weight.values.error("holds or scales to NaN or infinity") from None


def cpu_conversion(format: str | None) -> str:
    """What float weights become on the CPU. It has no fp8, and int8 takes the same memory."""
    return _DEFAULT_FORMAT if format is None or format == FP8 else format
