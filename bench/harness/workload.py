"""Weights, activations and routing for an expert layer."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch

from moekit.bench.shapes import Shape

ROUTINGS = ("uniform", "skewed")
_MAX_BATCHES = 64

Triple = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor  # [T,H] bfloat16
    ids: torch.Tensor  # [T,K] int64
    weights: torch.Tensor  # [T,K] float32

    def __len__(self) -> int:
        return len(self.x)

    def take(self, tokens: torch.Tensor) -> "Batch":
        return Batch(self.x[tokens], self.ids[tokens], self.weights[tokens])

    def with_tokens(self, positions: torch.Tensor, tokens: "Batch") -> "Batch":
        return Batch(
            self.x.index_copy(0, positions, tokens.x),
            self.ids.index_copy(0, positions, tokens.ids),
            self.weights.index_copy(0, positions, tokens.weights),
        )

    def distinct_experts(self) -> int:
        return int(torch.bincount(self.ids.flatten()).count_nonzero())


@dataclasses.dataclass(frozen=True, eq=False)
class LayerWeights:
    """Each matrix is a run of rows in one of two tables.

    Synthetic experts overlap there, so that making them, and quantising them row by row, takes the
    time of one expert rather than of all. Implementations copy them into memory of their own.
    """

    shape: Shape
    gate_up_rows: torch.Tensor  # [rows,H]
    down_rows: torch.Tensor  # [rows,I]
    starts: Sequence[tuple[int, int, int]]  # each expert's first row of gate, up and down

    @classmethod
    def of(cls, gate_up: torch.Tensor, down: torch.Tensor, top_k: int) -> "LayerWeights":
        """From `gate_up` [E,2I,H], gate first, and `down` [E,H,I]."""
        experts, hidden, width = down.shape
        starts = [(2 * e * width, (2 * e + 1) * width, e * hidden) for e in range(experts)]
        shape = Shape(experts, top_k, hidden, width)
        return cls(shape, gate_up.flatten(0, 1), down.flatten(0, 1), starts)

    @classmethod
    def synthetic(cls, shape: Shape, seed: int = 0) -> "LayerWeights":
        """Gaussian weights that keep activations near unit size."""
        generator = torch.Generator().manual_seed(seed)
        experts, hidden, width = shape.num_experts, shape.hidden_size, shape.intermediate_size

        def rows(count: int, length: int) -> torch.Tensor:
            return torch.randn(count, length, generator=generator).div_(length**0.5).bfloat16()

        gate, up, down = (torch.randperm(experts, generator=generator) for _ in range(3))
        starts = list(zip(gate.tolist(), (up + experts).tolist(), down.tolist(), strict=True))
        return cls(shape, rows(width + 2 * experts, hidden), rows(hidden + experts, width), starts)

    def expert(self, index: int) -> Triple:
        gate, up, down = self.starts[index]
        width = self.shape.intermediate_size
        return (
            self.gate_up_rows[gate : gate + width],
            self.gate_up_rows[up : up + width],
            self.down_rows[down : down + self.shape.hidden_size],
        )

    def experts(self) -> list[Triple]:
        return [self.expert(index) for index in range(self.shape.num_experts)]

    def map_rows(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> "LayerWeights":
        return dataclasses.replace(
            self, gate_up_rows=convert(self.gate_up_rows), down_rows=convert(self.down_rows)
        )

    def fused_copy(self) -> tuple[torch.Tensor, torch.Tensor]:
        """New tensors `gate_up` [E,2I,H] and `down` [E,H,I]."""
        experts = self.experts()
        gate_up = torch.cat([matrix for triple in experts for matrix in triple[:2]])
        return gate_up.unflatten(0, (len(experts), -1)), torch.stack([e[2] for e in experts])


@dataclasses.dataclass(frozen=True)
class Workload:
    """Layers to rotate through. `captured` holds each layer's real inputs, if there are any."""

    name: str
    layers: Sequence[LayerWeights]
    captured: Sequence[Batch] | None = None

    @property
    def shape(self) -> Shape:
        return self.layers[0].shape

    def batches(self, tokens: int, routing: str) -> list[list[Batch]]:
        """Each layer's inputs, the same number for all layers."""
        if self.captured is None:
            return [synthetic_batches(self.shape, tokens, routing)] * len(self.layers)
        length = len(self.captured[0])
        count = min(max(length // tokens, 1), _MAX_BATCHES)
        windows = [torch.arange(tokens) + index * (length // count) for index in range(count)]
        return [[text.take(window % length) for window in windows] for text in self.captured]

    def sample_tokens(self, layer: int, count: int, experts: int) -> Batch:
        """Up to `count` tokens that use no more than `experts` experts, or one token's K."""
        shape = self.shape
        experts = min(max(experts, shape.top_k), shape.num_experts)
        if self.captured is None:
            few = dataclasses.replace(shape, num_experts=experts)
            batch = synthetic_batches(few, count, "uniform", seed=1)[0]
            spread = torch.linspace(0, shape.num_experts - 1, experts).round().long()
            return dataclasses.replace(batch, ids=spread[batch.ids])
        text = self.captured[layer]
        # Never the first token, the attention sink. Its output may be so large that it hides the
        # others' errors, or cancel to less than any 4-bit quantiser's noise.
        tokens = torch.linspace(len(text) - 1, len(text) / count, count).long()
        while text.take(tokens).distinct_experts() > experts:
            tokens = tokens[:-1]
        return text.take(tokens)


@functools.lru_cache(maxsize=2)
def synthetic_batches(shape: Shape, tokens: int, routing: str, seed: int = 2) -> list[Batch]:
    """Batches that take the experts in turn, so that none is used again while it may be cached.

    Under skewed routing, the n-th most popular expert is drawn with a weight of 1/n.
    """
    generator = torch.Generator().manual_seed(seed)
    experts, top_k = shape.num_experts, shape.top_k
    popularity = torch.ones(experts) if routing == "uniform" else 1 / torch.arange(1, experts + 1)
    x = torch.randn(tokens, shape.hidden_size, generator=generator).bfloat16()
    queue = torch.randperm(experts, generator=generator)
    batches = []
    taken = 0
    while taken < experts:
        draws = torch.multinomial(popularity.expand(tokens, -1), top_k, generator=generator)
        touched, ranks = draws.unique(return_inverse=True)
        weights = torch.rand(tokens, top_k, generator=generator).softmax(-1)
        batches.append(Batch(x, queue[(taken + ranks) % experts], weights))
        taken += len(touched)
    return batches
