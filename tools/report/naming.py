"""Short names for cases and results."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from moekit.tools.report.grouping import by_mode, group, varying
from moekit.tools.report.result import Result

# A named shape implies these.
SHAPE_KEYS = {"num_experts": "E", "top_k": "K", "hidden_size": "H", "intermediate_size": "I"}


def describe(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())


def short_case(case: Mapping[str, Any], keys: Collection[str]) -> str:
    named = case.get("shape") not in (None, "custom")
    return ", ".join(
        _word(SHAPE_KEYS.get(key, key), value)
        for key, value in case.items()
        if key in keys and value is not None and not (named and key in SHAPE_KEYS)
    )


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
                    key if key in switches else _word(key, value)
                    for key, value in result.settings.items()
                    if key in keys and (value or key not in switches)
                ]
                names[result] = " ".join([implementation, *words])
    return names


def _word(key: str, value: Any) -> str:
    """A name such as "int8" explains itself. A number does not."""
    return value if isinstance(value, str) else f"{key}={value}"
