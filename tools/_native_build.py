"""Compiles the packages' sources.bzl without Bazel, for setup.py.

It mirrors native.bzl and cuda.bzl. Paths are relative to the repository root, the working
directory of setup.py.
"""

import ast
import fcntl
import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Spec = dict[str, Any]


class BuildError(Exception):
    """A compiler failed, or a package's description is wrong."""


def read_literals(path: Path) -> dict[str, Any]:
    """The assignments of a .bzl file that holds only literals."""
    values = {}
    for node in ast.parse(path.read_text(encoding="utf-8"), str(path)).body:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)]):
                try:
                    values[name] = ast.literal_eval(node.value)
                except ValueError:
                    raise BuildError(f"{path}: {name} must be a plain literal") from None
    return values


def find_packages(kind: str) -> dict[Path, Spec]:
    """Each package that defines `kind` ("NATIVE" or "CUDA"), with its definition."""
    found = {path.parent: read_literals(path) for path in Path().glob("kernels/**/sources.bzl")}
    return {package: values[kind] for package, values in sorted(found.items()) if kind in values}


def _nvcc_release(nvcc: str) -> tuple[int, ...]:
    """The major and minor version, or nothing if nvcc does not report them."""
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False)
    found = re.search(r"release (\d+)\.(\d+)", banner.stdout)
    return tuple(map(int, found.groups())) if found else ()


def find_nvcc() -> str | None:
    named = os.environ.get("MOEKIT_NVCC")
    if named == "none":
        return None
    if named:
        candidates = [named]
    else:
        home = os.environ.get("CUDA_HOME")
        candidates = [*([f"{home}/bin/nvcc"] if home else []), "nvcc", "/usr/local/cuda/bin/nvcc"]
    for candidate in candidates:
        if nvcc := shutil.which(candidate):
            return os.path.realpath(nvcc)
    if named:
        raise BuildError(f"MOEKIT_NVCC={named} does not exist")
    return None


@dataclass(frozen=True)
class Step:
    """One run of a compiler or linker. `command` lacks only its `-o`."""

    output: Path
    command: tuple[str, ...]
    inputs: tuple[Path, ...]

    def run_if_stale(self) -> None:
        record = Path(f"{self.output}.command")
        if self._is_fresh(record):
            return
        print(f"building {self.output}", flush=True)
        self.output.parent.mkdir(parents=True, exist_ok=True)
        record.unlink(missing_ok=True)
        # The record predates the run, so a source edited during it is compiled again next time.
        pending = Path(f"{record}.pending")
        pending.write_text(shlex.join(self.command))
        command = [*self.command, "-o", str(self.output)]
        try:
            status = subprocess.run(command, check=False).returncode
        except FileNotFoundError:
            raise BuildError(
                f"{command[0]} not found: install a C++17 compiler or set CXX"
            ) from None
        if status:
            raise BuildError(f"failed: {shlex.join(command)}")
        pending.replace(record)

    def _is_fresh(self, record: Path) -> bool:
        try:
            started = record.stat().st_mtime_ns
            return (
                self.output.exists()
                and record.read_text() == shlex.join(self.command)
                and all(path.stat().st_mtime_ns <= started for path in self._all_inputs())
            )
        except FileNotFoundError:
            return False

    def _all_inputs(self) -> list[Path]:
        if "-MF" not in self.command:
            return list(self.inputs)
        rule = Path(self.command[self.command.index("-MF") + 1]).read_text()
        names = re.findall(r"(?:\\ |[^\s\\])+", rule.partition(":")[2])
        return [Path(name.replace("\\ ", " ")) for name in names]


