"""The all-reduces, by size."""

import functools
import zlib

import torch
import torch.distributed as dist
from torch import Tensor

from moekit.bench.collectives.cost_model import SIZE, Model, kib_or_mib
from moekit.bench.collectives.ranks import Ranks, judged
from moekit.bench.harness import tables
from moekit.bench.harness.runner import Implementation, Verdict
from moekit.golden.collectives import sum_tolerance
from moekit.golden.compare import Tolerance
from moekit.kernels import compressed_all_reduce, quant_all_reduce

# Results are judged in rows of this many values. Any whole number of KiB holds whole rows.
_ROW = 512
# What a rank holds at once: the references on the host, and the tensors on the device.
_HOST_BYTES_PER_VALUE = _DEVICE_BYTES_PER_VALUE = 16


class _Data:
    """A rank's tensor, and the exact sum of the rows that it judges."""

    def __init__(self, ranks: Ranks, count: int) -> None:
        self._ranks = ranks
        rows = torch.arange(count // _ROW).tensor_split(ranks.size)
        start = sum(map(len, rows[: ranks.rank]))
        self._judged = slice(start, start + len(rows[ranks.rank]))

        def draw(rank: int, share: int) -> Tensor:
            generator = torch.Generator().manual_seed(rank * ranks.size + share)
            return torch.randn(len(rows[share]), _ROW, generator=generator).bfloat16()

        everyone = range(ranks.size)
        self.x = torch.cat([draw(ranks.rank, share) for share in everyone]).to(ranks.device.device)
        self._sum = torch.zeros(len(rows[ranks.rank]), _ROW, dtype=torch.float64)
        for rank in everyone:
            self._sum += draw(rank, ranks.rank)

    def judge(self, tolerance: Tolerance, dtype: torch.dtype, y: Tensor) -> Verdict:
        """Each rank judges a share of the rows, which is enough when all have the same bits."""
        y = y.cpu()
        checksums = self._ranks.gather(zlib.crc32(y.view(torch.uint8).numpy().data))
        verdict = judged(y[self._judged], self._sum, tolerance, dtype)
        differ = "the ranks' bits differ" if len(set(checksums)) > 1 else None
        return Verdict(verdict.error, verdict.problem or differ)


def _implementations(
    ranks: Ranks, count: int, formats: list[str], algorithm: str, model: Model | None
) -> list[Implementation]:
    data = _Data(ranks, count)
    bf16, fp32 = torch.empty_like(data.x), data.x.float()
    ours = {"algorithm": algorithm}

    def in_place(name: str, buffer: Tensor, format: str | None = None) -> Implementation:
        def call() -> Tensor:
            if format:
                compressed_all_reduce(buffer, format, out=buffer, algorithm=algorithm)
            else:
                dist.all_reduce(buffer)
            return buffer

        predicted = None
        if model and format:
            predicted = model.compressed_seconds(count, ranks.size, algorithm) * 1e6
        elif model:
            predicted = model.ring_seconds(buffer.nbytes, ranks.size) * 1e6
        # A ring rounds after each of its additions.
        tolerance = sum_tolerance(format, buffer.dtype, roundings=2 if format else ranks.size)
        return ranks.implementation(
            name,
            call,
            functools.partial(data.judge, tolerance, buffer.dtype),
            lambda: buffer.copy_(data.x),
            settings=ours if format else {},
            nbytes=2 * count,
            extra={"predicted_us": predicted},
        )

    groups = data.x.unflatten(1, (-1, 128))
    scales = groups.abs().amax(-1).float() / 127
    codes = (groups / scales[..., None]).round_().to(torch.int8).flatten(1)
    return [
        in_place(f"{ranks.backend} bf16", bf16),
        in_place(f"{ranks.backend} fp32", fp32),
        *(in_place(f"moekit {format}", bf16, format) for format in formats),
        ranks.implementation(
            "moekit prequantised",
            lambda: quant_all_reduce(codes, scales, algorithm=algorithm),
            functools.partial(data.judge, sum_tolerance("int8", torch.bfloat16), torch.bfloat16),
            settings=ours,
            nbytes=2 * count,
            extra={"predicted_us": None},
        ),
    ]


def run(
    ranks: Ranks, counts: list[int], formats: list[str], algorithm: str, model: Model | None
) -> None:
    most = max(counts)
    ranks.require_memory(
        f"a size of {kib_or_mib(most)}",
        most * _HOST_BYTES_PER_VALUE,
        most * _DEVICE_BYTES_PER_VALUE,
    )
    for count in counts:
        case, label = {"mode": "sweep", "size_kib": count // 512}, kib_or_mib(count)
        ranks.run(case, _implementations(ranks, count, formats, algorithm, model), label=label)
    figures = ranks.columns(f"{ranks.backend} bf16")
    if model:
        figures["predicted"] = tables.duration("predicted_us")
    title = "all-reduce of Gaussian values; sizes in bf16, bytes as sent by each rank"
    ranks.show(title, SIZE | tables.IMPLEMENTATION, figures)
