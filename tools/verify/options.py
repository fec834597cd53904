"""What to verify, and how."""

import dataclasses
import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import moekit

VARIANTS = ("signed", "negative", "small", "large", "nudged")
DTYPES = ("float32", "float16", "bfloat16", "float64")
_SHORT_DTYPES = dict(zip(("fp32", "fp16", "bf16", "fp64"), DTYPES, strict=True))
_MINIMUM = {"run_times": 0, "warmup_times": 0, "seeds": 1, "seed": 0}
_SEED_LIMIT = 2**31


class BadUsage(ValueError):
    """An argument makes no sense, or not on this machine."""


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword arguments of `verify` that apply to each pair."""

    device: str = "auto"
    dtype: Any = None
    set: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    seed: int = 0
    seeds: int = 3
    variants: Sequence[str] = VARIANTS
    vary_parameters: bool = True
    backward: bool = False
    allow_tf32: bool = False
    row_tolerance: float | None = None
    element_tolerance: float | None = None
    run_times: int = 50
    warmup_times: int = 5
    cold_cache: bool = True
    compile: bool = False
    timeout: float = 300.0
    train_mode: bool = False

    def checked(self) -> "Options":
        """Returns the options in their one spelling, or raises BadUsage."""
        for name, minimum in _MINIMUM.items():
            value = getattr(self, name)
            if not isinstance(value, int) or value < minimum:
                raise BadUsage(f"{name} must be an integer from {minimum} up, got {value!r}")
        if self.seed >= _SEED_LIMIT:
            raise BadUsage(f"seed must be below {_SEED_LIMIT}, got {self.seed}")
        if not self.timeout > 0:
            raise BadUsage(f"timeout must be above 0 seconds, got {self.timeout}")
        if self.row_tolerance is not None and not 0 <= self.row_tolerance < 1:
            raise BadUsage(
                "row_tolerance must be at least 0 and below 1, at which an all-zero output "
                f"would pass; got {self.row_tolerance}"
            )
        if self.element_tolerance is not None and not 0 <= self.element_tolerance < math.inf:
            raise BadUsage(f"element_tolerance must be at least 0, got {self.element_tolerance}")
        variants = [self.variants] if isinstance(self.variants, str) else self.variants
        for variant in variants:
            if variant not in VARIANTS:
                raise BadUsage(f"variants takes any of {', '.join(VARIANTS)}; got {variant!r}")
        if not re.fullmatch(r"[a-z]+(:[0-9]+)?", str(self.device)):
            raise BadUsage(f"device must be like cpu, cuda, cuda:1 or npu, got {self.device!r}")
        return dataclasses.replace(
            self,
            device=str(self.device),
            dtype=_dtype_name(self.dtype),
            set=dict(sorted(self.set.items())),
            variants=tuple(name for name in VARIANTS if name in variants),
        )


def _dtype_name(dtype: Any) -> str | None:
    if dtype is None:
        return None
    name = str(dtype).removeprefix("torch.")
    name = _SHORT_DTYPES.get(name, name)
    if name not in DTYPES:
        raise BadUsage(f"dtype must be one of {', '.join(DTYPES)}, got {dtype!r}")
    return name


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    reference: Path
    candidate: Path
    options: Options
    device_id: int = 0
    output: Path | None = None
    trace: Path | None = None

    def fingerprint(self) -> str:
        """Changes with anything that could change the result, bar the modules the files import."""
        parts = [self.reference.read_bytes(), self.candidate.read_bytes()]
        parts.append(repr((moekit.__version__, self.name, self.options)).encode())
        return hashlib.sha256(b"".join(hashlib.sha256(p).digest() for p in parts)).hexdigest()
