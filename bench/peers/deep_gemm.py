"""DeepGEMM's grouped FP8 products, from the copy in vLLM. It compiles with nvcc at first use.

Its times leave out the sort, and the gather and quantisation of the input.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moekit.bench.harness.runner import Unavailable
from moekit.bench.peers import vllm_files
from moekit.bench.peers.gpu_engine import (
    BLOCK,
    GpuEngine,
    Source,
    Variant,
    pad_columns,
    sort,
    to_fp8,
)

_SMALL_TILE, _TILE = 64, 128


@functools.cache
def _load(package: Path | None) -> Any:
    library = vllm_files.module(package, "third_party/deep_gemm/__init__.py")
    library.set_pdl(True)  # As vLLM does.
    return library


class DeepGemm(GpuEngine):
    def __init__(self, source: Source, format: str, package: Path | None) -> None:
        if source.down.dtype != torch.bfloat16:
            raise Unavailable("writes only bf16")
        self._library, self._layer = _load(package), source.fp8
        self.dequantized, self.expert_bytes = source.fp8.dequantized, source.fp8.expert_bytes
        self.version = f"{self._library.__version__} in {vllm_files.version(package)}"

    def variants(self, x: Tensor, ids: Tensor, weights: Tensor) -> Iterator[Variant]:
        counts = ids.flatten().bincount(minlength=len(self._layer.down[0]))
        most = int(counts.max())
        # The masked layout visits every expert, which is slow while most of them have no token.
        if most <= _TILE and ids.numel() >= len(counts):
            yield self._variant(x, ids, weights, _TILE, counts.int())
        yield self._variant(x, ids, weights, _SMALL_TILE if most <= _SMALL_TILE else _TILE, None)

    def _variant(
        self, x: Tensor, ids: Tensor, weights: Tensor, tile: int, counts: Tensor | None
    ) -> Variant:
        """With `counts` it uses the masked layout, in which every expert has one tile of rows."""
        from moekit.bench.peers import triton_rows

        library, layer = self._library, self._layer
        (experts, hidden, width), slots = layer.down[0].shape, ids.numel()
        order = sort(ids, experts, tile, keep_empty=counts is not None)
        rows = (len(order.slots),) if counts is None else (experts, tile)

        def scales_of(columns: int) -> Tensor:
            """Column by column, or DeepGEMM would launch a kernel to transpose them."""
            return x.new_ones(*rows[:-1], columns // BLOCK, rows[-1], dtype=torch.float32).mT

        tokens = order.slots.clamp(max=slots - 1) // ids.shape[1]
        values, scales = to_fp8(pad_columns(x), 1)
        gathered = values.view(torch.uint8)[tokens].view(values.dtype).view(*rows, hidden)
        inputs = gathered, scales_of(hidden).copy_(scales[tokens].view(*rows, -1))
        middle = values.new_empty(*rows, width), scales_of(width)
        pre, terms = x.new_empty(*rows, 2 * width), x.new_empty(*rows, hidden)
        y, groups = torch.empty_like(x), middle[1][None] if counts is None else middle[1]
        layout: tuple[Any, ...]
        if counts is None:
            product = library.m_grouped_fp8_gemm_nt_contiguous
            layout = (order.experts.repeat_interleave(tile),)
        else:
            product, layout = library.m_grouped_fp8_gemm_nt_masked, (counts, -(-slots // experts))

        def call() -> Tensor:
            library.set_mk_alignment_for_contiguous_layout(tile)
            product(inputs, layer.gate_up, pre, *layout)
            triton_rows.activate(pre, middle[0], slots, groups, order.rows)
            product(middle, layer.down, terms, *layout)
            return triton_rows.combine(terms, weights, y, order.rows)

        settings = {"layout": "contiguous" if counts is None else "masked", "rows": tile}
        return Variant(settings, call, (pre, terms, y))
