"""Loads kernels from the user's copy of vLLM, without importing the package.

Importing vLLM needs all of its dependencies and the one version of torch that it pins. Its kernels
need neither, so an unpacked wheel is enough.
"""

import ast
import functools
import importlib.util
import re
import sys
import types
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from moekit.bench.harness.runner import Unavailable

HELP = "The vllm folder of an unpacked wheel, for the peers in it. By default the installed one."


def find(given: str | None) -> Path | None:
    """The package's folder: the one that is given, or else the installed one."""
    if given:
        return Path(given).expanduser()
    spec = importlib.util.find_spec("vllm")
    return Path(spec.origin).parent if spec and spec.origin else None


def file(package: Path | None, name: str) -> Path:
    if package is None:
        raise Unavailable("vLLM is not installed: pass --vllm=FOLDER")
    if not (path := package / name).exists():
        raise Unavailable(f"{package} has no {name}")
    return path


def version(package: Path | None) -> str | None:
    found = re.search(r"__version__ = .*'(.+)'", file(package, "_version.py").read_text())
    return f"vllm {found[1]}" if found else None


def load_library(package: Path | None, name: str) -> None:
    torch.ops.load_library(str(file(package, name)))


def definitions(package: Path | None, name: str, wanted: Collection[str], **given: Any) -> Any:
    """A module with only the `wanted` functions and classes of a file, and `given` as its imports.

    They keep their file name and line numbers, from which Triton reads a kernel's source.
    """
    path = file(package, name)
    tree = ast.parse(path.read_text())
    found = {n.name: n for n in tree.body if isinstance(n, ast.FunctionDef | ast.ClassDef)}
    if missing := [item for item in wanted if item not in found]:
        raise Unavailable(f"{path} does not define {missing[0]}")
    tree.body = [node for item, node in found.items() if item in wanted]
    module = types.ModuleType(f"_vllm_{path.stem}")
    vars(module).update(given, functools=functools, torch=torch, Any=Any)
    sys.modules[module.__name__] = module  # A dataclass looks its module up there.
    exec(compile(tree, path, "exec"), vars(module))
    return module


def module(package: Path | None, name: str) -> Any:
    """Imports a file that needs nothing else of vLLM. A subpackage is named by its __init__.py."""
    path = file(package, name)
    key = f"_vllm_{path.parent.name}_{path.stem}"
    spec = importlib.util.spec_from_file_location(key, path)
    assert spec and spec.loader
    sys.modules[key] = loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded
