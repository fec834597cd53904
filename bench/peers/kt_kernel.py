"""KTransformers' CPU expert layer, from PyPI's kt-kernel."""

import contextlib
import ctypes
import functools
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from moekit.bench.harness import machine
from moekit.bench.harness.runner import Unavailable
from moekit.bench.harness.workload import Batch, LayerWeights
from moekit.bench.peers.engine import Call, Engine, Setup, Variants, poisoned_like, require_memory
from moekit.kernels.formats import WEIGHT_FORMATS

# Format -> its classes, best first. Which of them exist depends on the CPU.
_CLASSES = {
    "bf16": ("AMXBF16_MOE", "AVX2BF16_MOE"),
    "int8": ("AMXInt8_MOE",),
    "int4": ("AMXInt4_MOE",),
}
# Its tiles need this of H and I, and it checks by aborting the process.
_SIZE_STEP = 128
_TOKEN_STEP = 32
# A layer belongs to one pool, so each thread count costs a copy of the weights.
_MAX_THREAD_COUNTS = 2
# The library's shared scratch calls back into every layer it ever served, so none may be freed.
_EVERY_LAYER: list[Any] = []


def variants(setup: Setup) -> Variants:
    try:
        with _stdout_to_stderr():
            package = importlib.import_module("kt_kernel")
    except ModuleNotFoundError as error:
        raise Unavailable(
            f"no module {error.name}; run `pip install --no-deps kt-kernel && pip install gguf`"
        ) from error
    except (ImportError, OSError, RuntimeError) as error:
        raise Unavailable(f"does not load: {error}") from error
    for name in _CLASSES.get(setup.format, ()):
        # Builds for CPUs without AMX keep these names, for slow stand-ins.
        has_hardware = not name.startswith("AMX") or "avx512_vnni" in machine.cpu_flags()
        if has_hardware and hasattr(package.kt_kernel_ext.moe, name):
            return {name.removesuffix("_MOE"): functools.partial(KtKernel, setup, package, name)}
    raise Unavailable(f"has no {setup.format} kernel for this CPU")


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keeps the library's native log out of the tables."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)


@functools.cache
def _pool(package: Any, threads: int) -> Any:
    """Pools last as long as the process, since layers keep raw pointers to them."""
    return package.kt_kernel_ext.CPUInfer(threads)


def _stack(matrices: Sequence[torch.Tensor]) -> torch.Tensor:
    """Like torch.stack, but on huge pages (NumPy asks for them) and on all cores."""
    memory = np.empty((len(matrices), *matrices[0].shape), np.int16)
    stacked = torch.from_numpy(memory).view(torch.bfloat16)

    def copy(target: np.ndarray[Any, Any], matrix: torch.Tensor) -> None:
        target[...] = matrix.view(torch.int16).numpy()

    with ThreadPoolExecutor(machine.usable_cpus()) as workers:
        list(workers.map(copy, memory, matrices))
    return stacked


class KtKernel(Engine):
    def __init__(self, setup: Setup, package: Any, class_name: str) -> None:
        shape = setup.layers[0].shape
        if shape.hidden_size % _SIZE_STEP or shape.intermediate_size % _SIZE_STEP:
            raise Unavailable(f"needs H and I to be multiples of {_SIZE_STEP}")
        # The calling thread and its task queue need a core beside the workers.
        most = max(machine.usable_cpus() - 1, 1)
        self.threads = sorted({min(n, most) for n in setup.threads})[-_MAX_THREAD_COUNTS:]
        self.expert_nbytes = shape.weights_per_expert * WEIGHT_FORMATS[setup.format].bits / 8
        # It has one scale a row, with no rotation to tame the row's largest value.
        self.tolerance = setup.tolerance(setup.format, margin=1.5)
        # Loading needs a layer whole in bf16, and copies that once more.
        loading = 4 * shape.num_experts * shape.weights_per_expert
        copy = len(setup.layers) * shape.num_experts * self.expert_nbytes
        try:
            require_memory(loading + copy * len(self.threads))
        except Unavailable:
            self.threads = self.threads[:1]
            require_memory(loading + copy)
        self._package = package
        self._max_len = -(-setup.max_tokens // _TOKEN_STEP) * _TOKEN_STEP
        self._expert_map = torch.arange(shape.num_experts, dtype=torch.int64)
        self._layers: dict[tuple[int, int], Any] = {}
        with _stdout_to_stderr():
            for source in dict.fromkeys(setup.layers):
                self._load(setup, source, getattr(package.kt_kernel_ext.moe, class_name))

    def prepare(self, layer: int, batch: Batch, threads: int) -> Call:
        pool, moe = _pool(self._package, threads), self._layers[layer, threads]
        x = batch.x.bfloat16().contiguous()
        tensors = (
            torch.tensor([len(batch)], dtype=torch.int32),
            batch.ids.long().contiguous(),
            batch.weights.float().contiguous(),
            x,
            poisoned_like(x),
        )
        count, *addresses = (tensor.data_ptr() for tensor in tensors)
        top_k = batch.ids.shape[1]

        def call() -> torch.Tensor:
            pool.submit(moe.forward_task(count, top_k, *addresses, False))
            pool.sync()
            return tensors[-1]

        return call

    def details(self, threads: int) -> dict[str, Any]:
        package = self._package
        return {"peer_version": f"kt-kernel {package.__version__} {package.__cpu_variant__}"}

    def _load(self, setup: Setup, source: LayerWeights, layer_class: Any) -> None:
        shape = source.shape
        experts = source.map_rows(torch.Tensor.bfloat16).experts()
        gate, up, down = map(_stack, zip(*experts, strict=True))
        for index in (index for index, layer in enumerate(setup.layers) if layer is source):
            for threads in self.threads:
                pool = _pool(self._package, threads)
                config = self._package.kt_kernel_ext.moe.MOEConfig(
                    shape.num_experts, shape.top_k, shape.hidden_size, shape.intermediate_size, 0
                )
                config.max_len = self._max_len
                config.pool = pool.backend_
                config.gate_proj = gate.data_ptr()
                config.up_proj = up.data_ptr()
                config.down_proj = down.data_ptr()
                moe = layer_class(config)
                pool.submit(moe.load_weights_task(self._expert_map.data_ptr()))
                pool.sync()
                self._layers[index, threads] = moe
                _EVERY_LAYER.append(moe)
