"""All of llama.cpp as a peer of the whole-model benchmark. Its process never imports torch."""

import ctypes
import dataclasses
import hashlib
import os
import re
import struct
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moekit._cli import UsageError
from moekit.bench.harness import machine
from moekit.bench.models import stored
from moekit.bench.models.worker import Case, Engine, Variant
from moekit.bench.peers import ggml_build

TYPES = {"int8": "Q8_0", "int4": "Q4_0"}
# Their numbers in llama.h.
_FILE_TYPES = {"Q4_0": 2, "Q8_0": 7, "Q4_K_M": 15}

_SHIM = Path(__file__).parent / "llama_shim"
_LARGEST_GPU_BATCH = 4096
_MIN_CONTEXT = 256  # It holds a sequence that prefill is judged on.
_STATE_MAGIC, _F16 = 0xAF143CD8, 1


def library_path(target: str) -> Path:
    return ggml_build.library_dir(target) / "llama" / "libllama_shim3.so"


def build(target: str) -> None:
    ggml_build.build_shim("llama.cpp", _SHIM, target, library_path(target).parent, "LLAMA_SOURCE")


def _library(target: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(library_path(target)))
    library.shim_open.restype = ctypes.c_void_p
    library.shim_quantize_rows.restype = library.shim_state_bytes.restype = ctypes.c_size_t
    return library


def _address(array: np.ndarray) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


def quantize(values: np.ndarray, type: int, target: str) -> np.ndarray:
    """Rows of blocks of one of ggml's types, as bytes."""
    values = np.ascontiguousarray(values, np.float32)
    blocks, columns = np.empty(values.nbytes, np.uint8), values.shape[-1]
    arguments = int(type), _address(values), _address(blocks), values.size // columns, columns
    return blocks[: _library(target).shim_quantize_rows(*arguments)].reshape(*values.shape[:-1], -1)


def gguf_files(folder: Path, types: Sequence[str], target: str) -> dict[str, Path]:
    """Converts and quantises a checkpoint with llama.cpp's own tools, once."""
    files = [folder / "config.json", *sorted(folder.glob("*.safetensors"))]
    identity = [(str(path.resolve()), path.stat().st_mtime_ns) for path in files]
    key = hashlib.sha256(repr((ggml_build.VERSION, identity)).encode()).hexdigest()[:16]
    cache = machine.cache_dir() / "gguf"
    paths = {type: cache / f"{key}-{type}.gguf" for type in types}
    if missing := [type for type in types if not paths[type].exists()]:
        cache.mkdir(parents=True, exist_ok=True)
        converter = ggml_build.fetch_source("convert_hf_to_gguf.py")
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            whole, quantised = Path(scratch, "bf16.gguf"), Path(scratch, "quantised.gguf")
            # The converter imports from its own folder, which PYTHONSAFEPATH would hide.
            python = ["env", "-u", "PYTHONSAFEPATH", sys.executable]
            options = [str(folder), "--outtype=bf16", f"--outfile={whole}"]
            ggml_build.run_step("converting to GGUF", [*python, str(converter), *options])
            for type in missing:
                arguments = bytes(whole), bytes(quantised), _FILE_TYPES[type], machine.usable_cpus()
                if _library(target).shim_quantize(*arguments):
                    raise UsageError(f"quantising to {type} failed")
                os.replace(quantised, paths[type])
    return paths


@dataclasses.dataclass(frozen=True)
class Source:
    """`caches` may hold each depth's keys and values, as [2, layers, tokens, width] in a file."""

    path: Path
    top_k: int
    caches: Mapping[int, Path] = dataclasses.field(default_factory=dict)


