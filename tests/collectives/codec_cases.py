"""One body of codec tests, which the CPU kernels, Triton's interpreter and the GPU all run."""

import numpy as np
import pytest
import torch

from moekit.golden import collectives as golden
from moekit.golden.arrays import to_numpy
from moekit.golden.collectives.reference import round_to
from moekit.golden.compare import EXACT, assert_close
from moekit.golden.loader import to_torch
from moekit.kernels.collectives import codec
from moekit.kernels.collectives.wire_formats import (
    DENSE_TYPES,
    FORMATS,
    OPS,
    packet_bytes,
    round_up,
)

GUARD = 0xA5
# Rows, width and missing values: on, below and above the edges of a block and of a GPU tile.
SHAPES = [(1, 1, 0), (1, 127, 0), (3, 129, 0), (5, 96, 0), (4, 4096, 0), (4, 2176, 2177 + 5)]


def gaussian(count, seed, dtype=torch.float32):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed)).to(dtype)


def hard_values():
    """Every float16, in order and shuffled, and groups at float32's limits."""
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    finite = halves[halves.isfinite()]
    shuffled = finite[torch.randperm(len(finite), generator=torch.Generator().manual_seed(0))]
    groups = gaussian(9 * 128, 1).view(9, 128)
    groups[0] = 0
    groups[1] *= 1e-41
    groups[2] *= 1e-36
    groups[3, 5], groups[4, 77], groups[5, 127] = 1e30, torch.nan, -torch.inf
    groups[6, 0] = torch.finfo(torch.float32).min
    groups[7] = torch.arange(128) - 0.5  # Ties, since the next line makes the scale 1.
    groups[7, 0] = 127
    return torch.cat([halves[::3][: 128 * 170], shuffled[:8192], groups.view(-1)])


def padded(x, rows, width):
    values = np.zeros(rows * width, np.float32)
    values[: x.numel()] = to_numpy(x.float())
    return np.pad(values.reshape(rows, width), [(0, 0), (0, round_up(width, 128) - width)])


def pack(codes, scales):
    raw = np.concatenate([codes.view(np.uint8), scales.view(np.uint8)], axis=1)
    padding = [(0, 0), (0, packet_bytes(codes.shape[1]) - raw.shape[1])]
    return torch.from_numpy(np.pad(raw, padding, constant_values=GUARD))


def assert_packets(packets, codes, scales):
    raw, width = packets.cpu().numpy(), codes.shape[1]
    end = width + width // 32
    assert_close(raw[:, :width].copy().view(codes.dtype), codes, EXACT, name="codes")
    assert_close(raw[:, width:end].copy().view(scales.dtype), scales, EXACT, name="scales")
    assert (raw[:, end:] == GUARD).all()


class Guarded:
    """A tensor with sentinels on both sides."""

    def __init__(self, shape, dtype, device):
        nbytes = int(np.prod(shape)) * dtype.itemsize
        self._raw = torch.full((nbytes + 512,), GUARD, dtype=torch.uint8, device=device)
        self.tensor = self._raw[256:-256].view(dtype).view(shape)

    def checked(self):
        assert (self._raw[:256] == GUARD).all() and (self._raw[-256:] == GUARD).all()
        return self.tensor


def check_round_trip(device, format, x, rows, width):
    codes, scales = golden.quantize(padded(x, rows, width), format)
    packets = Guarded((rows, packet_bytes(width)), torch.uint8, device)
    codec.quantize(FORMATS[format], x.to(device), packets.tensor, width)
    assert_packets(packets.checked(), codes, scales)

    out = Guarded(x.shape, x.dtype, device)
    codec.dequantize(FORMATS[format], packets.tensor, out.tensor, width, factor=0.3)
    expected = golden.dequantize(codes, scales)[:, :width].reshape(-1)[: x.numel()]
    assert_close(out.checked(), round_to(expected * np.float32(0.3), x.dtype), EXACT)


