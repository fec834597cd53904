"""`moekit golden`, in a process of its own because absl's flags are global."""

import inspect
import itertools

import pytest

from moekit.golden import registry, store
from moekit.golden.loader import load
from tests import support

FAMILY = """
from moekit.golden.case import Case
CASES = [Case("Named.case", 1, lambda rng: {"x": rng.uniform(size=2)})]
"""
COMMAND = """
from absl import flags
from moekit.golden import actions
ECHO = flags.DEFINE_bool("toy_echo", False, "Print the arguments.")
def main(arguments):
    print(arguments) if ECHO.value else actions.list_or_write("toy", arguments)
"""
WITH_FAMILIES_IN_CWD = """
import os, runpy, moekit.golden
moekit.golden.__path__.append(os.getcwd())
runpy.run_module("moekit.golden.generate", run_name="__main__", alter_sys=True)
"""


def golden(*arguments, **options):
    return support.run_python("-m", "moekit.golden.generate", *arguments, **options)


def test_listing_names_every_case():
    words = golden().stdout.split()
    for family in registry.families():
        assert {family, *registry.cases(family)} <= set(words)
    assert "expert_map=[3,0,3,1,0]" in golden("expert_layer").stdout


def test_a_case_of_another_family_is_kept(tmp_path):
    assert golden("sparse_kv", "ragged", cwd=tmp_path).returncode == 0
    done = golden("expert_layer", "ragged", cwd=tmp_path)
    assert done.returncode == 2 and "another family" in done.stderr
    kept = store.read_case(tmp_path / "golden/ragged")
    assert kept.tensors.keys() == registry.find_case("sparse_kv", "ragged").tensors().keys()
    assert golden("sparse_kv", "ragged", "--seed=5", cwd=tmp_path).returncode == 0


def test_parameters_tell_apart_all_cases_that_share_a_name():
    cases = [case for family in registry.families() for case in registry.cases(family).values()]
    pairs = [(a, b) for a, b in itertools.permutations(cases, 2) if a.name == b.name]
    assert pairs
    for earlier, later in pairs:
        settable = {*inspect.signature(later.build).parameters, *later.params}
        assert not set(later.params) <= set(earlier.params) <= settable, earlier.name


def test_the_bytes_do_not_depend_on_the_cpus_instruction_sets(tmp_path):
    plain = {
        "OPENBLAS_CORETYPE": "Nehalem",
        "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX2 FMA3 AVX512F AVX512_SKX",
        "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA",
    }
    assert golden("expert_layer", "--all", cwd=tmp_path, env=plain).returncode == 0
    for case in registry.cases("expert_layer"):
        expected = load("expert_layer", case).folder
        for path in (tmp_path / "golden" / case).iterdir():
            assert path.read_bytes() == (expected / path.name).read_bytes()
        assert store.read_case(tmp_path / "golden" / case).tensors


def test_seed_and_parameters_can_be_changed(tmp_path):
    changes = ["--seed=9", "--set", "tokens=3", "--set=activation=gelu", "--set=biases=true"]
    assert golden("expert_layer", "decode", f"--output-dir={tmp_path}", *changes).returncode == 0
    case = store.read_case(tmp_path / "decode")
    assert (case.seed, case.params["activation"], case["y"].shape) == (9, "gelu", (3, 256))
    assert "up_bias" in case.tensors
    assert (case["gate"] != load("expert_layer", "decode")["gate"]).any()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nothing", "unknown family"),
        ("--all", "FAMILY"),
        ("expert_layer decode nothing", "no case 'nothing'"),
        ("expert_layer decode --seed=-1", "seed"),
        ("expert_layer decode --set=colour=1", "colour"),
        ("expert_layer decode --set=tokens=1.5", "tokens"),
        ("expert_layer decode --set=top_k=9", "top_k"),
    ],
)
def test_bad_usage_is_one_line_and_writes_nothing(tmp_path, arguments, cause):
    result = golden(*arguments.split(), cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_new_family_is_found_with_its_command(tmp_path):
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/__init__.py").write_text(FAMILY)
    (tmp_path / "toy/command.py").write_text(COMMAND)

    def run(*arguments):
        return support.run_python("-c", WITH_FAMILIES_IN_CWD, *arguments, cwd=tmp_path)

    assert run("toy", "-1 1", "-5", "--toy-echo").stdout == "['-1 1', '-5']\n"
    assert run("toy", "Named.case").returncode == 0
    assert store.read_case(tmp_path / "golden/Named.case")["x"].shape == (2,)
    assert "belongs to `moekit golden toy`" in run("expert_layer", "--toy_echo").stderr
