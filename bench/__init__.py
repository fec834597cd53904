"""Benchmarks, and the harness that they share."""

import importlib
from collections.abc import Callable
from typing import Any


def lazy_main(package: str) -> Callable[[str], Any]:
    """A package's `__getattr__` that imports `main` on first use, since that defines its flags."""

    def find(name: str) -> Any:
        if name != "main":
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.__main__").main

    return find
