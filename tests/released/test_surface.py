"""Every released name, parameter, command, flag and golden case is still there."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest

RELEASED = json.loads(Path(__file__).with_name("0.1.0.json").read_text())


def _parse(parameters):
    """Returns (positional, keyword-only, variadic); a parameter is (name, default or None)."""
    found = ast.parse(f"def f{parameters}: pass").body[0].args
    names = [f"{a.arg}/" for a in found.posonlyargs] + [a.arg for a in found.args]
    defaults = [None] * (len(names) - len(found.defaults)) + found.defaults
    positional = [(n, d and ast.unparse(d)) for n, d in zip(names, defaults, strict=True)]
    keywords = {
        (a.arg, d and ast.unparse(d))
        for a, d in zip(found.kwonlyargs, found.kw_defaults, strict=True)
    }
    return positional, keywords, {kind for kind in ("vararg", "kwarg") if getattr(found, kind)}


def _takes_the_same_calls(released, current):
    old_positional, old_keywords, old_variadic = _parse(released)
    positional, keywords, variadic = _parse(current)
    kept, appended = positional[: len(old_positional)], positional[len(old_positional) :]
    return (
        kept == old_positional
        and old_keywords <= keywords
        and old_variadic <= variadic
        and not (appended and "vararg" in old_variadic)
        and all(default for _, default in [*appended, *(keywords - old_keywords)])
    )


def compatible(released, current):
    if released.startswith("(") and current.startswith("("):
        return _takes_the_same_calls(released, current)
    old_default, _, old_choices = released.partition(" of ")
    default, _, choices = current.partition(" of ")
    if old_choices:
        return default == old_default and (
            not choices or set(old_choices.split()) <= set(choices.split())
        )
    return current == released


@pytest.fixture(scope="module")
def surface():
    program = Path(__file__).with_name("surface.py")
    return json.loads(subprocess.check_output([sys.executable, program]))


@pytest.mark.parametrize("section", RELEASED)
def test_what_was_released_is_kept(surface, section):
    current = surface.get(section, {})
    broken = [
        f"{name}: was {released}, is {current.get(name, 'gone')}"
        for name, released in RELEASED[section].items()
        if name not in current or not compatible(released, current[name])
    ]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("released", "current", "expected"),
    [
        ("(a, b=1, *, c=2)", "(a, b=1, *, d=None, c=2)", True),
        ("(a, b=1)", "(a, b=1, c=None)", True),
        ("(a, b=1)", "(a, c=None, b=1)", False),
        ("(a, b=1)", "(a, b=2)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(a, b=1)", "(a, /, b=1)", False),
        ("(a, b=1)", "(x, b=1)", False),
        ("(a, *, c=2)", "(a)", False),
        ("(a)", "(a, *, c)", False),
        ("(a, **options)", "(a)", False),
        ("(*paths)", "(first=None, *paths)", False),
        ("(self)", "value", False),
        ("string = 'a' of a b", "string = 'a' of a c b", True),
        ("string = 'a' of a b", "string = 'a' of a", False),
        ("string = 'a' of a b", "string = 'b' of a b", False),
        ("string = 'a'", "string = 'a' of a b", False),
        ("int = 1", "int = 2", False),
    ],
)
def test_only_additions_are_compatible(released, current, expected):
    assert compatible(released, current) == expected
