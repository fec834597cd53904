"""A record whose fields have been checked, and what follows from them."""

import dataclasses
import json
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar, get_args

from moekit.bench.harness import schema
from moekit.bench.harness.schema import Record

Key = TypeVar("Key", bound=Hashable)

# Far beyond any measurement, and small enough that products and ratios stay finite.
_LARGEST = 1e30


class BadRecord(Exception):
    """The message names the key at fault."""


def number(record: Mapping[str, Any], key: str, *, required: bool = False) -> float | None:
    """A required number must be above 0. Any other may be 0 or missing."""
    value = record.get(key)
    if value is None and not required:
        return None
    if type(value) in (int, float) and (
        1 / _LARGEST < value < _LARGEST or (value == 0 and not required)  # type: ignore[operator]
    ):
        return float(value)  # type: ignore[arg-type]
    bound = "above 0" if required else "of 0 or more"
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


def describe(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())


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
            return (number(record, key, required=True) or 0) / 1e6

        ceilings = mapping(record, "ceilings")
        return cls(
            record=record,
            benchmark=_name(record, "benchmark"),
            implementation=_name(record, "implementation"),
            case=mapping(record, "case"),
            settings=mapping(record, "settings"),
            status=status,
            unix_time=number(record, "unix_time") or 0.0,
            seconds=seconds("median_us"),
            device_seconds=seconds("device_median_us"),
            noise=number(record, "noise"),
            spread=number(record, "spread"),
            nbytes=number(record, "bytes"),
            operations=number(record, "operations"),
            error=number(record, "error"),
            # Rounding can leave the KL of equal models just below zero.
            kl=kl if isinstance(kl := record.get("kl"), float) and 0 < kl < _LARGEST else None,
            ceilings={name: rate for name in ceilings if (rate := number(ceilings, name))},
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


def group(results: Iterable[Result], key: Callable[[Result], Key]) -> dict[Key, list[Result]]:
    groups: dict[Key, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


def latest(results: Iterable[Result]) -> list[Result]:
    """The newest result of each kind on each machine.

    A skip hides nothing that was measured, and a wrong variant stays beside its run's right one.
    """
    kept: list[Result] = []
    for repeats in group(results, lambda result: (result.identity, result.hardware)).values():
        ran = [result for result in repeats if result.status != "skipped"] or repeats
        *older, newest = sorted(ran, key=lambda result: result.unix_time)
        run = newest.record.get("run_id")
        same_run = [result for result in older if run and result.record.get("run_id") == run]
        kept += {result.status: result for result in [*same_run, newest]}.values()
    return kept


def varying(mappings: Iterable[Mapping[str, Any]]) -> list[str]:
    """The keys whose values are not the same in all."""
    mappings = list(mappings)
    keys = dict.fromkeys(key for values in mappings for key in values)
    return [key for key in keys if any(m.get(key) != mappings[0].get(key) for m in mappings)]


def by_mode(results: Iterable[Result]) -> list[list[Result]]:
    """A benchmark's modes describe their cases with different keys."""
    return list(group(results, lambda result: frozenset(result.case)).values())


def labels(results: Iterable[Result]) -> dict[Result, str]:
    """Names each result by its implementation, and by the settings in which that one's differ."""
    names = {}
    for mode in by_mode(results):
        for implementation, own in group(mode, lambda result: result.implementation).items():
            settings = [result.settings for result in own if result.status != "skipped"]
            keys = varying(settings)
            switches = [key for key in keys if any(other.get(key) is True for other in settings)]
            for result in own:
                words = [
                    key
                    if key in switches
                    else value
                    if isinstance(value, str)
                    else f"{key}={value}"
                    for key, value in result.settings.items()
                    if key in keys and (value or key not in switches)
                ]
                names[result] = " ".join([implementation, *words])
    return names
