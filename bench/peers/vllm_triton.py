"""vLLM's Triton kernel for MoE layers, in 16 bits and in FP8 with 128 x 128 block scales.

Its times leave out the sort of the slots and the quantisation of the input.
"""

import functools
import json
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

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

_FOLDER = "model_executor/layers/fused_moe"
_KEYS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
# Settings that are tried beside vLLM's own, by the most tokens that an expert gets on average.
_CANDIDATES = {
    "16 bits": {
        16: [(16, 64, 128, 1, 4, 4), (16, 32, 256, 1, 4, 4)],
        64: [(64, 128, 64, 1, 4, 4), (128, 128, 64, 1, 8, 4)],
        float("inf"): [(128, 256, 64, 1, 8, 4), (128, 256, 64, 16, 8, 3)],
    },
    "fp8": {
        8: [(16, 64, 128, 1, 4, 5), (16, 128, 128, 1, 4, 4)],
        32: [(32, 128, 128, 1, 4, 4), (32, 64, 128, 1, 4, 4)],
        float("inf"): [
            (64, 128, 128, 1, 4, 3),
            (64, 128, 128, 64, 4, 3),
            (128, 128, 128, 16, 8, 3),
        ],
    },
}


@functools.cache
def _load(package: Path | None) -> Any:
    vllm_files.file(package, _FOLDER)
    import triton

    major, minor = torch.cuda.get_device_capability()
    platform = types.SimpleNamespace(
        is_cuda=lambda: True,
        is_rocm=lambda: False,
        is_device_capability=lambda wanted: wanted == 10 * major + minor,
        is_device_capability_family=lambda wanted: wanted // 10 == major,
    )
    utils = vllm_files.definitions(
        package, f"{_FOLDER}/utils.py", ["enable_swap_ab"], current_platform=platform
    )
    kernels = ["write_zeros_to_output", "fused_moe_kernel"]
    return vllm_files.definitions(
        package,
        f"{_FOLDER}/fused_moe.py",
        [*kernels, "invoke_fused_moe_triton_kernel", "get_default_config"],
        triton=triton,
        tl=triton.language,
        current_platform=platform,
        enable_swap_ab=utils.enable_swap_ab,
        envs=types.SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        # These three serve descriptors that a kernel makes itself, which are off by default.
        resolve_moe_use_td=lambda: False,
        warn_if_moe_use_td_ineffective=lambda *_, **__: None,
        set_triton_allocator=lambda _: None,
    )


class Vllm(GpuEngine):
    def __init__(self, source: Source, format: str, package: Path | None) -> None:
        self._vllm, self.version = _load(package), vllm_files.version(package)
        self._shape, self._fp8 = source.shape, format == "fp8"
        self._matrices: list[tuple[Tensor, Tensor | None]]
        if self._fp8:
            self._matrices = [source.fp8.gate_up, source.fp8.down]
            self.dequantized, self.expert_bytes = source.fp8.dequantized, source.fp8.expert_bytes
        else:
            self._matrices = [(matrix, None) for matrix in source.plain]
            self.dequantized = source.gate_up, source.down
            self.expert_bytes = source.expert_bytes
        # It ships few tables, so those for the other GPU of the same generation are tried too.
        name = torch.cuda.get_device_name().replace(" ", "_")
        gpus = "NVIDIA_H[12]00*" if "H100" in name or "H200" in name else f"{name}*"
        pattern = (
            f"E={self._shape.num_experts},N={self._shape.intermediate_size},device_name={gpus}"
        )
        ending = ",dtype=fp8_w8a8,block_shape=[128,128].json"
        self._tables = [
            json.loads(path.read_text())
            for path in sorted(vllm_files.file(package, f"{_FOLDER}/configs").glob(pattern))
            if (path.name.endswith(ending) if self._fp8 else "dtype" not in path.name)
        ]

    def _configs(self, tokens: int) -> list[dict[str, int]]:
        shape = self._shape
        sizes = shape.num_experts, shape.intermediate_size, shape.hidden_size, shape.top_k
        kind = ("fp8_w8a8", [BLOCK, BLOCK]) if self._fp8 else (None, None)
        own = [self._vllm.get_default_config(tokens, *sizes, *kind)]
        for table in self._tables:
            own.append(table[min(filter(str.isdecimal, table), key=lambda m: abs(int(m) - tokens))])
        load = tokens * shape.top_k / shape.num_experts
        candidates = _CANDIDATES["fp8" if self._fp8 else "16 bits"]
        rows = [tuple(config[key] for key in _KEYS) for config in own]
        rows += next(rows for most, rows in candidates.items() if load <= most)
        return [dict(zip(_KEYS, row, strict=True)) for row in dict.fromkeys(rows)]

    def variants(self, x: Tensor, ids: Tensor, weights: Tensor) -> Iterator[Variant]:
        import triton.language as tl

        from moekit.bench.peers import triton_rows

        (tokens, top_k), slots = ids.shape, ids.numel()
        experts, hidden, width = self._matrices[1][0].shape
        inputs = to_fp8(pad_columns(x), 1) if self._fp8 else (x, None)
        pre, terms = (x.new_empty(tokens, top_k, size) for size in (2 * width, hidden))
        middle, y = inputs[0].new_empty(slots, width), torch.empty_like(x)
        scales = x.new_empty(slots, width // BLOCK, dtype=torch.float32) if self._fp8 else None
        one_group = None if scales is None else scales[None]
        product = functools.partial(
            self._vllm.invoke_fused_moe_triton_kernel,
            topk_weights=None,
            mul_routed_weight=False,
            compute_type=tl.bfloat16 if x.dtype == torch.bfloat16 else tl.float16,
            use_fp8_w8a8=self._fp8,
            use_int8_w8a8=False,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=False,
            block_shape=[BLOCK, BLOCK] if self._fp8 else None,
        )

        def call(**plan: Any) -> Tensor:
            (gate_up, gate_up_scales), (down, down_scales) = self._matrices
            product(inputs[0], gate_up, pre, inputs[1], gate_up_scales, top_k=top_k, **plan)
            triton_rows.activate(pre, middle, slots, one_group)
            product(middle, down, terms, scales, down_scales, top_k=1, **plan)
            return triton_rows.combine(terms, weights, y)

        for config in self._configs(tokens):
            order = sort(ids, experts, config["BLOCK_SIZE_M"])
            plan = functools.partial(
                call,
                config=config,
                sorted_token_ids=order.slots,
                expert_ids=order.experts,
                num_tokens_post_padded=order.total,
            )
            if tokens == 1:  # vLLM's kernel then needs no list of slots, which saves it a load.
                plan = functools.partial(plan, sorted_token_ids=None, expert_ids=ids.int().view(-1))
            yield Variant(config, plan, (pre, middle, terms, y))
