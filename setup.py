"""Builds moekit without Bazel, from the same kernels/*/sources.bzl."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path
from typing import ClassVar

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError, OptionError

FOLDERS = ("bench", "golden", "kernels", "tools")
DATA = ("*.def", "*.json", "*.flags", "*.txt", "*.html")
# The benchmarks compile their peers' adapters on the user's machine.
BENCH_DATA = ("*.cc", "*.h", "*.cmake")
BUILD_ONLY = (Path("setup.py"), Path("tools/_native_build.py"), Path("tools/_check_remote_logs.py"))

# Loaded by path: the checkout is not on sys.path, and must not be.
_spec = importlib.util.spec_from_file_location("_native_build", "tools/_native_build.py")
assert _spec and _spec.loader
native_build = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(native_build)


def import_name(path: Path) -> str:
    return ".".join(("moekit", *path.parts))


def find_package_data() -> dict[str, list[str]]:
    """Every folder that has something to ship, with the patterns of its data files."""
    packages: dict[str, list[str]] = {"moekit": []}
    for folder in FOLDERS:
        patterns = [*DATA, *(BENCH_DATA if folder == "bench" else ())]
        for pattern in ("*.py", *patterns):
            for path in Path(folder).rglob(pattern):
                if all(part.isidentifier() for part in path.parent.parts):
                    packages[import_name(path.parent)] = patterns
    return packages


NATIVE = native_build.find_packages("NATIVE")
EXTENSIONS = {
    package: Extension(import_name(package / spec["module"]), sources=[])
    for package, spec in NATIVE.items()
    if "module" in spec
}


class BuildPy(build_py):
    def run(self) -> None:
        # Files left by an earlier build would otherwise end up in the wheel.
        shutil.rmtree(Path(self.build_lib, "moekit"), ignore_errors=True)
        super().run()

    def find_package_modules(self, package: str, package_dir: str) -> list[tuple[str, str, str]]:
        modules = super().find_package_modules(package, package_dir)
        return [module for module in modules if Path(module[2]) not in BUILD_ONLY]


class BuildExt(build_ext):
    user_options: ClassVar = [*build_ext.user_options, ("only=", None, "build only kernels/ONLY")]

    def initialize_options(self) -> None:
        super().initialize_options()
        self.only: str | None = None

    def run(self) -> None:
        try:
            self._build()
        except native_build.BuildError as error:
            raise CompileError(str(error)) from None

    def _build(self) -> None:
        cuda = native_build.find_packages("CUDA")
        names = sorted({package.name for package in (*NATIVE, *cuda)})
        if self.only and self.only not in names:
            raise OptionError(f"--only={self.only}: choose from {', '.join(names)}")
        root = Path() if self.inplace else Path(self.build_lib, "moekit")
        build = native_build.Build(Path(self.build_temp))
        for package, extension in EXTENSIONS.items():
            if self.only in (None, *(part.name for part in NATIVE)):
                filename = Path(self.get_ext_filename(extension.name)).name
                build.add_extension(package, root / package / filename)
        cuda = {path: spec for path, spec in cuda.items() if self.only in (None, path.name)}
        nvcc = native_build.find_nvcc() if cuda else None
        if nvcc and (obstacle := build.nvcc_obstacle(nvcc)):
            print(f"warning: the CUDA libraries are left out: {nvcc} {obstacle}", file=sys.stderr)
            nvcc = None
        for package, spec in cuda.items():
            if nvcc:
                build.add_cuda_library(
                    package, spec, nvcc, root / package / f"{spec['library']}.so"
                )
            else:
                print(f"no usable nvcc: {package} gets no CUDA library")
        build.run(int(self.parallel or os.getenv("MAX_JOBS") or len(os.sched_getaffinity(0))))


PACKAGE_DATA = find_package_data()

setup(
    packages=sorted(PACKAGE_DATA),
    package_dir={"moekit": "."},
    package_data=PACKAGE_DATA,
    include_package_data=False,
    ext_modules=list(EXTENSIONS.values()),
    cmdclass={"build_ext": BuildExt, "build_py": BuildPy},
)
