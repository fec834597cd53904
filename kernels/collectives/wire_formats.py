"""The wire formats. codec.h draws a packet, and has the same numbers for codes, types and ops."""

from typing import NamedTuple

import torch

from moekit.kernels.base.torch.checks import check_choice

BLOCK = 128
SCALE_BYTES = 4
# Packets start on multiples of this, so that GPU threads can load 16 codes at once.
_ALIGNMENT = 16

CODES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)
DENSE_TYPES = (torch.float32, torch.float16, torch.bfloat16)
OPS = ("sum", "max", "min")


class Format(NamedTuple):
    code: torch.dtype
    mx: bool

    @property
    def group(self) -> int:
        return 32 if self.mx else BLOCK


FORMATS = {
    "int8": Format(torch.int8, mx=False),
    "fp8": Format(torch.float8_e4m3fn, mx=False),
    "fp8_e5m2": Format(torch.float8_e5m2, mx=False),
    "mxfp8": Format(torch.float8_e4m3fn, mx=True),
    "mxfp8_e5m2": Format(torch.float8_e5m2, mx=True),
}


def find_format(name: str) -> Format:
    check_choice("format", name, FORMATS)
    return FORMATS[name]


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def packet_bytes(width: int) -> int:
    return round_up(ceil_div(width, BLOCK) * (BLOCK + SCALE_BYTES), _ALIGNMENT)


def new_packets(rows: int, width: int, device: torch.device) -> torch.Tensor:
    return torch.empty((rows, packet_bytes(width)), dtype=torch.uint8, device=device)
