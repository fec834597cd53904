"""The tables of weight formats, activations and dtypes, read from the files that C++ includes.

A row's `code` is its number in native code. Importing this does not import torch.
"""

import csv
import math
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
    limit: float  # Of the up projection. As for the last three, 0 means none.
    up_offset: float
    gate_limit: float = 0.0
    gate_cap: float = 0.0
    up_cap: float = 0.0

    @property
    def custom(self) -> tuple[float, ...]:
        """The values of `CUSTOM_FIELDS`."""
        limits = self.gate_limit or math.inf, self.limit or math.inf
        return self.scale, *limits, self.up_offset, self.gate_cap, self.up_cap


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
# It has no row, since the CPU has no kernel for it: see fp8.py.
FP8 = "fp8"
DENSE_FORMATS = ("int8", "int4")
ACTIVATIONS = {
    name: Activation(code, curve, *map(float, (scale, cubic, limit, up_offset, limit)))
    for code, (name, curve, scale, cubic, limit, up_offset) in _rows("activations")
}
UNGATED = "relu2"
CUSTOM_FIELDS = ("scale", "gate_limit", "up_limit", "up_offset", "gate_cap", "up_cap")  # CustomSilu
_SETTINGS = ("scale", "limit", "gate_limit", "up_offset", "gate_cap", "up_cap")
_CUSTOM_CODE, _UNGATED_CODE = len(ACTIVATIONS), len(ACTIVATIONS) + 1


def find_activation(name: str) -> Activation:
    """Takes the name of a row, "relu2", or SiLU with settings, as in "silu(limit=10)"."""
    if isinstance(name, str) and name in ACTIVATIONS:
        return ACTIVATIONS[name]
    if name == UNGATED:
        return Activation(_UNGATED_CODE, "", 1.0, 0.0, 0.0, 0.0)
    if not (isinstance(name, str) and name.startswith("silu(") and name.endswith(")")):
        names = ", ".join([*ACTIVATIONS, UNGATED])
        raise ValueError(f"activation must be one of {names} or silu(SETTING=NUMBER), got {name!r}")
    given: dict[str, float] = {}
    for setting in name[len("silu(") : -1].split(","):
        key, _, text = setting.partition("=")
        if (key := key.strip()) not in _SETTINGS or key in given:
            raise ValueError(f"activation {name!r} may set each of {', '.join(_SETTINGS)} once")
        try:
            given[key] = float(text)
        except ValueError:
            given[key] = math.nan
        # The kernels hold these, and a cap's reciprocal, as float32.
        if not (lowest := -1e30 if key == "up_offset" else 1e-30) <= given[key] <= 1e30:
            raise ValueError(f"activation {name!r}: {key} must be a number from {lowest} to 1e30")
    limit = given.get("limit", 0.0)
    return Activation(
        *(_CUSTOM_CODE, "kSigmoid", given.get("scale", 1.0), 0.0, limit),
        *(given.get("up_offset", 0.0), given.get("gate_limit", limit)),
        *(given.get("gate_cap", 0.0), given.get("up_cap", 0.0)),
    )


def layer_formats(format: str) -> tuple[str, str]:
    """The format of gate and up, and that of down. A layer with two is named "FIRST+SECOND"."""
    first, plus, second = format.partition("+")
    return first, second if plus else first


def __getattr__(name: str) -> Any:
    if name != "DTYPE_CODES":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import torch

    return {getattr(torch, dtype): code for code, (dtype, _) in _rows("dtypes")}
