"""ggml's expert layer, as llama.cpp builds it: two mul_mat_id nodes around a fused GLU."""

import contextlib
import ctypes
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from moekit.bench.harness import machine
from moekit.bench.harness.runner import Unavailable
from moekit.bench.harness.workload import Batch, LayerWeights
from moekit.bench.peers import ggml_build
from moekit.bench.peers.engine import Call, Engine, Setup, Variants, poisoned_like, require_memory
from moekit.kernels.formats.group4 import MATRIX_TYPES

SCHEDULERS = ("openmp", "threadpool")
_QUANTIZE_ROWS = 256


@dataclasses.dataclass(frozen=True)
class Type:
    """A ggml_type. `repack` asks for the interleaved layout, where this CPU has one."""

    id: int
    block: int
    block_nbytes: int
    repack: bool = dataclasses.field(compare=False)


TYPES = {
    "bf16": {"BF16": Type(30, 1, 2, repack=False)},
    "int8": {"Q8_0": Type(8, 32, 34, repack=True)},
    "int4": {
        "Q4_0": Type(2, 32, 18, repack=True),
        "IQ4_NL": Type(20, 32, 18, repack=True),
        "Q4_K": Type(12, 256, 144, repack=True),
        # ggml's tiled product takes these two, but only in their plain layout.
        "Q4_K tiled": Type(12, 256, 144, repack=False),
        "IQ4_XS tiled": Type(23, 256, 136, repack=False),
    },
}
# The group formats are all held against the commonest type of GGUF files.
TYPES |= {
    format: {name: TYPES["int4"][name] for name in ("Q4_K", "Q4_K tiled")}
    for format in MATRIX_TYPES
}

_POINTER, _INT, _SIZE, _BOOL = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64, ctypes.c_bool
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "shim_init": (None, []),
    "shim_quantize": (None, [_INT, _POINTER, _POINTER, _SIZE, _SIZE, _POINTER]),
    "shim_layer_new": (_POINTER, [_INT, _BOOL, _SIZE, _SIZE, _SIZE, _POINTER, _POINTER]),
    "shim_layer_free": (None, [_POINTER]),
    "shim_graph_new": (_POINTER, [_POINTER, _SIZE, _SIZE]),
    "shim_graph_free": (None, [_POINTER]),
    "shim_pool_new": (_POINTER, [_INT]),
    "shim_pool_pause": (None, [_POINTER]),
    "shim_pool_free": (None, [_POINTER]),
    "shim_forward": (_BOOL, [_POINTER] * 3 + [_INT] + [_POINTER] * 4),
}


@functools.cache
def library(target: str = "native", scheduler: str | None = None) -> ctypes.CDLL:
    """Loads a build. With no scheduler named, it is the first of SCHEDULERS that was built."""
    if target == "avx2" and "avx2" not in machine.cpu_flags():
        raise Unavailable("this CPU has no AVX2")
    folder = ggml_build.library_dir(target)
    paths = [folder / f"lib{name}2.so" for name in ([scheduler] if scheduler else SCHEDULERS)]
    path = next((path for path in paths if path.exists()), None)
    if path is None:
        raise Unavailable(f"not built; run `moekit bench build_ggml --target={target}`")
    shim = ctypes.CDLL(str(path))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(shim, name)
        function.restype, function.argtypes = result, arguments
    shim.shim_init()
    return shim


def variants(setup: Setup, *, target: str = "native", scheduler: str | None = None) -> Variants:
    if setup.format not in TYPES:
        raise Unavailable(f"has no type to compare with {setup.format}")
    shim = library(target, scheduler)

    # Some types take seconds a layer to quantise, and serve two variants in a row.
    @functools.lru_cache(maxsize=1)
    def quantized(type: Type) -> list[LayerWeights]:
        convert = functools.partial(_quantize, shim, type)
        tables = {layer: layer.map_rows(convert) for layer in set(setup.layers)}
        return [tables[layer] for layer in setup.layers]

    return {
        name: functools.partial(Ggml, setup, shim, type, quantized)
        for name, type in TYPES[setup.format].items()
    }


