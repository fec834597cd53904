"""The fused passes alone, as one of eight ranks runs them, against a plain copy."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moekit._cli import UsageError
from moekit._machine import require_memory
from moekit.bench.collectives.cost_model import SIZE, kib_or_mib
from moekit.bench.harness import ceilings, tables
from moekit.bench.harness.runner import Implementation, Runner, Verdict
from moekit.bench.harness.schema import COPY, OURS
from moekit.bench.harness.tables import column
from moekit.bench.harness.timing import TimedCall
from moekit.golden import collectives as golden
from moekit.golden.arrays import Array, to_numpy
from moekit.golden.compare import EXACT, compare
from moekit.kernels.collectives import codec
from moekit.kernels.collectives.wire_formats import BLOCK, FORMATS, SCALE_BYTES, new_packets

_RANKS = 8
# Blocks are independent, and this many of each row, from the first to the last, are checked.
_CHECKED_BLOCKS = 64


def _passes(format: str, x: Tensor, settings: dict[str, Any]) -> list[Implementation]:
    """In the order in which they must first run."""
    width, wire = x.shape[1], FORMATS[format]
    packets, target = new_packets(_RANKS, width, x.device), new_packets(1, width, x.device)
    out = torch.full_like(x, torch.nan)
    picks = np.linspace(0, width // BLOCK - 1, _CHECKED_BLOCKS).astype(np.int64)
    blocks = torch.from_numpy(picks).to(x.device)

    def sample(rows: Tensor, size: int = BLOCK) -> Array:
        return to_numpy(rows.unflatten(-1, (-1, size)).index_select(-2, blocks).flatten(-2))

    def sample_packets(rows: Tensor) -> Array:
        scales = rows[:, width : width + width // BLOCK * SCALE_BYTES]
        return np.hstack([sample(rows[:, :width]), sample(scales, SCALE_BYTES)])

    def packed(values: Array) -> Array:
        return np.hstack([part.view(np.uint8) for part in golden.quantize(values, format)])

    def one_pass(
        name: str, call: Callable[[], None], nbytes: int, got: Callable[[], Array], wanted: Array
    ) -> Implementation:
        def check() -> Verdict:
            call()
            return Verdict.of(compare(got(), wanted, EXACT))

        # A replay leaves out Python's launch time, which the all-reduce hides behind transfers.
        timed = TimedCall(call, cuda_graph=x.is_cuda)
        return Implementation(OURS, check, timed, {"pass": name}, settings, nbytes=nbytes)

    codes, scales = golden.quantize(sample(x), format)
    restored = golden.dequantize(codes, scales)
    own_sum = functools.reduce(np.add, restored[1:], sample(x[:1]).astype(np.float32))
    return [
        one_pass(
            "quantise",
            functools.partial(codec.quantize, wire, x, packets, width),
            x.nbytes + packets.nbytes,
            lambda: sample_packets(packets),
            packed(sample(x)),
        ),
        one_pass(
            "dequantise",
            functools.partial(codec.dequantize, wire, packets, out, width),
            packets.nbytes + out.nbytes,
            lambda: sample(out),
            golden.quant_all_reduce([codes], [scales]),
        ),
        one_pass(
            "reduce",
            functools.partial(codec.reduce, wire, packets, out[0], width),
            packets.nbytes + out[0].nbytes,
            lambda: sample(out[0]),
            golden.quant_all_reduce(list(codes), list(scales)),
        ),
        one_pass(
            "reduce and quantise",
            functools.partial(
                codec.reduce_and_quantize, wire, x[0], packets, target, width, skip=0
            ),
            x[0].nbytes + packets.nbytes,
            lambda: sample_packets(target),
            packed(own_sum),
        ),
    ]


def _use_device_time(passes: list[Implementation]) -> None:
    for item in passes:
        item.timing = item.timing and (item.timing.on_device or item.timing)


def run(runner: Runner, counts: list[int], formats: list[str]) -> None:
    device = runner.device
    purpose = f"a size of {kib_or_mib(max(counts))}"
    require_memory(8 * max(counts), purpose, device.device, advice="lower --sizes_kib")
    try:
        kernel = codec.cpu_kernel() if device.is_cpu else "triton"
    except ValueError as error:
        raise UsageError(error) from None
    settings = {"kernel": kernel, "threads": torch.get_num_threads() if device.is_cpu else None}
    for count in counts:
        generator = torch.Generator(device.device).manual_seed(0)
        width = math.ceil(count // _RANKS / BLOCK) * BLOCK
        x = torch.empty(_RANKS, width, dtype=torch.bfloat16, device=device.device)
        x.normal_(generator=generator)
        probes = ceilings.copy(device)
        for format in formats:
            case = {"mode": "kernels", "size_kib": count // 512, "quant_mode": format}
            passes = _passes(format, x, settings)
            runner.run(case, passes, probes=probes, label=format, annotate=_use_device_time)
    print(f"{kernel} kernels on {device.describe()['device_name'] or 'the CPU'}, {_RANKS} packets")
    copy = column(lambda record: record["ceilings"][COPY], "{:.1f}")
    names = {**SIZE, "format": column("quant_mode"), "pass": column("pass")}
    figures = {"time": tables.duration("median_us"), **tables.BANDWIDTH, "copy GB/s": copy}
    print(tables.table(runner.records, names, figures))
    runner.finish()
