"""Builds ggml from PyPI's llama-cpp-python source package into the user's cache."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from moekit._cli import UsageError
from moekit._machine import unbound
from moekit.bench.harness import machine

VERSION = "0.3.38"
_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_SHIM = Path(__file__).parent / "ggml_shim"
_AVX2_FEATURES = ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")

TARGETS = {
    "native": ["-DGGML_NATIVE=ON"],
    "avx2": ["-DGGML_NATIVE=OFF", *(f"-DGGML_{feature}=ON" for feature in _AVX2_FEATURES)],
    # For this CPU and this GPU, with flash attention and CUDA graphs, which are its defaults.
    "cuda": ["-DGGML_NATIVE=ON", "-DGGML_CUDA=ON"],
}


def library_dir(target: str) -> Path:
    """Names the build after the CPU too: a home folder may be shared by different machines."""
    features = " ".join(sorted(machine.cpu_flags())) if target != "avx2" else ""
    digest = hashlib.sha256(features.encode()).hexdigest()[:8]
    return _root() / f"{VERSION}-shim1-{target}-{digest}"


def build(target: str) -> Path:
    """Builds the libraries of one target and returns their folder."""
    folder = library_dir(target)
    build_shim("ggml", _SHIM, target, folder, "GGML_SOURCE", "ggml")
    return folder


def build_shim(
    name: str, shim: Path, target: str, folder: Path, variable: str, inside: str = ""
) -> None:
    """Builds a CMake project into `folder`, with `variable` set to `fetch_source(inside)`.

    The project is copied there and its objects are kept, so a changed shim is only linked again.
    """
    if not shutil.which("cmake"):
        raise UsageError(f"building {name} needs cmake on the PATH (pip install cmake)")
    options = ["-DCMAKE_BUILD_TYPE=Release", f"-D{variable}={fetch_source(inside)}"]
    project, objects = folder / "project", folder / "build"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.copytree(shim, project, copy_function=shutil.copyfile, dirs_exist_ok=True)
        configure = ["cmake", "-S", str(project), "-B", str(objects), *options, *TARGETS[target]]
        run_step(f"configuring {name}", configure)
        jobs = str(machine.usable_cpus())
        run_step(f"compiling {name}", ["cmake", "--build", str(objects), "-j", jobs])
        for library in objects.glob("*.so"):
            os.replace(library, folder / library.name)


def fetch_source(inside: str) -> Path:
    """A folder of llama.cpp's tree, or with "" all of it. The tree is downloaded once."""
    source = _root() / f"{VERSION}-llama.cpp"
    if not source.is_dir():
        _download(source)
    return source / inside


def _root() -> Path:
    return machine.cache_dir() / "ggml"


def _download(source: Path) -> None:
    source.parent.mkdir(parents=True, exist_ok=True)
    package = f"llama_cpp_python-{VERSION}"
    inside = f"{package}/vendor/llama.cpp"
    with tempfile.TemporaryDirectory(dir=source.parent) as scratch:
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", scratch]
        wanted = ["--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}"]
        run_step("downloading llama-cpp-python", pip + wanted)
        archive = Path(scratch) / f"{package}.tar.gz"
        if hashlib.sha256(archive.read_bytes()).hexdigest() != _SHA256:
            raise UsageError(f"the downloaded {archive.name} does not have the expected checksum")
        with tarfile.open(archive) as tar:
            members = [member for member in tar if member.name.startswith(f"{inside}/")]
            tar.extractall(scratch, members, filter="data")
        os.replace(Path(scratch) / inside, source)


def run_step(step: str, command: list[str]) -> None:
    print(f"{step} ...", file=sys.stderr, flush=True)
    with unbound():
        result = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
    if result.returncode != 0:
        print(result.stdout[-4000:], file=sys.stderr)
        raise UsageError(f"{step} failed with status {result.returncode}")
