"""What the GPU's inference benchmark asks of an implementation, and what the adapters share."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.bench.shapes import Shape

BLOCK = 128
FP8_MAX = 448.0


class Variant(NamedTuple):
    """`call` returns the layer's output. `buffers` are those of its own that it writes."""

    settings: Mapping[str, Any]
    call: Callable[[], Tensor]
    buffers: Sequence[Tensor] = ()


class GpuEngine(abc.ABC):
    """One implementation's weights in one format."""

    expert_bytes: int
    # gate_up and down of the distinct experts, as it really computes with them.
    dequantized: tuple[Tensor, Tensor]
    version: str | None = None

    @abc.abstractmethod
    def variants(self, x: Tensor, ids: Tensor, weights: Tensor) -> Iterator[Variant]:
        """Its ways to compute one batch. What it does before it yields is not timed."""


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """A layer with D distinct experts, in which expert e is a copy of e % D."""

    shape: Shape
    gate_up: Tensor  # [D,2I,H]
    down: Tensor  # [D,H,I]

    def repeat(self, distinct: Tensor) -> Tensor:
        """Gives every expert memory of its own, so that none is read from another's cache lines."""
        experts = torch.arange(self.shape.num_experts, device=distinct.device) % len(distinct)
        as_bytes = distinct.contiguous().view(torch.uint8)
        return as_bytes.index_select(0, experts).view(distinct.dtype)

    def padded(self) -> tuple[Tensor, Tensor]:
        """With H and I padded to whole blocks, as the quantised peers need."""
        hidden, width = -self.shape.hidden_size % BLOCK, -self.shape.intermediate_size % BLOCK
        gate_up = F.pad(self.gate_up.unflatten(1, (2, -1)), (0, hidden, 0, width))
        return gate_up.flatten(1, 2), F.pad(self.down, (0, width, 0, hidden))

    def unpadded(self, gate_up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        hidden, width = self.shape.hidden_size, self.shape.intermediate_size
        gate_up = gate_up.unflatten(1, (2, -1))[:, :, :width, :hidden]
        return gate_up.flatten(1, 2), down[:, :hidden, :width]

    @property
    def expert_bytes(self) -> int:
        return self.gate_up[0].nbytes + self.down[0].nbytes

    @functools.cached_property
    def plain(self) -> tuple[Tensor, Tensor]:
        return self.repeat(self.gate_up), self.repeat(self.down)

    @functools.cached_property
    def fp8(self) -> "Fp8Layer":
        pairs, exact = [], []
        for matrix in self.padded():
            values, scales = to_fp8(matrix, BLOCK)
            pairs.append((self.repeat(values), self.repeat(scales)))
            each = scales.repeat_interleave(BLOCK, -1).repeat_interleave(BLOCK, -2)
            exact.append(values.float() * each)
        return Fp8Layer(pairs[0], pairs[1], self.unpadded(*exact))


class Fp8Layer(NamedTuple):
    """Each matrix is its values and their scales."""

    gate_up: tuple[Tensor, Tensor]
    down: tuple[Tensor, Tensor]
    dequantized: tuple[Tensor, Tensor]

    @property
    def expert_bytes(self) -> int:
        return sum(part[0].nbytes for part in (*self.gate_up, *self.down))


def pad_columns(x: Tensor) -> Tensor:
    return F.pad(x, (0, -x.shape[-1] % BLOCK))


def to_fp8(matrix: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Rounds to e4m3, with a float32 scale for each `rows` x 128 block."""
    blocks = matrix.float().unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, rows))
    scales = blocks.abs().amax((-3, -1), keepdim=True).clamp_(min=1e-10) / FP8_MAX
    return (blocks / scales).to(torch.float8_e4m3fn).view(matrix.shape), scales.squeeze((-3, -1))


class Sorted(NamedTuple):
    """The T*K slots in order of expert, each expert's padded to whole tiles. All are int32."""

    rows: Tensor  # Each slot's row.
    slots: Tensor  # Each row's slot, or T*K in the padding.
    experts: Tensor  # Each tile's expert.
    total: Tensor  # The number of rows, as one element.


def sort(ids: Tensor, num_experts: int, tile: int, *, keep_empty: bool = False) -> Sorted:
    """With `keep_empty`, an expert that has no token still gets a tile."""
    experts, order = ids.flatten().sort(stable=True)
    counts = experts.bincount(minlength=num_experts)
    tiles = ((counts + tile - 1) // tile).clamp_(min=int(keep_empty))
    padding = tiles * tile - counts
    places = torch.arange(len(order), device=ids.device) + (padding.cumsum(0) - padding)[experts]
    owners = torch.repeat_interleave(tiles)
    slots = order.new_full((len(owners) * tile,), len(order)).index_copy_(0, places, order)
    rows = torch.empty_like(order).index_copy_(0, order, places)
    return Sorted(rows.int(), slots.int(), owners.int(), order.new_full((1,), len(slots)).int())
