"""When compression pays. docs/collectives.md explains the terms."""

import dataclasses

from moekit.bench.harness import display, tables
from moekit.kernels.collectives import planning

_RANK_COUNTS = (8, 16, 32, 64, 128, 256)


@dataclasses.dataclass(frozen=True)
class Model:
    link: float  # Bytes a second that a rank can send.
    message: float  # Seconds that each message adds.
    codec: float  # Bytes of bf16 a second through all of a rank's passes.
    device_type: str = "cpu"

    def ring_seconds(self, nbytes: int, ranks: int) -> float:
        return 2 * (ranks - 1) * (self.message + nbytes / ranks / self.link)

    def compressed_seconds(self, count: int, ranks: int, algorithm: str = "auto") -> float:
        per_value = planning.PACKED_BYTES_PER_VALUE
        plan = planning.plan(count, ranks, self.device_type, algorithm, per_value)
        rounds, chunks = 1 if plan.algorithm == "gather" else 2, len(plan.chunks())
        wire = rounds * (ranks - 1) * plan.width * per_value / self.link
        messages = rounds * (ranks - 1) * self.message
        host = messages + 2 * count / chunks / self.codec
        handshake = (ranks - 1) * self.message
        # The slower of link and host sets the pace. The other shows for one chunk.
        return handshake + chunks * max(wire, host) + min(wire, host)


def kib_or_mib(count: int) -> str:
    """The size of `count` values in bf16."""
    kib = count // 512
    return f"{kib} KiB" if kib % 1024 else f"{kib // 1024} MiB"


SIZE = {"size": tables.column("size_kib", lambda kib: kib_or_mib(512 * kib))}


def table(models: list[Model], counts: list[int]) -> str:
    rows = [
        [f"{model.link * 8 / 1e9:g} Gbit/s", str(ranks)]
        + [
            f"{model.ring_seconds(2 * count, ranks) / model.compressed_seconds(count, ranks):.2f}"
            for count in counts
        ]
        for model in models
        for ranks in _RANK_COUNTS
    ]
    title = "predicted speed-up of compressed_all_reduce over a ring all-reduce in bf16"
    return title + "\n" + display.table(["link", "ranks", *map(kib_or_mib, counts)], rows)
