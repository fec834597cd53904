"""vLLM's Marlin kernel for MoE layers, on symmetric integer weights. Its times leave out the sort.

The wheel has PTX for it, which the driver compiles at first use if it is new enough.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moekit.bench.peers import vllm_files
from moekit.bench.peers.gpu_engine import GpuEngine, Source, Variant, pad_columns, sort
from moekit.kernels.formats.group4 import GROUP_SIZE, MATRIX_TYPES

# For each of our formats, the bits and the group size that take as many bytes, or a few less.
# -1 is one scale for each row.
TYPES = {"int8": (8, -1), "int4": (4, 128), **dict.fromkeys(MATRIX_TYPES, (4, GROUP_SIZE))}
_TILES = (8, 16, 32, 48, 64)
_UTILS = "model_executor/layers/quantization/utils/marlin_utils"


@functools.cache
def _load(package: Path | None) -> tuple[Any, Any, Any]:
    """The functions that order the weights and the scales, and the table of types."""
    vllm_files.load_library(package, "_moe_C_stable_libtorch.abi3.so")
    for_weights = ["marlin_permute_weights", "get_weight_perm"]
    return (
        vllm_files.definitions(
            package, f"{_UTILS}_test.py", for_weights, np=np, GPTQ_MARLIN_TILE=16
        ),
        vllm_files.definitions(
            package, f"{_UTILS}.py", ["get_scale_perms", "marlin_permute_scales"]
        ),
        vllm_files.module(package, "scalar_type.py").scalar_types,
    )


class Marlin(GpuEngine):
    def __init__(self, source: Source, format: str, package: Path | None) -> None:
        self._weight_utils, self._scale_utils, types = _load(package)
        self._bits, self._group = TYPES[format]
        self._type = (types.uint4b8 if self._bits == 4 else types.uint8b128).id
        self.version, self._matrices, exact = vllm_files.version(package), [], []
        for matrices in source.padded():
            packed, scales, values = map(torch.stack, zip(*map(self._pack, matrices), strict=True))
            self._matrices.append((source.repeat(packed), source.repeat(scales)))
            exact.append(values)
        self.dequantized = source.unpadded(*exact)
        self.expert_bytes = sum(part[0].nbytes for pair in self._matrices for part in pair)

    def _pack(self, matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The codes and the scales in Marlin's order, and the values that they stand for."""
        (rows, depth), bits, zero = matrix.shape, self._bits, 2 ** (self._bits - 1)
        groups = matrix.float().view(rows, -1, self._group if self._group > 0 else depth)
        scales = (groups.abs().amax(-1, keepdim=True) / (zero - 1)).to(matrix.dtype)
        steps = (groups / scales).nan_to_num_().round_().clamp_(-zero, zero - 1)
        codes = (steps + zero).to(torch.uint8).view(rows, depth).T
        order = self._weight_utils.get_weight_perm(bits).to(matrix.device)
        codes = self._weight_utils.marlin_permute_weights(codes, depth, rows, order)
        if bits == 4:
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        ordered = self._scale_utils.marlin_permute_scales(
            scales[..., 0].T, depth, rows, self._group
        )
        return codes.contiguous().view(torch.int32), ordered, (steps * scales).view(rows, depth)

    def variants(self, x: Tensor, ids: Tensor, weights: Tensor) -> Iterator[Variant]:
        from moekit.bench.peers import triton_rows

        y, x, slots = torch.empty_like(x), pad_columns(x), ids.numel()
        experts, _, both = self._matrices[0][1].shape
        sizes = (both, both // 2, x.shape[1])
        pre, middle, terms = (x.new_empty(slots, size) for size in sizes)
        processors = torch.cuda.get_device_properties(x.device).multi_processor_count
        op = torch.ops._moe_C.moe_wna16_marlin_gemm.default
        # Its arguments differ between releases. Those that are not named here are optional tensors.
        names = [argument.name for argument in op._schema.arguments]
        shared = {
            "workspace": x.new_zeros(4 * processors, dtype=torch.int32),
            "topk_weights": weights.float(),
            "b_type_id": self._type,
            **dict.fromkeys(["is_full_k", "use_fp32_reduce"], True),
            **dict.fromkeys(["mul_topk_weights", "use_atomic_add", "is_zp_float"], False),
            **dict.fromkeys(["thread_k", "thread_n", "blocks_per_sm"], -1),
        }

        def product(a: Tensor, b: tuple[Tensor, Tensor], out: Tensor, **plan: Any) -> None:
            given = {"a": a, "b_q_weight": b[0], "b_scales": b[1], "c_or_none": out, **plan}
            given |= {"size_m": len(a), "size_k": a.shape[1], "size_n": out.shape[1], **shared}
            op(*map(given.get, names))

        def call(**plan: Any) -> Tensor:
            product(x, self._matrices[0], pre, top_k=ids.shape[1], **plan)
            triton_rows.activate(pre, middle, slots)
            product(middle, self._matrices[1], terms, top_k=1, **plan)
            return triton_rows.combine(terms, weights, y)

        # vLLM takes the first tile that an expert fills to less than 90% on average.
        own = min(sum(slots / experts >= 0.9 * tile for tile in _TILES), len(_TILES) - 1)
        for tile in _TILES[max(own - 1, 0) : own + 2]:
            order = sort(ids, experts, tile)
            plan = functools.partial(
                call,
                moe_block_size=tile,
                sorted_token_ids=order.slots,
                expert_ids=order.experts,
                num_tokens_past_padded=order.total,
            )
            settings = {"bits": self._bits, "group_size": self._group, "moe_block_size": tile}
            yield Variant(settings, plan, (pre, middle, terms, y))
