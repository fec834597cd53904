"""Reads and runs the reference's and the candidate's files."""

import ast
import builtins
import contextlib
import fcntl
import hashlib
import os
import sys
import tempfile
import traceback
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from moekit._machine import cache_dir

_SIZES = "__moekit_sizes__"
_OWN_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.comprehension)


def parse(path: Path) -> ast.Module:
    # Given bytes, Python deals with a BOM, CRLF and a declared encoding itself.
    return ast.parse(path.read_bytes(), str(path))


def _assigned(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, _OWN_SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from _assigned(child)


def assigned_names(paths: Iterable[Path]) -> set[str] | None:
    """The files' module-level variables; None if one does not parse, which loading will report."""
    try:
        return {name for path in paths for name in _assigned(parse(path))}
    except (SyntaxError, ValueError):
        return None


def _override(tree: ast.Module, names: Iterable[str]) -> None:
    """Sets each name right after its assignment, so that the sizes derived from it follow."""
    body = []
    for statement in tree.body:
        body.append(statement)
        for name in set(_assigned(statement)).intersection(names):
            assignment = ast.parse(f"{name} = {_SIZES}[{name!r}]").body[0]
            body.append(ast.increment_lineno(assignment, statement.lineno - 1))
    tree.body = body


def load(
    path: Path,
    role: str,
    sizes: Mapping[str, Any],
    rewrite: ast.NodeTransformer | None,
    after: types.ModuleType | None = None,
) -> types.ModuleType:
    """The file starts with the names of `after`, as KernelBench runs both in one namespace."""
    tree = parse(path)
    _override(tree, sizes)
    if rewrite is not None:
        tree = ast.fix_missing_locations(rewrite.visit(tree))
    module = types.ModuleType(f"moekit_verify_{role}")
    for name, value in vars(after).items() if after else ():
        # A candidate must define its own class, and may rely on the built-in `max` or `input`.
        if name != "ModelNew" and not name.startswith("__") and not hasattr(builtins, name):
            vars(module)[name] = value
    vars(module).update({"__file__": str(path), _SIZES: sizes})
    sys.modules[module.__name__] = module
    # Last, so that a neighbour called triton.py or random.py hides nothing.
    sys.path.append(str(path.parent))
    exec(compile(tree, str(path), "exec", dont_inherit=True), vars(module))
    return module


def require(module: types.ModuleType, name: str) -> Any:
    if not callable(getattr(module, name, None)):
        raise AttributeError(f"{Path(module.__file__ or '').name} does not define {name}")
    return getattr(module, name)


def own_build_folder(path: Path) -> None:
    """Gives a file that compiles extensions a folder that no other file or run builds in.

    Generated candidates often share an extension's name, and a build that was killed leaves a lock
    on which torch would wait for ever.
    """
    os.environ["PATH"] = os.pathsep.join([os.getenv("PATH", ""), os.path.dirname(sys.executable)])
    text = path.read_bytes()
    if b"cpp_extension" not in text and b"load_inline" not in text:
        return
    root = Path(os.getenv("TORCH_EXTENSIONS_DIR") or cache_dir() / "verify")
    folder = root / hashlib.sha256(text + sys.executable.encode()).hexdigest()[:16]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Never closed: the lock goes with the process.
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="moekit-verify-"))
    for lock in folder.glob("*/lock"):
        with contextlib.suppress(OSError):
            lock.unlink()
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)


def describe(error: BaseException) -> tuple[str, str]:
    """Returns the error in one line, and its traceback from where the user's code starts."""
    frames = error.__traceback__
    while frames and _SIZES not in frames.tb_frame.f_globals:
        frames = frames.tb_next
    lines = str(error).strip().splitlines() or [""]
    # A failed build starts with the compiler's command line, and Triton's with a bare position.
    telling = next((line for line in lines if " error: " in line), lines[0])
    if telling.endswith(":"):
        telling = f"{telling} {lines[-1].strip()}" if len(lines) > 1 else telling
    summary = f"{type(error).__name__}: {telling[:300]}".removesuffix(": ")
    places = [place for place in traceback.walk_tb(frames) if _SIZES in place[0].f_globals]
    if places:
        frame, number = places[-1]
        summary += f" ({Path(frame.f_code.co_filename).name}, line {number})"
    trace = "".join(traceback.format_exception(type(error), error, frames)).splitlines()
    return summary, "\n".join(line[:200] for line in trace[-40:]) if len(trace) > 1 else ""
