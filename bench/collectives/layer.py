"""The expert-parallel layer, beside gathering all tokens everywhere and all-reducing the output."""

import functools
import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from moekit._cli import UsageError
from moekit.bench.collectives.ranks import Ranks, judged
from moekit.bench.harness import tables
from moekit.bench.harness.runner import Implementation, Verdict
from moekit.bench.harness.workload import LayerWeights
from moekit.bench.shapes import SHAPES
from moekit.golden.collectives import expected_error
from moekit.golden.compare import Tolerance
from moekit.golden.cpu_moe import expert_layer, layer_tolerance
from moekit.kernels import ExpertParallelMoE

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]

_CHECKED_TOKENS = 8
_PEER = "all-gather, all-reduce"


def _local_experts(ranks: Ranks, source: LayerWeights, held: range) -> object:
    triples = map(source.expert, held)
    if ranks.device.is_cpu:
        from moekit.kernels import CpuExperts, CpuPool

        return CpuExperts.from_experts(triples, len(held), pool=CpuPool(torch.get_num_threads()))
    gate, up, down = (
        torch.stack(part).to(ranks.device.device) for part in zip(*triples, strict=True)
    )
    return torch.cat([gate, up], dim=1), down


def _replicating(ranks: Ranks, layer: ExpertParallelMoE) -> Layer:
    """Expert parallelism with no all-to-all, on the same local experts."""

    def gathered(tensor: Tensor) -> Tensor:
        everyone = tensor.new_empty(ranks.size, *tensor.shape)
        dist.all_gather(list(everyone), tensor)
        return everyone.flatten(0, 1)

    def call(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        x, ids, weights = gathered(x), gathered(ids) - layer.local_range.start, gathered(weights)
        ids = torch.where((ids >= 0) & (ids < len(layer.local_range)), ids, -1)
        y: Tensor = layer.local_experts(x, ids, weights)
        dist.all_reduce(y)  # gloo's reduce-scatter is this too.
        return y.chunk(ranks.size)[ranks.rank]

    return call


def _implementations(
    ranks: Ranks, source: LayerWeights, tokens: int, layers: dict[str, tuple[Layer, str | None]]
) -> list[Implementation]:
    shape = source.shape
    generator = torch.Generator().manual_seed(shape.num_experts + ranks.rank)
    x = torch.randn(tokens, shape.hidden_size, generator=generator).bfloat16()
    scores, ids = torch.randn(tokens, shape.num_experts, generator=generator).topk(shape.top_k)
    inputs = x, ids, scores.softmax(-1)
    checked = torch.linspace(0, tokens - 1, min(tokens, _CHECKED_TOKENS)).long()
    x, ids, weights = (tensor[checked] for tensor in inputs)
    reference = torch.from_numpy(expert_layer(x, ids, weights, source.expert, shape.num_experts))
    exact = layer_tolerance("int8" if ranks.device.is_cpu else "bf16", x.dtype, against="original")

    def judge(format: str | None, y: Tensor) -> Verdict:
        # An error in x grows by sqrt(3) through gate and up, and the answer is rounded once more.
        payloads = expected_error(format, x.dtype, roundings=4 if format else ranks.size)
        row = math.hypot(exact.row, 2 * payloads)
        return judged(y.cpu()[checked], reference, Tolerance(row, 4 * row), x.dtype)

    on_device = [tensor.to(ranks.device.device) for tensor in inputs]
    return [
        ranks.implementation(
            name,
            functools.partial(layer, *on_device),
            functools.partial(judge, format),
            operations=shape.operations(tokens * ranks.size),
        )
        for name, (layer, format) in layers.items()
    ]


@torch.no_grad()
def run(ranks: Ranks, shape_name: str, token_counts: list[int], formats: list[str]) -> None:
    shape = SHAPES[shape_name]
    if ranks.size > shape.num_experts:
        raise UsageError(f"{shape_name} has {shape.num_experts} experts for {ranks.size} ranks")
    held = range(*(rank * shape.num_experts // ranks.size for rank in (ranks.rank, ranks.rank + 1)))
    weights = len(held) * shape.weights_per_expert * (1 if ranks.device.is_cpu else 4)
    tokens, hidden = max(token_counts), shape.hidden_size
    drawn = tokens * (6 * hidden + 4 * shape.num_experts)
    # Each rank gets every rank's tokens, and answers them. A GPU also holds a row for each slot.
    rows = 0 if ranks.device.is_cpu else 2 * shape.top_k * (hidden + shape.intermediate_size)
    exchanged = tokens * ranks.size * (10 * hidden + 32 * shape.top_k + rows)
    ranks.require_memory(f"{shape_name} at {tokens} tokens a rank", drawn, weights + exchanged)
    source = LayerWeights.synthetic(shape)
    experts = _local_experts(ranks, source, held)
    layers: dict[str, tuple[Layer, str | None]] = {}
    for format in (None, *formats):
        layer = ExpertParallelMoE(experts, shape.num_experts, format=format)
        if format is None:
            layers[_PEER] = _replicating(ranks, layer), None
        layers[f"moekit {format}" if format else "moekit"] = layer, format
    for tokens in token_counts:
        case = {"mode": "layer", "shape": shape_name, "tokens": tokens}
        ranks.run(case, _implementations(ranks, source, tokens, layers), label=f"{tokens} tokens")
    names = {"tokens a rank": tables.column("tokens"), **tables.IMPLEMENTATION}
    ranks.show(f"{shape_name} ({shape}), forward", names, ranks.columns(_PEER))
