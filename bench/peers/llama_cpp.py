"""All of llama.cpp as a peer of the whole-model benchmark. Its process never imports torch."""

import ctypes
import hashlib
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from moekit._cli import UsageError
from moekit.bench.harness import machine
from moekit.bench.models.worker import Engine
from moekit.bench.peers import ggml_build

TYPES = {"int8": "Q8_0", "int4": "Q4_0"}

_SHIM = Path(__file__).parent / "llama_shim"


def library_path(target: str) -> Path:
    return ggml_build.library_dir(target) / "llama" / "libllama_shim.so"


def build(target: str) -> None:
    ggml_build.build_shim("llama.cpp", _SHIM, target, library_path(target).parent, "LLAMA_SOURCE")


def _library(target: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(library_path(target)))
    library.shim_open.restype = ctypes.c_void_p
    return library


def gguf_files(folder: Path, formats: Sequence[str], target: str) -> dict[str, Path]:
    """Converts and quantises a checkpoint with llama.cpp's own tools, once."""
    files = [folder / "config.json", *sorted(folder.glob("*.safetensors"))]
    identity = [(str(path.resolve()), path.stat().st_mtime_ns) for path in files]
    key = hashlib.sha256(repr((ggml_build.VERSION, identity)).encode()).hexdigest()[:16]
    cache = machine.cache_dir() / "gguf"
    paths = {format: cache / f"{key}-{TYPES[format]}.gguf" for format in formats}
    if missing := [format for format in formats if not paths[format].exists()]:
        cache.mkdir(parents=True, exist_ok=True)
        converter = ggml_build.fetch_source("convert_hf_to_gguf.py")
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            whole, quantised = Path(scratch, "bf16.gguf"), Path(scratch, "quantised.gguf")
            # The converter imports from its own folder, which PYTHONSAFEPATH would hide.
            python = ["env", "-u", "PYTHONSAFEPATH", sys.executable]
            options = [str(folder), "--outtype=bf16", f"--outfile={whole}"]
            ggml_build.run_step("converting to GGUF", [*python, str(converter), *options])
            for format in missing:
                arguments = bytes(whole), bytes(quantised), int(format[3:]), machine.usable_cpus()
                if _library(target).shim_quantize(*arguments):
                    raise UsageError(f"quantising to {TYPES[format]} failed")
                os.replace(quantised, paths[format])
    return paths


class LlamaCpp(Engine):
    _ATTENTION = ("flash attention", "plain attention")
    variants: ClassVar[Mapping[str, Sequence[str]]] = {"prefill": _ATTENTION, "decode": _ATTENTION}

    def __init__(self, path: Path, target: str, threads: int, max_tokens: int) -> None:
        self._library, self._path = _library(target), path
        self._threads, self._max_tokens = threads, max_tokens
        self._session = ctypes.c_void_p()
        self._variant: str | None = None

    def load(self) -> None:
        self._session = ctypes.c_void_p(self._library.shim_open(bytes(self._path)))
        if not self._session:
            raise RuntimeError(f"llama.cpp cannot load {self._path}")
        self.select(self._ATTENTION[0])

    def select(self, variant: str) -> None:
        if variant != self._variant:
            self._call("configure", self._max_tokens, self._threads, variant == self._ATTENTION[0])
            self._variant = variant

    def run(self, tokens: Sequence[int], *, restart: bool, outputs: int = 1) -> np.ndarray:
        if restart:
            self._call("rewind", 0)
        logits = np.empty((outputs, self._library.shim_vocabulary(self._session)), np.float32)
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        self._call("run", ids, len(tokens), outputs, ctypes.c_void_p(logits.ctypes.data))
        return logits

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, f"shim_{function}")(self._session, *arguments):
            raise RuntimeError(f"llama.cpp's {function} failed with status {status}")