class LlamaCpp(Engine):
    """Every context has room for `sequences`, because a saved state only fits a context like it.

    `n_cpu_moe` is llama.cpp's flag of that name, and is given if the model runs on a GPU.
    """

    def __init__(
        self, target: str, threads: int, sequences: int, n_cpu_moe: int | None = None
    ) -> None:
        self._library, self._threads, self._sequences = _library(target), threads, sequences
        self._n_cpu_moe = n_cpu_moe
        self._sessions: dict[bool, ctypes.c_void_p] = {}  # By whether the weights are repacked.
        self._session = ctypes.c_void_p()
        self._selected: object = None
        self._depth = 0

    def load(self, source: Source) -> None:
        self._source = source
        case = Case("prefill", ((0,),))
        self.select(case, {name: values[0] for name, values in self.settings(case).items()})

    def settings(self, case: Case) -> Mapping[str, Sequence[str]]:
        most = self._threads
        counts = dict.fromkeys([most, most - 2, most // 2] if most >= 4 else [most])
        sizes = [512, 256] if case.tokens > 256 else [512]
        sizes += [2048] if case.tokens > 512 else []
        settings = {
            "attention": ["flash attention", "plain attention"],
            "weights": ["repacked", "not repacked"],
            "threads": [f"{count} threads" for count in counts],
        }
        if self._n_cpu_moe is not None:
            # Each micro-batch sends the CPU's experts to the GPU, unless they are repacked.
            sizes = [n for n in (_LARGEST_GPU_BATCH, 2048) if n < 2 * case.tokens] or [1024]
            on_cpu = case.phase == "decode" and self._n_cpu_moe > 0
            settings["attention"] = ["flash attention"]
            settings["weights"] = ["not repacked", *["repacked"] * on_cpu]
            settings["threads"] = settings["threads"][: None if on_cpu else 1]
        if case.phase == "prefill":
            settings["micro_batch"] = [f"{size} a micro-batch" for size in sizes]
        return settings

    def select(self, case: Case, variant: Variant) -> None:
        repack, flash = variant["weights"] == "repacked", variant["attention"] == "flash attention"
        micro_batch = int(variant.get("micro_batch", "512").split()[0])
        threads, selected = int(variant["threads"].split()[0]), (case, repack, flash, micro_batch)
        if selected != self._selected:
            self._open(repack)
            tokens = max(len(case.context) + len(case.rows[0]), _MIN_CONTEXT)
            self._call("configure", self._sequences, tokens, micro_batch, flash)
            self._call("set_threads", self._threads)
            self._run([[0]])  # The first call touches the buffers.
            self._depth, self._selected = len(case.context), selected
            if case.context:
                state = self._state(case.context, flash)
                size = ctypes.c_size_t(state.size)
                self._call("rewind", 0)
                for sequence in range(len(case.rows)):
                    self._call("restore_state", _address(state), size, sequence)
        self._call("set_threads", threads)

    def prefill_seconds(self, tokens: Sequence[int]) -> float:
        self._call("rewind", 0)
        start = time.perf_counter()
        self._run([tokens]).argmax()
        return time.perf_counter() - start

    def prefill_logits(self, tokens: Sequence[int], outputs: int) -> np.ndarray:
        self._call("rewind", 0)
        return self._run([tokens], outputs)

    def decode(self, rows: Sequence[Sequence[int]], logits: list[np.ndarray] | None) -> float:
        self._call("rewind", self._depth)
        first, *steps = np.array(rows, np.int32).T[..., None]
        self._run(first)
        start = time.perf_counter()
        for step in steps:
            found = self._run(step)
            found.argmax(-1)  # Greedy decoding would choose a token here.
            if logits is not None:
                logits.append(found[-1])
        return time.perf_counter() - start

    def token_bytes(self) -> float:
        sizes: dict[bytes, float] = {}

        @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int64)
        def visit(name: bytes, size: int, stacked: int) -> None:
            sizes[name] = size * self._source.top_k / stacked if b"_exps.w" in name else size

        path = self._source.path
        split = re.fullmatch(r"(.*)-\d{5}(-of-\d{5}\.gguf)", path.name)
        for part in path.parent.glob(f"{split[1]}-*{split[2]}") if split else [path]:
            if self._library.shim_tensors(bytes(part), visit):
                raise RuntimeError(f"llama.cpp cannot read {part}")
        if b"output.weight" in sizes:  # Otherwise the embedding is the head too.
            del sizes[b"token_embd.weight"]
        return sum(sizes.values()) + int(self._library.shim_state_bytes(self._session))

    def _open(self, repack: bool) -> None:
        if self._session:
            self._library.shim_release_context(self._session)
        if repack not in self._sessions:
            on_cpu = None if self._n_cpu_moe is None else _first_experts(self._n_cpu_moe)
            if not (session := self._library.shim_open(bytes(self._source.path), repack, on_cpu)):
                raise RuntimeError(f"llama.cpp cannot load {self._source.path}")
            self._sessions[repack] = ctypes.c_void_p(session)
        self._session = self._sessions[repack]

    def _state(self, context: Sequence[int], flash: bool) -> np.ndarray:
        """llama.cpp's cache after `context`. Filling it is slow, so it is kept for later runs."""
        if cache := self._source.caches.get(len(context)):
            return _encode_state(np.load(cache, mmap_mode="r"), self._sequences, flash)
        file = self._source.path.resolve()
        identity = ggml_build.VERSION, file, file.stat().st_mtime_ns, self._sequences, flash
        with stored.building("llama-state", (*identity, context)) as (path, new):
            if new:
                self._call("rewind", 0)
                self._run([context])
                state = np.empty(self._library.shim_state_bytes(self._session), np.uint8)
                self._call("save_state", _address(state), ctypes.c_size_t(state.size))
                state.tofile(new)
        return np.fromfile(path, np.uint8)

    def _run(self, rows: Any, outputs: int = 1) -> np.ndarray:
        ids = np.ascontiguousarray(rows, np.int32)
        vocabulary = self._library.shim_vocabulary(self._session)
        logits = np.empty((len(ids) * outputs, vocabulary), np.float32)
        self._call("run", _address(ids), *ids.shape, outputs, _address(logits))
        return logits

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, f"shim_{function}")(self._session, *arguments):
            raise RuntimeError(f"llama.cpp's {function} failed with status {status}")


def _first_experts(layers: int) -> bytes:
    """A pattern for the names of the experts in the first `layers` layers."""
    return rf"blk\.({'|'.join(map(str, range(layers)))})\.ffn_\w+_exps".encode()


def _encode_state(cache: np.ndarray, sequences: int, flash: bool) -> np.ndarray:
    """What `llama_state_seq_get_data` of the pinned version writes for a float16 cache.

    The logits that follow it are checked, so a change of the format cannot go unnoticed.
    """
    _, layers, tokens, width = cache.shape
    cells = np.array([(position, 1, 0) for position in range(tokens)], np.int32)
    parts = [struct.pack("<IiII", _STATE_MAGIC, 0, sequences, tokens), cells.tobytes()]
    parts.append(struct.pack("<4I", not flash, layers, 0, 0))
    by_token, by_column = struct.pack("<iQ", _F16, 2 * width), struct.pack("<iII", _F16, 2, width)
    for keys in cache[0]:
        parts += [by_token, keys.tobytes()]
    for values in cache[1]:
        parts += [by_token, values.tobytes()] if flash else [by_column, values.T.tobytes()]
    parts.append(bytes(4 * (sequences - 1)))  # The other sequences have no cells.
    return np.frombuffer(b"".join(parts), np.uint8)
