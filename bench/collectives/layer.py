"""The expert-parallel layer, beside gathering all tokens everywhere and all-reducing the output."""

import functools
import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from moekit._cli import UsageError
from moekit.bench.collectives.team import Entry, Team, relative_error
from moekit.bench.harness import display
from moekit.bench.shapes import SHAPES, Shape
from moekit.golden.compare import Tolerance, compare
from moekit.golden.expert_layer import expert_layer, layer_tolerance
from moekit.golden.quant_all_reduce import expected_error
from moekit.kernels import ExpertParallelMoE

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]

_CHECKED_TOKENS = 8
_PEER = "all-gather, all-reduce"


def _expert(shape: Shape, expert: int) -> tuple[Tensor, Tensor, Tensor]:
    generator = torch.Generator().manual_seed(expert)
    hidden, width = shape.hidden_size, shape.intermediate_size
    gate, up, down = (
        (torch.randn(rows, columns, generator=generator) / columns**0.5).bfloat16()
        for rows, columns in ((width, hidden), (width, hidden), (hidden, width))
    )
    return gate, up, down


def _local_experts(team: Team, shape: Shape, held: range) -> object:
    triples = (_expert(shape, expert) for expert in held)
    if team.device.is_cpu:
        from moekit.kernels import CpuExperts, CpuPool

        return CpuExperts.from_experts(triples, len(held), pool=CpuPool(torch.get_num_threads()))
    gate, up, down = (
        torch.stack(part).to(team.device.device) for part in zip(*triples, strict=True)
    )
    return torch.cat([gate, up], dim=1), down


def _replicating(team: Team, layer: ExpertParallelMoE) -> Layer:
    """Expert parallelism with no all-to-all, on the same local experts."""

    def gathered(tensor: Tensor) -> Tensor:
        everyone = tensor.new_empty(team.size, *tensor.shape)
        dist.all_gather(list(everyone), tensor)
        return everyone.flatten(0, 1)

    def call(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        x, ids, weights = gathered(x), gathered(ids) - layer.local_range.start, gathered(weights)
        ids = torch.where((ids >= 0) & (ids < len(layer.local_range)), ids, -1)
        y: Tensor = layer.local_experts(x, ids, weights)
        dist.all_reduce(y)  # gloo's reduce-scatter is this too.
        return y.chunk(team.size)[team.rank]

    return call


def _entries(
    team: Team, shape: Shape, tokens: int, layers: dict[str, tuple[Layer, str | None]]
) -> dict[str, Entry]:
    generator = torch.Generator().manual_seed(shape.num_experts + team.rank)
    x = torch.randn(tokens, shape.hidden_size, generator=generator).bfloat16()
    scores, ids = torch.randn(tokens, shape.num_experts, generator=generator).topk(shape.top_k)
    inputs = x, ids, scores.softmax(-1)
    checked = torch.linspace(0, tokens - 1, min(tokens, _CHECKED_TOKENS)).long()
    x, ids, weights = (tensor[checked] for tensor in inputs)
    experts = functools.partial(_expert, shape)
    reference = torch.from_numpy(expert_layer(x, ids, weights, experts, shape.num_experts))
    exact = layer_tolerance("int8" if team.device.is_cpu else "bf16", x.dtype, against="original")

    def judge(format: str | None, y: Tensor) -> tuple[str | None, float]:
        # An error in x grows by sqrt(3) through gate and up, and the answer is rounded once more.
        payloads = expected_error(format, x.dtype, roundings=4 if format else team.size)
        row = math.hypot(exact.row, 2 * payloads)
        y = y.cpu()[checked]
        verdict = compare(y, reference, Tolerance(row, 4 * row), dtype=x.dtype)
        return None if verdict else str(verdict), relative_error(y, reference)

    on_device = [tensor.to(team.device.device) for tensor in inputs]
    return {
        name: Entry(functools.partial(layer, *on_device), functools.partial(judge, format))
        for name, (layer, format) in layers.items()
    }


@torch.no_grad()
def run(team: Team, shape_name: str, token_counts: list[int], formats: list[str]) -> None:
    shape = SHAPES[shape_name]
    if team.size > shape.num_experts:
        raise UsageError(f"{shape_name} has {shape.num_experts} experts for {team.size} ranks")
    held = range(*(rank * shape.num_experts // team.size for rank in (team.rank, team.rank + 1)))
    needed = len(held) * shape.weights_per_expert * (1 if team.device.is_cpu else 4)
    team.require_memory(needed, shape_name)
    experts = _local_experts(team, shape, held)
    plain = ExpertParallelMoE(experts, shape.num_experts)
    layers: dict[str, tuple[Layer, str | None]] = {_PEER: (_replicating(team, plain), None)}
    layers["moekit"] = plain, None
    for format in formats:
        layers[f"moekit {format}"] = (
            ExpertParallelMoE(experts, shape.num_experts, format=format),
            format,
        )

    rows = []
    for tokens in token_counts:
        results = team.compete(_entries(team, shape, tokens, layers), f"{tokens} tokens")
        peer = results[_PEER].timing
        for name, result in results.items():
            case = {"mode": "layer", "shape": shape_name, "tokens": tokens}
            team.record(case, name, result, operations=shape.operations(tokens * team.size))
            cells = [f"wrong: {result.problem}"]
            if result.timing:
                cells = [
                    display.duration(result.timing.median),
                    f"{peer.median / result.timing.median:.2f}" if peer else "-",
                    f"{result.wire_bytes / 1024:,.1f} KiB" if result.wire_bytes else "-",
                    f"{result.error:.2%}",
                ]
            rows.append([str(tokens), name, *cells])
    header = ["tokens a rank", "implementation", "time", "speed-up", "sent", "error"]
    team.show(f"{shape_name} ({shape}), forward", header, rows, left=2)
