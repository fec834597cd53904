"""The packed dense layers of a packed model, which version 2 added.

A weight NAME is stored in the dense files as the uint8 tensor `NAME.packed`, which holds its strips
(formats/layout.h). NAME itself is there too only if the model also needs it exact, as it does a
tied embedding. The manifest describes them:

"packed_dense": {"format": "int4", "calibrated": false, "weights": {NAME: {"scheme", "shape"}}}
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch

from moekit.kernels.base.cpu import CpuPool
from moekit.kernels.checkpoints._stored import CheckpointError, tensor_error
from moekit.kernels.checkpoints._weights import Weight
from moekit.kernels.cpu_matmul import PackedMatrix
from moekit.kernels.formats import DENSE_FORMATS, WEIGHT_FORMATS

_SUFFIX = ".packed"
_FORMAT_OF_SCHEME = {WEIGHT_FORMATS[format].scheme: format for format in DENSE_FORMATS}


@dataclasses.dataclass(frozen=True)
class PackedWeight(Weight):
    format: str
    sides: tuple[int, int]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sides

    def open(self, pool: CpuPool | None) -> PackedMatrix:
        data = self.values.read()
        try:
            return PackedMatrix.from_bytes(data, self.format, self.sides, pool=pool)
        except (TypeError, ValueError) as error:
            raise self.values.error(f"is damaged: {error}") from None

    def read(self) -> torch.Tensor:
        return self.open(None).dequantize()


@dataclasses.dataclass(frozen=True)
class PackedDense:
    """`format` is the one that was asked for, or None if the dense layers are exact."""

    format: str | None = None
    calibrated: bool = False
    weights: Mapping[str, PackedWeight] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, manifest: Mapping[str, Any], dense: dict[str, Weight]) -> Self:
        """Also puts each packed weight into `dense`, under its own name, unless it is there."""
        match manifest.get("packed_dense"):
            case None:
                return cls()
            case {"format": format, "calibrated": bool(calibrated), "weights": dict(entries)} if (
                format in DENSE_FORMATS
            ):
                weights = {name: _weight(path, name, e, dense) for name, e in entries.items()}
                return cls(format, calibrated, weights)
        raise CheckpointError(f"{path} is damaged: packed_dense does not describe packed layers")


def _weight(path: Path, name: str, entry: Any, dense: dict[str, Weight]) -> PackedWeight:
    match entry:
        case {"scheme": str(scheme), "shape": [int(rows), int(columns)]}:
            if scheme not in _FORMAT_OF_SCHEME:
                raise tensor_error(path, name, f"has the unknown scheme {scheme!r}: upgrade moekit")
            if name + _SUFFIX not in dense:
                raise tensor_error(path, name + _SUFFIX, "is missing")
            values = dense.pop(name + _SUFFIX).values
            weight = PackedWeight(values, _FORMAT_OF_SCHEME[scheme], (rows, columns))
            weight.expect_shape(dense.setdefault(name, weight).shape)
            return weight
    raise tensor_error(path, name, f"has a damaged entry: {entry}")


class PackedDenseWriter:
    """Turns matrices into tensors for the dense files, and gathers their part of the manifest."""

    def __init__(self, format: str, calibrated: bool) -> None:
        self.format = format
        self._weights: dict[str, Any] = {}
        entry = {"format": format, "calibrated": calibrated, "weights": self._weights}
        self.manifest = {"packed_dense": entry}

    def tensor(self, name: str, matrix: PackedMatrix) -> tuple[str, torch.Tensor]:
        scheme = WEIGHT_FORMATS[matrix.format].scheme
        self._weights[name] = {"scheme": scheme, "shape": [*matrix.shape]}
        return name + _SUFFIX, matrix.to_bytes()
