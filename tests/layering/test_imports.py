"""Who may import what. Bazel's visibility cannot see a private name, or a plain pytest run."""

import ast
import re

import pytest

from tests import support


def layers_below():
    """For each package of kernels/, those that its row in layers.bzl leads to."""
    statements = ast.parse((support.ROOT / "kernels/layers.bzl").read_text()).body
    (rows,) = (s.value for s in statements if ast.unparse(s).startswith("LAYERS = "))
    below = {}
    for package, named in ast.literal_eval(rows).items():
        below[package] = set(named).union(*(below[other] for other in named))
    return below


BELOW = layers_below()


def used_names(source, package):
    """Yields the full name of all that `source`, a file in `package`, takes from a module."""
    nodes = list(ast.walk(ast.parse(source)))
    bound = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                bound[alias.asname or top] = alias.name if alias.asname else top
                yield alias.name
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            for alias in node.names:
                name = ".".join(filter(None, [*start, node.module, alias.name]))
                bound[alias.asname or alias.name] = name
                yield name
    for node in nodes:
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", text := ast.unparse(node)):
            first, _, rest = text.partition(".")
            if first in bound and node.attr.startswith("_"):
                yield f"{bound[first]}.{rest}"
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (a.value for a in node.args[:1] if isinstance(a, ast.Constant))


def is_private(word):
    return word.startswith("_") and not word.endswith("__")


def objection(package, name):
    """Says why a file in `package` may not use `name`, or returns None. Both are lists of words."""
    if name[0] != "moekit" or name[1:] in ([], ["__version__"]):
        return None
    # A private module or name belongs to the nearest folder, and is open to all below that folder.
    # The folders inside a package, such as an op's back ends, count as that package.
    for index, word in enumerate(name):
        if is_private(word):
            owner = name[: min(index, 3)]
            while not support.ROOT.joinpath(*owner[1:]).is_dir():
                owner.pop()
            if package[: len(owner)] != owner:
                return f"is private to {'.'.join(owner)}"
    area = package[1]
    if area == "golden" and name[1] not in ("golden", "_cli", "_files", "_machine"):
        return "is outside golden"
    if area == "kernels" and name[1] not in ("kernels", "_files", "_machine"):
        return "is outside kernels"
    if area == name[1] == "kernels" and package[2:] and name[2:] and not is_private(name[2]):
        own, other = package[2], name[2]
        # A name that moekit.kernels exports could come from any layer.
        if other != own and other not in BELOW[own]:
            return f"is not in a layer under {own}"
    return None


def objections(source, package):
    found = ((name, objection(package, name.split("."))) for name in used_names(source, package))
    return sorted({f"{name} {reason}" for name, reason in found if reason})


@pytest.mark.parametrize("area", ["bench", "golden", "kernels", "tools"])
def test_imports_keep_to_the_layers(area):
    files = [path.relative_to(support.ROOT) for path in (support.ROOT / area).rglob("*.py")]
    assert len(files) > 10
    faults = [
        f"{file}: {fault}"
        for file in sorted(files)
        for fault in objections((support.ROOT / file).read_text(), ["moekit", *file.parent.parts])
    ]
    assert not faults, "\n".join(faults)


def test_every_package_of_kernels_has_a_layer():
    packages = {path.parent.name for path in support.ROOT.glob("kernels/*/__init__.py")}
    assert not packages - BELOW.keys()


@pytest.mark.parametrize(
    ("folder", "source", "reason"),
    [
        ("kernels/models", "from moekit.kernels.cpu_moe import CpuExperts", None),
        ("kernels/models", "from moekit.kernels import _native", None),
        ("kernels/cpu_moe", "from moekit.kernels.cpu_moe._experts import _helper", None),
        ("kernels/gpu_moe", "from moekit.kernels.gpu_moe.cuda import _library", None),
        ("kernels/models", "from moekit.kernels.gpu_moe.cuda import _library", "private"),
        ("kernels/cpu_moe", "def f():\n import moekit.kernels.models", "not in a layer"),
        ("kernels/cpu_moe", "from ..gpu_moe import MoE", "not in a layer"),
        ("kernels/cpu_moe", "from moekit.kernels import load_model", "not in a layer"),
        ("kernels/cpu_moe", "from moekit import _cli", "outside kernels"),
        ("kernels/models", "from moekit.kernels.cpu_moe import _experts", "private"),
        ("kernels/base", "from moekit._machine import available_memory", None),
        ("golden", "from moekit._machine import require_memory", None),
        ("golden", "from moekit._cli import UsageError", None),
        ("golden", "importlib.import_module('moekit.kernels')", "outside golden"),
        ("bench", "from moekit.kernels import _native", "private"),
        ("bench", "from moekit.kernels.cpu_moe.tuning import _key", "private"),
        ("tools", "from moekit.kernels.cpu_moe import tuning as t\nt._key()", "private"),
    ],
)
def test_the_rules(folder, source, reason):
    found = objections(source, ["moekit", *folder.split("/")])
    assert [reason in text for text in found] == [True] if reason else not found
