"""How an all-reduce is cut into chunks, and the order in which their steps run."""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from moekit.kernels.collectives.wire_formats import BLOCK, SCALE_BYTES, ceil_div, round_up

ALGORITHMS = ("auto", "gather", "slices")
PACKED_BYTES_PER_VALUE = (BLOCK + SCALE_BYTES) / BLOCK


class _Sizes(NamedTuple):
    message: int  # Values in a message to one peer.
    chunk: int  # Values in the messages to all peers, which bounds the scratch memory.
    round_bytes: int  # What the link could carry in the time that one more round takes.


# A chunk must take longer than starting it does: waking gloo's threads, or launching GPU kernels.
_SIZES = {
    "cpu": _Sizes(message=1 << 21, chunk=1 << 23, round_bytes=1 << 16),
    "cuda": _Sizes(message=1 << 25, chunk=1 << 26, round_bytes=1 << 21),
}


class Plan(NamedTuple):
    """Each chunk is one packet of `width` values with "gather", and one per rank with "slices"."""

    algorithm: str
    width: int
    step: int
    total: int

    def chunks(self) -> list[slice]:
        return [slice(start, start + self.step) for start in range(0, self.total, self.step)]


def widest(ranks: int, device_type: str) -> int:
    """The most values that a packet ever holds."""
    sizes = _SIZES[device_type]
    return round_up(min(sizes.message, ceil_div(sizes.chunk, ranks)), BLOCK)


def plan(
    count: int, ranks: int, device_type: str, algorithm: str, result_bytes_per_value: float
) -> Plan:
    """Depends only on what the ranks agree on, so all get the same plan."""
    sizes = _SIZES[device_type]
    if algorithm == "auto":
        gather = (ranks - 1) * count * PACKED_BYTES_PER_VALUE
        slices = (ranks - 1) / ranks * count * (PACKED_BYTES_PER_VALUE + result_bytes_per_value)
        algorithm = "gather" if gather <= slices + sizes.round_bytes else "slices"
    rows = 1 if algorithm == "gather" else ranks
    chunks = max(ceil_div(count, rows * widest(ranks, device_type)), 1)
    width = max(round_up(ceil_div(count, rows * chunks), BLOCK), BLOCK)
    return Plan(algorithm, width, rows * width, count)


def overlap(chunks: Iterable[Iterator[None]]) -> None:
    """Runs generators that yield whenever they have started a transfer.

    Each chunk starts before the earlier ones go on, so the link has work while they compute.
    """
    active: collections.deque[Iterator[None]] = collections.deque()
    waiting = iter(chunks)
    while (chunk := next(waiting, None)) or active:
        if chunk:
            active.appendleft(chunk)
        active = collections.deque(steps for steps in active if next(steps, True) is None)