class Build:
    """Collects libraries, then builds what is out of date under `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._flags = read_literals(Path(__file__).with_name("flags.bzl"))
        self._native = find_packages("NATIVE")
        self._cxx = shlex.split(os.environ.get("CXX", "c++"))
        self._compiles: dict[Path, Step] = {}
        self._links: dict[Path, Step] = {}

    def add_extension(self, package: Path, destination: Path) -> None:
        import pybind11

        includes = [f"-isystem{sysconfig.get_path('include')}", f"-isystem{pybind11.get_include()}"]
        libraries, objects = self._with_dependencies(package), []
        for library in libraries:
            sources = self._native[library].get("binding", [])
            objects += [self._compile_cxx(library, source, includes) for source in sources]
            sources = self._native[library].get("srcs", [])
            objects += [self._compile_cxx(library, source, []) for source in sources]
        # ISA files come last: of two copies of an inline function the linker keeps the first.
        for library in libraries:
            isa_sources = self._native[library].get("isa_srcs", {}).get(platform.machine(), {})
            objects += [self._compile_cxx(library, *item) for item in isa_sources.items()]
        options = [
            flag for library in libraries for flag in self._native[library].get("linkopts", [])
        ]
        options += [*self._flags["LINKOPTS"], *shlex.split(os.environ.get("LDFLAGS", ""))]
        self._link(package, [*self._cxx, "-shared"], objects, options, destination)

    def nvcc_obstacle(self, nvcc: str) -> str | None:
        """Why this nvcc cannot build the CUDA libraries. repositories.bzl asks the same."""
        try:
            release = _nvcc_release(nvcc)
            command = self._nvcc(nvcc) + self._flags["NVCC_TRIAL"]
            trial = subprocess.run(command, capture_output=True, text=True, check=False)
        except OSError as error:
            return f"cannot be run: {error.strerror}"
        major, minor = self._flags["OLDEST_NVCC"]
        if not release:
            return "does not report its version"
        if release < (major, minor):
            return (
                f"is release {release[0]}.{release[1]}, and moekit needs {major}.{minor} or later"
            )
        if trial.returncode:
            return f"fails on an empty file: {' '.join(trial.stderr.split())}"
        return None

    def add_cuda_library(self, package: Path, spec: Spec, nvcc: str, destination: Path) -> None:
        command, release = self._nvcc(nvcc), _nvcc_release(nvcc)
        for arch in spec.get("archs", self._flags["CUDA_ARCHS"]):
            if release >= self._flags["FIRST_NVCC_FOR_ARCH"].get(arch, ()):
                command.append(f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}")
        compiler = [*command, *self._flags["NVCC_COPTS"], *spec.get("copts", [])]
        objects = [self._compile(package / source, compiler, ".cuda.o") for source in spec["srcs"]]
        linker = [*command, *self._flags["NVCC_LINKOPTS"]]
        self._link(package, linker, objects, spec.get("linkopts", []), destination)

    def run(self, jobs: int) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        with open(self._directory / "lock", "w") as lock, ThreadPoolExecutor(jobs) as pool:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for steps in (self._compiles, self._links):
                list(pool.map(Step.run_if_stale, steps.values()))
            for destination, link in self._links.items():
                # Overwriting a library in place would crash the processes that have it loaded.
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(link.output, f"{destination}.new")
                os.replace(f"{destination}.new", destination)

    def _nvcc(self, nvcc: str) -> list[str]:
        return [nvcc, *([f"-ccbin={self._cxx[-1]}"] if "CXX" in os.environ else [])]

    def _with_dependencies(self, package: Path) -> list[Path]:
        packages = [package]
        for label in self._native[package].get("deps", []):
            folder, _, target = label.removeprefix("//").partition(":")
            if Path(folder) not in self._native or target != "core":
                raise BuildError(f"{package}: {label} is not a native package's :core")
            packages += self._with_dependencies(Path(folder))
        return list(dict.fromkeys(packages))

    def _compile_cxx(self, package: Path, source: str, options: Sequence[str]) -> Path:
        command = [*self._cxx, "-O2", "-DNDEBUG", "-fPIC", *self._flags["COPTS"]]
        command += [*self._native[package].get("copts", []), *options]
        command += shlex.split(os.environ.get("CXXFLAGS", ""))
        return self._compile(package / source, command, ".o")

    def _compile(self, source: Path, compiler: list[str], suffix: str) -> Path:
        output = self._directory / f"{source}{suffix}"
        command = (*compiler, "-I.", "-MMD", "-MF", f"{output}.d", "-c", str(source))
        self._compiles[output] = Step(output, command, (source,))
        return output

    def _link(
        self, package: Path, linker: list[str], objects: list[Path], options: list[str], to: Path
    ) -> None:
        command = (*linker, *map(str, objects), *options)
        self._links[to] = Step(self._directory / package / to.name, command, tuple(objects))
