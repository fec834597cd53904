"""What a golden case is, and the random numbers that cases draw."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from moekit.golden.arrays import Array

# A case's or tensor's name becomes a file name.
_NAME = re.compile(r"\w[\w.+-]*")


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not a valid name: use letters, digits and _ . + -")


@dataclasses.dataclass(frozen=True)
class Case:
    """A named, seeded set of tensors: `build(rng, **params)` returns them by file stem.

    `params` must be plain JSON values, because the manifest records them.
    """

    name: str
    seed: int
    build: Callable[..., Mapping[str, Array]]
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    summary: str = ""

    def __post_init__(self) -> None:
        check_name(self.name)
        if not 0 <= self.seed < 2**32:
            raise ValueError(f"seed must be from 0 to {2**32 - 1}, got {self.seed}")

    def tensors(self) -> Mapping[str, Array]:
        # NumPy promises that RandomState's streams never change. Generator's may.
        return self.build(np.random.RandomState(self.seed), **self.params)


def reproducible(values: Array) -> Array:
    """Rounds a float64 result to float32 for storing.

    BLAS libraries and vectorised `exp` differ between machines in the last bits of a float64. Only
    a value within that distance of a float32 tie, about one in 1e8, carries the difference over.
    """
    return values.astype(np.float32)
