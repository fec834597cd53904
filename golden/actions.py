"""The flags and actions that every family has. A family's `command.py` may call these."""

import dataclasses
import inspect
import json
from pathlib import Path
from typing import Any

from absl import flags

from moekit._cli import UsageError
from moekit.golden import registry, store
from moekit.golden.case import Case

OUTPUT_DIR = flags.DEFINE_string("output_dir", "golden", "Each case gets a folder in this one.")
_ALL = flags.DEFINE_bool("all", False, "Write every case of the family.")
_SEED = flags.DEFINE_integer("seed", None, "Use this seed instead of the case's own.")
_SET = flags.DEFINE_multi_string("set", [], "NAME=VALUE: change a parameter of the case.")


def list_or_write(family: str, names: list[str]) -> None:
    """What `moekit golden FAMILY [CASE...]` does unless the family has a command of its own."""
    if names or _ALL.value:
        for case in selected_cases(family, names or list(registry.cases(family))):
            write(case)
    else:
        list_cases([family], with_params=True)


def list_cases(families: list[str], *, with_params: bool = False) -> None:
    if _ALL.value or _SET.value or _SEED.value is not None:
        raise UsageError("name what to write: FAMILY CASE..., or FAMILY --all")
    for family in families:
        print(family)
        cases = registry.cases(family)
        width = max(map(len, cases), default=0)
        for case in cases.values():
            print(f"  {case.name:<{width}}  {case.summary}")
            if with_params:
                params = (f"{name}={_show(value)}" for name, value in case.params.items())
                print(f"  {'':<{width}}  seed {case.seed}:", *params)


def selected_cases(family: str, names: list[str]) -> list[Case]:
    """Finds the named cases and applies --seed and --set to them."""
    try:
        return [_customised(registry.find_case(family, name)) for name in names]
    except ValueError as error:
        raise UsageError(error) from None


def write(case: Case) -> None:
    """Writes `case` under --output_dir. A builder refuses its parameters with ValueError."""
    folder = Path(OUTPUT_DIR.value, case.name)
    try:
        _refuse_another_family(case, folder)
        store.write_case(case, folder)
    except (ValueError, MemoryError) as error:
        raise UsageError(f"{case.name}: {error}") from None
    print(folder)


def _refuse_another_family(case: Case, folder: Path) -> None:
    """Families share some case names. A manifest names no family, but its parameters show it."""
    if (earlier := store.earlier_manifest(folder)) is None:
        return
    tables = (registry.cases(family).get(case.name) for family in registry.families())
    listed = next((other for other in tables if other and other.build is case.build), case)
    if not set(listed.params) <= set(earlier.get("params", ())) <= set(_settable(case)):
        raise ValueError(f"{folder} holds a case of another family: choose another --output_dir")


def _settable(case: Case) -> dict[str, Any]:
    _, *parameters = inspect.signature(case.build).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters} | dict(case.params)


def _customised(case: Case) -> Case:
    known, params = _settable(case), dict(case.params)
    for setting in _SET.value:
        name, equals, text = setting.partition("=")
        if not equals or name not in known:
            raise ValueError(f"--set={setting}: expected NAME=VALUE with one of {', '.join(known)}")
        params[name] = _parse(name, text, like=known[name])
    seed = case.seed if _SEED.value is None else _SEED.value
    return dataclasses.replace(case, seed=seed, params=params)


def _parse(name: str, text: str, like: Any) -> Any:
    """Reads a value of the type that the parameter has now. Any but a string is written as JSON."""
    if isinstance(like, str):
        return text
    try:
        value = json.loads(text)
    except ValueError:
        raise ValueError(f"--set: {name}={text} is not a number, true, false or [list]") from None
    if isinstance(like, float) and type(value) is int:
        return float(value)
    if isinstance(like, int | float | list) and type(value) is not type(like):
        raise ValueError(f"--set: {name} takes a value like {_show(like)}, got {text}")
    return value


def _show(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
