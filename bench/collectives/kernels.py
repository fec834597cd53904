"""The fused passes alone, as one of eight ranks runs them, against a plain copy."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moekit._cli import UsageError, WrongResult
from moekit.bench.collectives.cost_model import kib_or_mib
from moekit.bench.harness import ceilings, display, machine
from moekit.bench.harness.devices import Device
from moekit.bench.harness.records import Recorder
from moekit.bench.harness.timing import Contender, Schedule, measure
from moekit.golden import quant_all_reduce as golden
from moekit.golden.arrays import Array, to_numpy
from moekit.golden.compare import EXACT, compare
from moekit.kernels.collectives import codec
from moekit.kernels.collectives.wire_formats import (
    BLOCK,
    FORMATS,
    SCALE_BYTES,
    new_packets,
    round_up,
)

_RANKS = 8
# Blocks are independent, and this many of each row, from the first to the last, are checked.
_CHECKED_BLOCKS = 64


class _Pass(NamedTuple):
    call: Callable[[], None]
    nbytes: int
    sample: Callable[[], Array]
    expected: Array


def _passes(format: str, x: Tensor) -> dict[str, _Pass]:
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

    codes, scales = golden.quantize(sample(x), format)
    restored = golden.dequantize(codes, scales)
    own_sum = functools.reduce(np.add, restored[1:], sample(x[:1]).astype(np.float32))
    return {
        "quantise": _Pass(
            functools.partial(codec.quantize, wire, x, packets, width),
            x.nbytes + packets.nbytes,
            lambda: sample_packets(packets),
            packed(sample(x)),
        ),
        "dequantise": _Pass(
            functools.partial(codec.dequantize, wire, packets, out, width),
            packets.nbytes + out.nbytes,
            lambda: sample(out),
            golden.quant_all_reduce([codes], [scales]),
        ),
        "reduce": _Pass(
            functools.partial(codec.reduce, wire, packets, out[0], width),
            packets.nbytes + out[0].nbytes,
            lambda: sample(out[0]),
            golden.quant_all_reduce(list(codes), list(scales)),
        ),
        "reduce and quantise": _Pass(
            functools.partial(
                codec.reduce_and_quantize, wire, x[0], packets, target, width, skip=0
            ),
            x[0].nbytes + packets.nbytes,
            lambda: sample_packets(target),
            packed(own_sum),
        ),
    }


def run(
    device: Device, recorder: Recorder, schedule: Schedule, counts: list[int], formats: list[str]
) -> None:
    if device.is_cpu and max(counts) * 8 > machine.available_memory_bytes():
        raise UsageError(f"{kib_or_mib(max(counts))} does not fit in memory; lower --sizes_kib")
    try:
        kernel = codec.cpu_kernel() if device.is_cpu else "triton"
    except ValueError as error:
        raise UsageError(error) from None
    settings = {"kernel": kernel, "threads": torch.get_num_threads() if device.is_cpu else None}
    schedule = dataclasses.replace(schedule, cold_cache=True)
    rows = []
    for count in counts:
        generator = torch.Generator(device.device).manual_seed(0)
        x = torch.empty(
            _RANKS, round_up(count // _RANKS, BLOCK), dtype=torch.bfloat16, device=device.device
        )
        x.normal_(generator=generator)
        probes = ceilings.contenders(ceilings.copy(device))
        for format in formats:
            passes = _passes(format, x)
            case = {"mode": "kernels", "size_kib": count // 512, "quant_mode": format}
            for name, step in passes.items():
                step.call()
                if not (verdict := compare(step.sample(), step.expected, EXACT)):
                    recorder.add(
                        case=case | {"pass": name},
                        implementation="moekit",
                        status="wrong",
                        reason=str(verdict),
                    )
                    raise WrongResult(f"{name} in {format}: {verdict}")
            contenders = {name: _contender(step, device) for name, step in passes.items()}
            timings = measure(contenders | probes, schedule, device=device, label=format)
            limits = ceilings.rates(timings)
            for name, step in passes.items():
                timing = timings[name].on_device or timings[name]
                recorder.add(
                    case=case | {"pass": name},
                    implementation="moekit",
                    settings=settings,
                    timing=timing,
                    nbytes=step.nbytes,
                    error=0.0,
                    ceilings=limits,
                )
                rate, copy = step.nbytes / timing.median / 1e9, limits[ceilings.COPY]
                cells = display.duration(timing.median), f"{rate:.1f}", f"{copy:.1f}"
                rows.append([kib_or_mib(count), format, name, *cells, display.percent(rate / copy)])
    print(f"{kernel} kernels on {device.describe()['device_name'] or 'the CPU'}, {_RANKS} packets")
    header = ["size", "format", "pass", "time", "GB/s", "copy GB/s", "of copy"]
    print(display.table(header, rows, left=3))


def _contender(step: _Pass, device: Device) -> Contender:
    # A replay leaves out Python's launch time, which the all-reduce hides behind transfers.
    return Contender(step.call, cuda_graph=not device.is_cpu)
