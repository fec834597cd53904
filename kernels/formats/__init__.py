"""The tables of weight formats, activations and dtypes, read from the files that C++ includes.

A row's `code` is its number in native code. Importing this does not import torch.
"""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch

    DTYPE_CODES: dict[torch.dtype, int]


class WeightFormat(NamedTuple):
    code: int
    bits: int
    packs_floats: bool
    scheme: str


class Activation(NamedTuple):
    code: int
    curve: str  # "kSigmoid" or "kNormalCdf"
    scale: float
    cubic: float
    limit: float
    up_offset: float


def _rows(table: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's code, and its cells after the enumerator."""
    text = Path(__file__).with_name(f"{table}.def").read_text()
    return enumerate(
        csv.reader(re.findall(r"^\w+\(\w+,(.*)\)$", text, re.M), skipinitialspace=True)
    )


WEIGHT_FORMATS = {
    name: WeightFormat(code, int(bits), packs_floats == "1", scheme)
    for code, (name, bits, *_, packs_floats, scheme) in _rows("weight_formats")
}
# The formats that a user can ask for, since any float weights can be rounded to them.
FLOAT_PACKED_FORMATS = tuple(name for name, row in WEIGHT_FORMATS.items() if row.packs_floats)
DENSE_FORMATS = ("int8", "int4")
ACTIVATIONS = {
    name: Activation(code, curve, *map(float, numbers))
    for code, (name, curve, *numbers) in _rows("activations")
}


def layer_formats(format: str) -> tuple[str, str]:
    """The format of gate and up, and that of down. A layer with two is named "FIRST+SECOND"."""
    first, plus, second = format.partition("+")
    return first, second if plus else first


def __getattr__(name: str) -> Any:
    if name != "DTYPE_CODES":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import torch

    return {getattr(torch, dtype): code for code, (dtype, _) in _rows("dtypes")}