class CodecCases:
    """A subclass supplies the fixture `device`."""

    @pytest.mark.parametrize(("rows", "width", "missing"), SHAPES)
    @pytest.mark.parametrize(
        ("format", "dtype"),
        [("int8", torch.bfloat16), ("fp8", torch.float16), ("mxfp8", torch.float32)],
    )
    def test_round_trip_at_every_edge(self, device, format, dtype, rows, width, missing):
        check_round_trip(device, format, gaussian(rows * width - missing, 2, dtype), rows, width)

    @pytest.mark.parametrize("format", FORMATS)
    def test_round_trip_of_hard_values(self, device, format):
        x = hard_values()
        check_round_trip(device, format, x, 1, len(x))

    @pytest.mark.parametrize("op", OPS)
    @pytest.mark.parametrize("format", FORMATS)
    def test_reduce_takes_any_code_and_scale(self, device, format, op):
        rng = np.random.RandomState(3)
        codes, scales = golden.quantize(np.zeros((3, 4224), np.float32), format)
        codes = rng.randint(0, 256, codes.shape, np.uint8).view(codes.dtype)
        codes.view(np.uint8)[:, :512] &= 0x80  # Zeros of both signs, in the float formats.
        if FORMATS[format].mx:
            scales = rng.randint(100, 140, scales.shape, np.uint8).view(scales.dtype)
            scales.view(np.uint8)[:, -3:] = [0, 254, 255]
        else:
            scales = rng.standard_normal(scales.shape).astype(np.float32)
            scales[:, -3:] = [1e-42, 3e38, np.nan]
        dtype = DENSE_TYPES[(OPS.index(op) + list(FORMATS).index(format)) % 3]
        out = Guarded((4200,), dtype, device)
        codec.reduce(FORMATS[format], pack(codes, scales).to(device), out.tensor, 4224, op=op)
        expected = golden.quant_all_reduce(codes, scales, op, dtype)
        assert_close(out.checked(), expected[:4200], EXACT)

    @pytest.mark.parametrize("format", ["int8", "mxfp8"])
    def test_residual_is_added_and_replaced_in_all_rows_but_one(self, device, format):
        rows, width, skip = 3, 4224, 1
        x, before = gaussian(rows * width - 9, 4, torch.bfloat16), gaussian(rows * width - 9, 5)
        x[7] = torch.inf
        residual = Guarded(x.shape, torch.float32, device)
        residual.tensor.copy_(before)
        packets = Guarded((rows, packet_bytes(width)), torch.uint8, device).tensor
        codec.quantize(
            FORMATS[format], x.to(device), packets, width, residual=residual.tensor, skip=skip
        )
        values = padded(x + before, rows, width)
        codes, scales = golden.quantize(values, format)
        assert_packets(packets[::2], codes[::2], scales[::2])
        assert (packets[skip] == GUARD).all()
        lost = np.nan_to_num(values - golden.dequantize(codes, scales))
        lost[skip] = padded(before, rows, width)[skip]
        assert_close(residual.checked(), lost.reshape(-1)[: len(x)], EXACT)

    @pytest.mark.parametrize(("skip", "count"), [(0, 2304), (2, 2300), (3, 0)])
    @pytest.mark.parametrize("format", ["int8", "mxfp8"])
    def test_reduce_and_quantize(self, device, format, skip, count):
        width = 2304
        others = gaussian(4 * width, 6).view(4, width)
        others[:, count:] = 0
        codes, scales = golden.quantize(others, format)
        x, residual = gaussian(count, 7, torch.bfloat16), gaussian(count, 8)
        total = padded(x + residual, 1, width)
        for row in sorted({0, 1, 2, 3} - {skip}):
            total = total + golden.dequantize(codes[row], scales[row])
        target = Guarded((1, packet_bytes(width)), torch.uint8, device)
        x, residual, packets = (t.to(device) for t in (x, residual, pack(codes, scales)))
        codec.reduce_and_quantize(
            FORMATS[format], x, packets, target.tensor, width, skip=skip, residual=residual
        )
        expected = golden.quantize(total, format)
        assert_packets(target.checked(), *expected)
        lost = to_torch(total - golden.dequantize(*expected))[0, :count]
        assert_close(residual, lost, EXACT)
