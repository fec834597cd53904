"""Runs the CPU's experts on the GPU, from two buffers that a second stream keeps refilling.

A layer's experts are cut into pieces that fit a buffer. Once the GPU has run a piece, the next one
for that buffer is copied, so the link stays busy while the GPU and the CPU compute.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from moekit.kernels.cpu_moe import CpuExperts
from moekit.kernels.gpu_experts import GpuExperts

_BUFFER_BYTES = 512 << 20


def _buffer_experts(expert_bytes: int, experts: int) -> int:
    return min(experts, max(_BUFFER_BYTES // expert_bytes, 1))


def buffer_bytes(expert_bytes: int, experts: int) -> int:
    """The GPU memory that streams layers with `experts` on the CPU, apart from their biases."""
    return 2 * expert_bytes * _buffer_experts(expert_bytes, experts)


class CpuLayer(NamedTuple):
    experts: CpuExperts
    # The slot of each of the model's experts, in ascending order, or -1 if the CPU does not run it.
    slots: Sequence[int]

    @property
    def used(self) -> list[int]:
        return [slot for slot in self.slots if slot >= 0]

    @property
    def expert_bytes(self) -> int:
        return sum(self.experts.spec.expert_bytes)


class _Buffer:
    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
        module = torch.get_device_module(device)
        self.filled, self.used = module.Event(), module.Event()
        # A piece, and how many of its experts are there once `filled` has passed.
        self.holds: tuple[_Piece | None, int] = None, 0


class _Piece:
    """A layer's used slots from the `start`th on, as they lie in a buffer."""

    def __init__(self, layer: CpuLayer, start: int, size: int, buffer: _Buffer) -> None:
        self.start, self.slots, self.buffer = start, layer.used[start : start + size], buffer
        count, widths = len(self.slots), layer.experts.spec.expert_bytes
        self.nbytes = count * sum(widths)
        parts = buffer.memory[: self.nbytes].split([count * width for width in widths])
        matrices = [part.view(count, -1) for part in parts]
        self.experts = GpuExperts.from_buffers(layer.experts, *matrices, experts=self.slots)
        # Each NUMA node holds some columns of a matrix.
        self._columns = [
            pair
            for matrix, views in zip(matrices, layer.experts.memory(), strict=True)
            for pair in zip(matrix.split([view.shape[1] for view in views], 1), views, strict=True)
        ]

    def copy(self, count: int) -> None:
        """Queues one copy for each run of neighbours among the first `count` slots."""
        row = 0
        for _, run in itertools.groupby(range(count), lambda index: self.slots[index] - index):
            first, length = self.slots[row], len(list(run))
            for target, source in self._columns:
                target[row : row + length].copy_(source[first : first + length], non_blocking=True)
            row += length


class Streamer:
    """The memory of `layers` must be page-locked, and the caller keeps its calls in order."""

    def __init__(self, layers: Sequence[CpuLayer], device: torch.device) -> None:
        self._layers, self._module = layers, torch.get_device_module(device)
        self._stream = self._module.Stream()
        nbytes = max(buffer_bytes(layer.expert_bytes, len(layer.used)) for layer in layers)
        self._buffers = [_Buffer(nbytes // 2, device) for _ in range(2)]
        self._pieces: list[list[_Piece]] = []
        self._ranks: list[torch.Tensor] = []
        for index, layer in enumerate(layers):
            size = _buffer_experts(layer.expert_bytes, len(layer.used))
            starts = enumerate(range(0, len(layer.used), size), index)
            self._pieces.append([_Piece(layer, at, size, self._buffers[n % 2]) for n, at in starts])
            ranks = {slot: rank for rank, slot in enumerate(layer.used)}
            # Ids -1 and E index the last entry.
            table = [ranks.get(slot, -1) for slot in (*layer.slots, -1)]
            self._ranks.append(torch.tensor(table, dtype=torch.int32, device=device))
        for buffer in self._buffers:
            # What had this memory before may still be queued.
            buffer.used.record()

    def warm_up(self, like: torch.Tensor) -> None:
        """Runs a token with no expert, which raises now if the GPU has no kernel for a layer."""
        by_format = {pieces[0].experts.format: pieces[0].experts for pieces in self._pieces}
        for experts in by_format.values():
            ids = like.new_full((1, 1), -1, dtype=torch.int32)
            experts(like.new_zeros(1, experts.hidden_size), ids, like.new_zeros(1, 1))

    def run(
        self,
        layer: int,
        counts: Callable[[int], int],
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
    ) -> torch.Tensor:
        """The sum of the first `counts(layer)` experts, which must be at least one."""
        for buffer in self._buffers[layer % 2], self._buffers[1 - layer % 2]:
            self._refill(buffer, self._schedule(layer, 0, counts))
        total, streamed, ranks = None, counts(layer), self._ranks[layer][ids]
        pieces = [piece for piece in self._pieces[layer] if piece.start < streamed]
        if streamed < len(self._layers[layer].used):
            ranks.masked_fill_(ranks >= streamed, -1)
        for index, piece in enumerate(pieces):
            piece.buffer.filled.wait()
            y = piece.experts(x, ranks - piece.start if piece.start else ranks, weights)
            piece.buffer.used.record()
            self._refill(piece.buffer, self._schedule(layer, index + 1, counts))
            if total is None:
                total = y if len(pieces) <= 2 else y.float()
            else:
                total += y
        assert total is not None
        return total.to(x.dtype)

    def _schedule(
        self, layer: int, skipped: int, counts: Callable[[int], int]
    ) -> Iterator[tuple[_Piece, int]]:
        """The pieces that the rest of the model will run, and the experts that it needs of each."""
        for index in range(layer, len(self._layers)):
            streamed = counts(index)
            for piece in self._pieces[index][skipped if index == layer else 0 :]:
                if piece.start < streamed:
                    yield piece, min(streamed - piece.start, len(piece.slots))

    def _refill(self, buffer: _Buffer, schedule: Iterator[tuple[_Piece, int]]) -> None:
        wanted = next((item for item in schedule if item[0].buffer is buffer), buffer.holds)
        if wanted != buffer.holds and wanted[0] is not None:
            buffer.holds = None, 0  # Ctrl-C may come between two copies.
            with self._module.stream(self._stream):
                buffer.used.wait()
                wanted[0].copy(wanted[1])
                buffer.filled.record()
            buffer.holds = wanted

    def time_copy(self, layer: int) -> Callable[[], float]:
        """Starts a copy, and returns a function that waits for it and gives its seconds a byte."""
        piece = self._pieces[layer][0]
        start, end = (torch.cuda.Event(enable_timing=True, blocking=True) for _ in range(2))
        piece.buffer.holds = None, 0
        with torch.cuda.stream(self._stream):
            piece.buffer.used.wait()
            start.record()
            piece.copy(len(piece.slots))
            end.record()

        def finish() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3 / piece.nbytes

        return finish
