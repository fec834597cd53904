"""A record whose fields have been checked, and what follows from them."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, get_args

from moekit.bench.harness import schema
from moekit.bench.harness.schema import Record

# Far beyond any measurement, and small enough that products and ratios stay finite.
_LARGEST = 1e30


class BadRecord(Exception):
    """The message names the key at fault."""


def positive(record: Mapping[str, Any], key: str) -> float:
    return _in_range(key, record.get(key), "above 0")


def _optional(record: Mapping[str, Any], key: str) -> float | None:
    value = record.get(key)
    if value is None:
        return None
    return 0.0 if value == 0 and value is not False else _in_range(key, value, "of 0 or more")


def _in_range(key: str, value: Any, bound: str) -> float:
    if type(value) in (int, float) and 1 / _LARGEST < value < _LARGEST:
        return float(value)
    raise BadRecord(f"{key} must be a number {bound}, not {json.dumps(value)[:40]}")


def mapping(record: Record, key: str) -> dict[str, Any]:
    value = record.get(key) or {}
    if not isinstance(value, dict):
        raise BadRecord(f"{key} must be an object")
    return value


def _name(record: Record, key: str) -> str:
    value = record.get(key)
    if not isinstance(value, str) or not value:
        raise BadRecord(f"{key} must be a name")
    return value


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    record: Record
    benchmark: str
    implementation: str
    case: dict[str, Any]
    settings: dict[str, Any]
    status: str
    unix_time: float
    seconds: float | None
    device_seconds: float | None
    noise: float | None
    spread: float | None
    nbytes: float | None
    operations: float | None
    error: float | None
    kl: float | None
    ceilings: dict[str, float]

    @classmethod
    def of(cls, record: Record) -> "Result":
        if record["schema_version"] != schema.SCHEMA_VERSION:
            raise BadRecord(
                f"schema_version is {json.dumps(record['schema_version'])[:40]}, "
                f"and this moekit reads {schema.SCHEMA_VERSION}"
            )
        status = record.get("status", "ok")
        if status not in get_args(schema.Status):
            raise BadRecord(f"status must be one of {', '.join(get_args(schema.Status))}")

        def seconds(key: str) -> float | None:
            if status != "ok" or record.get(key) is None:
                return None
            return positive(record, key) / 1e6

        ceilings = mapping(record, "ceilings")
        return cls(
            record=record,
            benchmark=_name(record, "benchmark"),
            implementation=_name(record, "implementation"),
            case=mapping(record, "case"),
            settings=mapping(record, "settings"),
            status=status,
            unix_time=_optional(record, "unix_time") or 0.0,
            seconds=seconds("median_us"),
            device_seconds=seconds("device_median_us"),
            noise=_optional(record, "noise"),
            spread=_optional(record, "spread"),
            nbytes=_optional(record, "bytes"),
            operations=_optional(record, "operations"),
            error=_optional(record, "error"),
            # Rounding can leave the KL of equal models just below zero.
            kl=kl if isinstance(kl := record.get("kl"), float) and 0 < kl < _LARGEST else None,
            ceilings={name: rate for name in ceilings if (rate := _optional(ceilings, name))},
        )

    @property
    def identity(self) -> str:
        """Equal for results that computed the same thing in the same way."""
        parts = [self.benchmark, self.case, self.implementation, self.settings]
        return json.dumps(parts, sort_keys=True)

    @property
    def hardware(self) -> str:
        record = self.record
        parts = [record.get("device_name"), record.get("cpu_model") or "unknown CPU"]
        if cores := record.get("cpu_core_count"):
            parts.append(f"{cores} CPUs")
        if (sockets := record.get("cpu_socket_count")) not in (None, 1):
            parts.append(f"{sockets} sockets")
        return ", ".join(str(part) for part in parts if part)

    @property
    def is_ours(self) -> bool:
        return self.implementation.startswith(schema.OURS)

    @property
    def variant(self) -> str:
        """Its name. A GPU peer's variant is a table of tile sizes instead, and has none."""
        variant = self.record.get("variant") or self.settings.get("variant") or ""
        return "" if isinstance(variant, dict) else str(variant)

    @property
    def kernel_seconds(self) -> float | None:
        """Without the launch, where that is known: the time to hold against a ceiling."""
        return self.device_seconds or self.seconds

    @property
    def bandwidth_limit(self) -> float | None:
        """In bytes a second."""
        rates = [rate for name, rate in self.ceilings.items() if schema.is_bandwidth(name)]
        return 1e9 * max(rates) if rates else None

    @property
    def peaks(self) -> dict[str, float]:
        """In operations a second."""
        return {name: 1e12 * rate for name, rate in self.ceilings.items() if schema.is_peak(name)}

    @property
    def share_of_limit(self) -> float | None:
        """The least time that the ceilings allow, over the time taken."""
        pairs = (
            (self.nbytes, self.bandwidth_limit),
            (self.operations, max(self.peaks.values(), default=None)),
        )
        floors = [work / rate for work, rate in pairs if work and rate]
        return max(floors) / self.kernel_seconds if floors and self.kernel_seconds else None
