"""The all-reduces, by size."""

import functools
import zlib
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from moekit.bench.collectives.cost_model import Model, kib_or_mib
from moekit.bench.collectives.team import Entry, Result, Team, relative_error
from moekit.bench.harness import display
from moekit.golden.compare import Tolerance, compare
from moekit.golden.quant_all_reduce import sum_tolerance
from moekit.kernels import compressed_all_reduce, quant_all_reduce

# Results are judged in rows of this many values. Any whole number of KiB holds whole rows.
_ROW = 512
_BYTES_PER_VALUE = 32  # All that a rank holds at once, references included.
_HEADER = ["size", "implementation", "time", "speed-up", "sent", "of bf16", "error", "predicted"]


class _Data:
    """A rank's tensor, and the exact sum of the rows that it judges."""

    def __init__(self, team: Team, count: int) -> None:
        self._team = team
        rows = torch.arange(count // _ROW).tensor_split(team.size)
        start = sum(map(len, rows[: team.rank]))
        self._judged = slice(start, start + len(rows[team.rank]))

        def draw(rank: int, share: int) -> Tensor:
            generator = torch.Generator().manual_seed(rank * team.size + share)
            return torch.randn(len(rows[share]), _ROW, generator=generator).bfloat16()

        everyone = range(team.size)
        self.x = torch.cat([draw(team.rank, share) for share in everyone]).to(team.device.device)
        self._sum = torch.zeros(len(rows[team.rank]), _ROW, dtype=torch.float64)
        for rank in everyone:
            self._sum += draw(rank, team.rank)

    def judge(
        self, tolerance: Tolerance, dtype: torch.dtype, y: Tensor
    ) -> tuple[str | None, float]:
        """Each rank judges a share of the rows, which is enough when all have the same bits."""
        y = y.cpu()
        checksums = self._team.gather(zlib.crc32(y.view(torch.uint8).numpy().data))
        verdict = compare(y[self._judged], self._sum, tolerance, dtype=dtype)
        problem = "the ranks' bits differ" if len(set(checksums)) > 1 else None
        return problem if verdict else str(verdict), relative_error(y[self._judged], self._sum)


def _in_place(
    data: _Data, buffer: Tensor, reduce: Callable[[Tensor], object], tolerance: Tolerance
) -> Entry:
    def call() -> Tensor:
        reduce(buffer)
        return buffer

    judge = functools.partial(data.judge, tolerance, buffer.dtype)
    return Entry(call, judge, prepare=lambda: buffer.copy_(data.x))


def _prequantised(data: _Data, algorithm: str) -> Entry:
    groups = data.x.unflatten(1, (-1, 128))
    scales = groups.abs().amax(-1).float() / 127
    codes = (groups / scales[..., None]).round_().to(torch.int8).flatten(1)
    return Entry(
        lambda: quant_all_reduce(codes, scales, algorithm=algorithm),
        functools.partial(data.judge, sum_tolerance("int8", torch.bfloat16), torch.bfloat16),
    )


def _entries(team: Team, count: int, formats: list[str], algorithm: str) -> dict[str, Entry]:
    data, entries = _Data(team, count), {}
    buffers = {"bf16": torch.empty_like(data.x), "fp32": data.x.float()}
    for name, buffer in buffers.items():
        # A ring rounds after each of its additions.
        tolerance = sum_tolerance(None, buffer.dtype, roundings=team.size)
        entries[f"{team.backend} {name}"] = _in_place(data, buffer, dist.all_reduce, tolerance)
    for format in formats:

        def reduce(x: Tensor, format: str = format) -> Tensor:
            return compressed_all_reduce(x, format, out=x, algorithm=algorithm)

        tolerance = sum_tolerance(format, torch.bfloat16, roundings=2)
        entries[f"moekit {format}"] = _in_place(data, buffers["bf16"], reduce, tolerance)
    entries["moekit prequantised"] = _prequantised(data, algorithm)
    return entries


def _cells(result: Result, baseline: Result, predicted: float | None) -> list[str]:
    if result.timing is None:
        return [f"wrong: {result.problem}"]
    sent, bf16_sent = result.wire_bytes, baseline.wire_bytes
    return [
        display.duration(result.timing.median),
        f"{baseline.timing.median / result.timing.median:.2f}" if baseline.timing else "-",
        f"{sent / 1024:,.1f} KiB" if sent else "-",
        f"{sent / bf16_sent:.3f}" if sent and bf16_sent else "-",
        f"{result.error:.2%}",
        "-" if predicted is None else display.duration(predicted),
    ]


def run(
    team: Team, counts: list[int], formats: list[str], algorithm: str, model: Model | None
) -> None:
    team.require_memory(max(counts) * _BYTES_PER_VALUE, f"a size of {kib_or_mib(max(counts))}")
    rows, baseline = [], f"{team.backend} bf16"
    for count in counts:
        predictions = {}
        if model:
            ours = model.compressed_seconds(count, team.size, algorithm)
            predictions = {f"moekit {format}": ours for format in formats}
            predictions[baseline] = model.ring_seconds(2 * count, team.size)
            predictions[f"{team.backend} fp32"] = model.ring_seconds(4 * count, team.size)
        results = team.compete(_entries(team, count, formats, algorithm), kib_or_mib(count))
        for name, result in results.items():
            predicted = predictions.get(name)
            team.record(
                {"mode": "sweep", "size_kib": count // 512},
                name,
                result,
                settings={"algorithm": algorithm} if name.startswith("moekit") else {},
                nbytes=2 * count,
                extra={"predicted_us": None if predicted is None else predicted * 1e6},
            )
            rows.append([kib_or_mib(count), name, *_cells(result, results[baseline], predicted)])
    columns = len(_HEADER) - (model is None)
    title = "all-reduce of Gaussian values; sizes in bf16, bytes as sent by each rank"
    team.show(title, _HEADER[:columns], [row[:columns] for row in rows], left=2)
