"""Finds the op families. Each sub-package of `moekit.golden` is one, and exports `CASES`."""

import importlib
import importlib.util
import pkgutil
from types import ModuleType

import moekit.golden
from moekit.golden.case import Case

# A family has its op's name, but for these two. A folder of the family's name is only an alias.
_FAMILY_OF_OP = {"collectives": "quant_all_reduce", "cpu_moe": "expert_layer"}


def families() -> list[str]:
    folders = (m.name for m in pkgutil.iter_modules(moekit.golden.__path__) if m.ispkg)
    return sorted({_FAMILY_OF_OP.get(folder, folder) for folder in folders})


def cases(family: str) -> dict[str, Case]:
    """Returns a family's cases by name, in the order of its table."""
    table = importlib.import_module(_package(family)).CASES
    by_name = {case.name: case for case in table}
    if len(by_name) != len(table):
        raise ValueError(f"{family} has two cases of one name")
    return by_name


def find_case(family: str, name: str) -> Case:
    by_name = cases(family)
    if name not in by_name:
        raise ValueError(f"{family} has no case {name!r}; it has {', '.join(by_name)}")
    return by_name[name]


def command(family: str) -> ModuleType | None:
    """Imports a family's `command` module, which defines its flags, if it has one."""
    name = f"{_package(family)}.command"
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def _package(family: str) -> str:
    if family not in families():
        raise ValueError(f"unknown family {family!r}; choose from {', '.join(families())}")
    op = next((op for op, name in _FAMILY_OF_OP.items() if name == family), family)
    return f"moekit.golden.{op}"
