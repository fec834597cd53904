"""setup.py, on a miniature project whose extensions are plain C functions."""

import ctypes
import shutil
import zipfile

import pytest

from tests import support

EXPORT = 'extern "C" __attribute__((visibility("default")))'
FILES = {
    "README.md": "",
    "kernels/base/sources.bzl": """NATIVE = {
        "srcs": ["base.cc"], "copts": ["-DTENS=20"],
        "isa_srcs": {"x86_64": {"isa.cc": ["-DONES=3"]}, "aarch64": {"isa.cc": ["-DONES=3"]},
                     "other": {"absent.cc": []}}}""",
    "kernels/base/base.h": "int base(); int isa(); constexpr int kHundreds = 100;",
    "kernels/base/base.cc": "int isa(); int base() { return TENS + isa(); }",
    "kernels/base/isa.cc": "int isa() { return ONES; }",
    "kernels/op/sources.bzl": """NATIVE = {
        "module": "_native", "binding": ["module.cc"], "deps": ["//kernels/base:core"]}
CUDA = {"library": "libop", "srcs": ["op.cu"]}""",
    "kernels/op/module.cc": f"""#include "kernels/base/base.h"
        {EXPORT} int answer() {{ return kHundreds + base(); }}""",
    "kernels/op/__init__.py": "",
    "kernels/op/tuning/h100.json": "{}",
    "tests/test_op.py": "",
}


@pytest.fixture
def project(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "tools").mkdir()
    root_files = ("__init__.py", "setup.py", "pyproject.toml", "MANIFEST.in")
    for name in (*root_files, "tools/_native_build.py", "tools/flags.bzl"):
        shutil.copyfile(support.ROOT / name, tmp_path / name)
    return tmp_path


def python(project, *arguments):
    return support.run_python(*arguments, cwd=project, env={"MOEKIT_NVCC": "none"})


def build_in_place(project):
    """The names of the files that were rebuilt."""
    done = python(project, "setup.py", "build_ext", "--inplace")
    assert done.returncode == 0, done.stderr
    lines = [line for line in done.stdout.splitlines() if line.startswith("building ")]
    return {line.rpartition("/")[2].partition(".")[0] for line in lines}


def test_only_what_changed_is_rebuilt(project):
    assert build_in_place(project) == {"base", "isa", "module", "_native"}
    header = project / "kernels/base/base.h"
    header.write_text(header.read_text().replace("100", "400"))
    sources = project / "kernels/base/sources.bzl"
    sources.write_text(sources.read_text().replace("ONES=3", "ONES=5"))
    assert build_in_place(project) == {"isa", "module", "_native"}
    (extension,) = project.glob("kernels/op/_native*.so")
    assert ctypes.CDLL(str(extension)).answer() == 425


def test_a_compile_error_fails_the_build(project):
    (project / "kernels/base/base.cc").write_text("not C++")
    done = python(project, "setup.py", "build_ext", "--inplace")
    assert done.returncode != 0
    assert "base.cc" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("release", "reason"),
    [("12.4", "is release 12.4, and moekit needs 12.5"), ("12.10", "unsupported GNU version")],
)
def test_an_nvcc_that_cannot_build_is_left_out_with_one_warning(project, release, reason):
    nvcc = project / "nvcc"
    nvcc.write_text(f"""#!/bin/sh
        [ "$1" = --version ] && echo "Cuda compilation tools, release {release}, V1" && exit
        echo unsupported GNU version >&2; exit 1""")
    nvcc.chmod(0o755)
    arguments = "setup.py", "build_ext", "--inplace"
    done = support.run_python(*arguments, cwd=project, env={"MOEKIT_NVCC": str(nvcc)})
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("the CUDA libraries are left out") == 1 and reason in done.stderr
    assert [path.name.partition(".")[0] for path in project.glob("kernels/op/*.so")] == ["_native"]


def test_wheel_from_sdist(project):
    pytest.importorskip("build.__main__")
    done = python(project, "-m", "build", "--no-isolation")
    assert done.returncode == 0, done.stderr
    (wheel,) = project.glob("dist/*linux*.whl")
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    (extension,) = (name for name in names if name.endswith(".so"))
    assert extension.startswith("moekit/kernels/op/_native.")
    assert names - {extension} == {
        "moekit/__init__.py",
        "moekit/kernels/op/__init__.py",
        "moekit/kernels/op/tuning/h100.json",
    }
