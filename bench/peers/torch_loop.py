"""A loop over the experts in PyTorch, on unquantised weights."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch.nn import functional

from moekit.bench.harness import machine
from moekit.bench.harness.workload import Batch
from moekit.bench.peers.engine import Call, Engine, Setup, Variants, require_memory

_BF16_FLAGS = {"amx_bf16", "avx512_bf16", "bf16"}
# Without bf16 instructions, bf16 beats float32 only while reading the weights is the limit.
_EMULATED_BF16_MAX_TOKENS = 16


def variants(setup: Setup) -> Variants:
    bfloat16 = functools.partial(TorchLoop, setup, torch.bfloat16)
    if machine.cpu_flags() & _BF16_FLAGS:
        return {"bfloat16": bfloat16}
    return {
        "float32": functools.partial(TorchLoop, setup, torch.float32),
        "bfloat16": functools.partial(bfloat16, _EMULATED_BF16_MAX_TOKENS),
    }


def forward(
    gate_up: torch.Tensor,
    down: torch.Tensor,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """Multiplies in the type of `x`, and sums the experts in float32."""
    order = ids.flatten().argsort()
    counts = torch.bincount(ids.flatten()).tolist()
    groups = zip(
        (order // ids.shape[-1]).split(counts),
        weights.flatten()[order, None].float().split(counts),
        strict=True,
    )
    y = torch.zeros(x.shape, dtype=torch.float32)
    for expert, (tokens, scales) in enumerate(groups):
        if len(tokens):
            gate, up = functional.linear(x[tokens], gate_up[expert].to(x.dtype)).chunk(2, dim=-1)
            output = functional.linear(functional.silu(gate) * up, down[expert].to(x.dtype))
            y.index_add_(0, tokens, output * scales)
    return y.to(x.dtype)


class TorchLoop(Engine):
    def __init__(self, setup: Setup, dtype: torch.dtype, max_tokens: int | None = None) -> None:
        shape = setup.layers[0].shape
        self.threads = setup.threads
        self.expert_nbytes = shape.weights_per_expert * dtype.itemsize
        # It also rounds gate, up, the activation and each expert's output.
        self.tolerance = setup.tolerance("bf16", margin=2.0)
        self.max_tokens = max_tokens or self.max_tokens
        require_memory(self.expert_nbytes * shape.num_experts * len(setup.layers))
        self._dtype = dtype
        self._layers = [
            layer.map_rows(lambda rows: rows.to(dtype)).fused_copy() for layer in setup.layers
        ]

    def prepare(self, layer: int, batch: Batch, threads: int) -> Call:
        x = batch.x.to(self._dtype)
        return functools.partial(forward, *self._layers[layer], x, batch.ids, batch.weights)

    @contextlib.contextmanager
    def turn(self, threads: int) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            with torch.inference_mode():
                yield
        finally:
            torch.set_num_threads(before)
