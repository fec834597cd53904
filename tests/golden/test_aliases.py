"""Two families keep their released import paths, though their code is in their op's folder."""

import importlib
import pkgutil

import pytest

from moekit.golden import registry

ALIASES = [("expert_layer", "cpu_moe"), ("quant_all_reduce", "collectives")]


@pytest.mark.parametrize(("family", "op"), ALIASES)
def test_the_old_path_has_the_same_names_and_submodules(family, op):
    old, new = (importlib.import_module(f"moekit.golden.{name}") for name in (family, op))
    assert old.__all__ == new.__all__
    assert all(getattr(old, name) is getattr(new, name) for name in new.__all__)
    submodules = [module.name for module in pkgutil.iter_modules(new.__path__)]
    assert {"cases", "reference", "tolerances"} <= set(submodules)
    for name in submodules:
        by_old, by_new = (importlib.import_module(f"{p.__name__}.{name}") for p in (old, new))
        assert by_old.__file__ == by_new.__file__


@pytest.mark.parametrize(("family", "op"), ALIASES)
def test_a_family_is_listed_once(family, op):
    assert registry.families().count(family) == 1
    assert op not in registry.families()
