"""Who takes part in timing the gather and the attention, and how each is checked."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from moekit.bench.harness.schema import OURS
from moekit.bench.kv_blocks.workload import LAYOUT, RANK, ROPE, Workload
from moekit.bench.peers import torch_kv
from moekit.golden import sparse_kv as golden
from moekit.golden.compare import EXACT, Comparison, compare
from moekit.kernels import select_kv, selected_attention

if TYPE_CHECKING:
    from moekit.kernels import CpuPool

PEERS = ("eager", "compiled", "triton")
# With keys uniform in [-1, 1], this gives scores a deviation of about 1.
_QUERY_DEVIATION = 1.75
# torch's products return scores in 16 bits. Those that carry the weight are about this large.
_ROUNDED_SCORE = 3.0


@dataclasses.dataclass(frozen=True)
class Entrant:
    call: Callable[[], Any]
    check: Callable[[], Comparison]


@dataclasses.dataclass(frozen=True)
class Contest:
    case: dict[str, Any]
    entrants: dict[str, Entrant]
    nbytes: int
    operations: int | None = None


def _case(op: str, workload: Workload, **more: Any) -> dict[str, Any]:
    size = workload.size
    sizes = {"tokens": size.batch, "length": size.length, "slots": size.slots}
    return {"op": op, "inputs": size.name, "quant_mode": size.dtype, **sizes, **more}


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # Each size gets code of its own, however many came before.
    return torch.compile(function, dynamic=False, fullgraph=True)


def gather(workload: Workload, peers: Collection[str], pool: "CpuPool | None") -> Contest:
    k, v, lengths = out = workload.buffers()
    expected = golden.select_kv(*workload.for_reference, **LAYOUT)

    def entrant(call: Callable[[], Any], results: tuple[Tensor, ...]) -> Entrant:
        def check() -> Comparison:
            for result in results:
                result.fill_(-7)
            call()
            verdicts = [compare(*pair, EXACT) for pair in zip(results, expected, strict=False)]
            return min(verdicts, key=bool)

        return Entrant(call, check)

    ours = functools.partial(select_kv, *workload.tensors, **LAYOUT, out=out, pool=pool)
    entrants = {OURS: entrant(ours, (k, v, lengths))}
    functions: dict[str, Callable[..., Any]] = {}
    if "eager" in peers:
        functions["torch indexing"] = torch_kv.gather
    if "compiled" in peers:
        functions["torch indexing, compiled"] = _compiled(torch_kv.gather)
    for name, function in functions.items():
        call = functools.partial(function, *workload.tensors[:5], k, v, **LAYOUT)
        entrants[name] = entrant(call, (k, v))
    return Contest(_case("gather", workload), entrants, workload.read_bytes + k.nbytes + v.nbytes)


def attention(
    workload: Workload, heads: int, peers: Collection[str], pool: "CpuPool | None"
) -> Contest:
    batch, dtype = workload.size.batch, workload.kv_cache.dtype
    q = workload.kv_cache.new_empty((batch, 1, heads, RANK + ROPE)).normal_(0, _QUERY_DEVIATION)
    expected = golden.selected_attention(q, *workload.for_reference, **LAYOUT)
    out = workload.buffers()

    def entrant(call: Callable[[], Tensor], rounded_score: float = 0.0) -> Entrant:
        tolerance = golden.attention_tolerance(dtype, rounded_score=rounded_score)
        return Entrant(call, lambda: compare(call(), expected, tolerance, dtype=dtype))

    def after_gather(attend: Callable[..., Tensor]) -> Tensor:
        k, v, _ = select_kv(*workload.tensors, **LAYOUT, out=out, pool=pool)
        return attend(q[:, 0], k.unflatten(0, (batch, -1)), v.unflatten(0, (batch, -1)))[:, None]

    fused = functools.partial(selected_attention, q, *workload.tensors, **LAYOUT, pool=pool)
    entrants = {OURS: entrant(fused)}
    if "triton" in peers and q.is_cuda:
        entrants[f"{OURS} triton"] = entrant(functools.partial(fused, backend="triton"))
    functions = dict(torch_kv.ATTENTIONS) if "eager" in peers else {}
    if "compiled" in peers:
        functions["matmul on k, compiled"] = _compiled(torch_kv.ATTENTIONS["matmul on k"])
    for name, function in functions.items():
        call = functools.partial(after_gather, function)
        entrants[f"gather + {name}"] = entrant(call, _ROUNDED_SCORE)

    nbytes = workload.read_bytes + q.nbytes + batch * heads * RANK * q.itemsize
    operations = 2 * workload.size.rows * heads * (2 * RANK + ROPE)
    return Contest(_case("attention", workload, heads=heads), entrants, nbytes, operations)