def with_importance(setup: Setup, variant: str, importance: torch.Tensor) -> "Ggml":
    """A checkpoint's layer, quantised by [E, H + I] importances: gate and up's, then down's."""
    shim, (layer,) = library(), setup.layers
    inward, outward = importance.tensor_split([layer.shape.hidden_size], dim=1)

    def quantized(type: Type) -> list[LayerWeights]:
        gate_up = _quantize(shim, type, layer.gate_up_rows, inward.contiguous())
        down = _quantize(shim, type, layer.down_rows, outward.contiguous())
        return [dataclasses.replace(layer, gate_up_rows=gate_up, down_rows=down)]

    return Ggml(setup, shim, TYPES[setup.format][variant], quantized)


def _quantize(
    shim: ctypes.CDLL, type: Type, rows: torch.Tensor, importance: torch.Tensor | None = None
) -> torch.Tensor:
    """Each row of `importance` serves an equal share of `rows`."""
    row_nbytes = rows.shape[1] // type.block * type.block_nbytes
    packed = torch.empty(len(rows), row_nbytes, dtype=torch.uint8)

    step = _QUANTIZE_ROWS if importance is None else len(rows) // len(importance)

    def quantize(first: int) -> None:
        source, target = rows[first : first + step].float().contiguous(), packed[first].data_ptr()
        weights = None if importance is None else importance[first // step].data_ptr()
        shim.shim_quantize(type.id, source.data_ptr(), target, *source.shape, weights)

    with ThreadPoolExecutor(machine.usable_cpus()) as workers:
        list(workers.map(quantize, range(0, len(rows), step)))
    return packed


class _Handle:
    """Owns an object of the shim's."""

    def __init__(self, address: int | None, free: Callable[[int], None]) -> None:
        if not address:
            raise MemoryError("ggml could not allocate its buffers")
        self._as_parameter_ = _POINTER(address)
        weakref.finalize(self, free, address)


class Ggml(Engine):
    def __init__(
        self,
        setup: Setup,
        shim: ctypes.CDLL,
        type: Type,
        quantized: Callable[[Type], list[LayerWeights]],
    ) -> None:
        shape = setup.layers[0].shape
        if shape.hidden_size % type.block or shape.intermediate_size % type.block:
            raise Unavailable(f"needs H and I to be multiples of {type.block}")
        self.threads = setup.threads
        self.expert_nbytes = shape.weights_per_expert // type.block * type.block_nbytes
        self.tolerance = setup.tolerance(setup.format)
        scratch = 8 * setup.max_tokens * shape.top_k * (shape.hidden_size + shape.intermediate_size)
        require_memory(self.expert_nbytes * shape.num_experts * (len(setup.layers) + 1) + scratch)
        self._shim, self._type = shim, type
        self._layers = [self._load(layer) for layer in quantized(type)]
        self._pools = {n: _Handle(shim.shim_pool_new(n), shim.shim_pool_free) for n in self.threads}
        self._graphs: weakref.WeakValueDictionary[int, _Handle] = weakref.WeakValueDictionary()

    def prepare(self, layer: int, batch: Batch, threads: int) -> Call:
        shim, weights, pool = self._shim, self._layers[layer], self._pools[threads]
        graph = self._graphs.get(len(batch))
        if graph is None:
            graph = _Handle(shim.shim_graph_new(weights, *batch.ids.shape), shim.shim_graph_free)
            self._graphs[len(batch)] = graph
        x = batch.x.float().contiguous()
        tensors = (
            x,
            batch.ids.int().contiguous(),
            batch.weights.float().contiguous(),
            poisoned_like(x),
        )
        addresses = [tensor.data_ptr() for tensor in tensors]

        def call() -> torch.Tensor:
            if not shim.shim_forward(graph, weights, pool, threads, *addresses):
                raise RuntimeError("ggml could not compute its graph")
            return tensors[-1]

        return call

    @contextlib.contextmanager
    def turn(self, threads: int) -> Iterator[None]:
        try:
            yield
        finally:
            self._shim.shim_pool_pause(self._pools[threads])

    def details(self, threads: int) -> dict[str, Any]:
        return {"peer_version": f"llama-cpp-python {ggml_build.VERSION}"}

    def _load(self, layer: LayerWeights) -> _Handle:
        gate_up, down = layer.fused_copy()
        shape = layer.shape
        address = self._shim.shim_layer_new(
            self._type.id,
            self._type.repack,
            shape.num_experts,
            shape.hidden_size,
            shape.intermediate_size,
            gate_up.data_ptr(),
            down.data_ptr(),
        )
        return _Handle(address, self._shim.shim_layer_free)
