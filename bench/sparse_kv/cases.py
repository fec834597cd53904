"""The implementations of the gather and of the attention, and how each is checked."""

import functools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from moekit.bench.harness import ceilings, display, tables
from moekit.bench.harness.runner import Implementation, Runner, Verdict
from moekit.bench.harness.schema import COPY, OURS, Record, peak_name
from moekit.bench.harness.tables import column, kernel_us
from moekit.bench.harness.timing import TimedCall
from moekit.bench.peers import flash_mla, torch_kv
from moekit.bench.sparse_kv.workload import LAYOUT, RANK, ROPE, Workload
from moekit.golden import sparse_kv as golden
from moekit.golden.compare import EXACT, compare
from moekit.kernels import select_kv, selected_attention

if TYPE_CHECKING:
    from moekit.kernels import CpuPool

PEERS = ("eager", "compiled", "flashmla", "triton")
# With keys uniform in [-1, 1], this gives scores a deviation of about 1.
_QUERY_DEVIATION = 1.75
# torch's products return scores in 16 bits. Those that carry the weight are about this large.
_ROUNDED_SCORE = 3.0
_PEAK = peak_name("bfloat16")
_PEAK_MATRIX_SIZE = 4096


class Cases:
    """`gather` and `attention` each run one case, and print its table."""

    def __init__(
        self,
        runner: Runner,
        peers: Collection[str],
        pool: "CpuPool | None",
        cuda_graph: bool,
        vllm: Path | None = None,
    ) -> None:
        self._runner, self._peers, self._pool, self._vllm = runner, peers, pool, vllm
        self._settings = {"threads": pool.threads} if pool else {"cuda_graph": cuda_graph}
        self._copy, self._peak = ceilings.copy(runner.device), []
        if not runner.device.is_cpu:
            self._peak = [ceilings.matmul(runner.device, torch.bfloat16, _PEAK_MATRIX_SIZE)]

    def gather(self, workload: Workload) -> None:
        k, v, _ = out = workload.buffers()
        expected = golden.select_kv(*workload.for_reference, **LAYOUT)

        def check(name: str, call: Callable[[], Any]) -> Verdict:
            results = out if name == OURS else (k, v)
            for result in results:
                result.fill_(-7)
            call()
            found = [compare(*pair, EXACT) for pair in zip(results, expected, strict=False)]
            return Verdict.of(min(found, key=bool))

        ours = functools.partial(select_kv, *workload.tensors, **LAYOUT, out=out, pool=self._pool)
        calls: dict[str, Callable[[], Any]] = {OURS: ours}
        for name, function in self._torch({"torch indexing": torch_kv.gather}, "torch indexing"):
            calls[name] = functools.partial(function, *workload.tensors[:5], k, v, **LAYOUT)
        nbytes = workload.read_bytes + k.nbytes + v.nbytes
        self._run(workload.size.case("gather"), calls, check, nbytes)

    def attention(self, workload: Workload, heads: int) -> None:
        batch, dtype, pool = workload.size.batch, workload.kv_cache.dtype, self._pool
        q = workload.kv_cache.new_empty((batch, 1, heads, RANK + ROPE)).normal_(0, _QUERY_DEVIATION)
        expected = golden.selected_attention(q, *workload.for_reference, **LAYOUT)
        out = workload.buffers()

        def check(name: str, call: Callable[[], Any]) -> Verdict:
            score = 0.0 if name.startswith(OURS) else _ROUNDED_SCORE
            tolerance = golden.attention_tolerance(dtype, rounded_score=score)
            return Verdict.of(compare(call(), expected, tolerance, dtype=dtype))

        def after_gather(attend: Callable[..., Tensor]) -> Tensor:
            k, v, _ = select_kv(*workload.tensors, **LAYOUT, out=out, pool=pool)
            k, v = k.unflatten(0, (batch, -1)), v.unflatten(0, (batch, -1))
            return attend(q[:, 0], k, v)[:, None]

        fused = functools.partial(selected_attention, q, *workload.tensors, **LAYOUT, pool=pool)
        calls: dict[str, Callable[[], Any]] = {OURS: fused}
        if "triton" in self._peers and q.is_cuda:
            calls[f"{OURS} triton"] = functools.partial(fused, backend="triton")
        if "flashmla" in self._peers and q.is_cuda:
            keys = select_kv(*workload.tensors, **LAYOUT)[0]
            calls["FlashMLA"] = flash_mla.bind(self._vllm, q, keys, RANK)
        for name, function in self._torch(torch_kv.ATTENTIONS, "matmul on k"):
            calls[f"gather + {name}"] = functools.partial(after_gather, function)
        nbytes = workload.read_bytes + q.nbytes + batch * heads * RANK * q.itemsize
        operations = 2 * workload.size.rows * heads * (2 * RANK + ROPE)
        self._run(workload.size.case("attention", heads=heads), calls, check, nbytes, operations)

    def _torch(self, eager: dict[str, Any], compiled: str) -> list[tuple[str, Any]]:
        """Those that --peers asks for: the `eager` functions, and one of them `compiled`."""
        functions = list(eager.items()) if "eager" in self._peers else []
        if "compiled" in self._peers:
            torch.compiler.reset()  # Each size gets code of its own, however many came before.
            function = torch.compile(eager[compiled], dynamic=False, fullgraph=True)
            functions.append((f"{compiled}, compiled", function))
        return functions

    def _run(
        self,
        case: dict[str, Any],
        calls: dict[str, Callable[[], Any]],
        check: Callable[[str, Callable[[], Any]], Verdict],
        nbytes: int,
        operations: int | None = None,
    ) -> None:
        implementations = [
            Implementation(
                name,
                functools.partial(check, name, call),
                TimedCall(call, cuda_graph=bool(self._settings.get("cuda_graph"))),
                settings=self._settings,
                nbytes=nbytes,
                operations=operations,
            )
            for name, call in calls.items()
        ]
        probes = self._copy + (self._peak if operations else [])
        records = self._runner.run(
            case, implementations, probes=probes, label=case["op"], annotate=_add_shares
        )
        title = display.listed([f"{key} {value}" for key, value in case.items()])
        print(f"\n{title}\n{_table(records)}", flush=True)


def _add_shares(implementations: list[Implementation]) -> None:
    """On a GPU, the ceilings are in device time, so the shares are too."""
    for item in implementations:
        if item.timing and item.nbytes:
            seconds = item.timing.kernel_median
            item.extra["share_of_copy"] = item.nbytes / seconds / 1e9 / item.ceilings[COPY]
            if item.operations and (peak := item.ceilings.get(_PEAK)):
                item.extra["share_of_peak"] = item.operations / seconds / 1e12 / peak


def _table(records: list[Record]) -> str:
    figures = {
        "time": tables.duration(kernel_us),
        "/ moekit": column(tables.relative(kernel_us, records[:1]), "{:.2f}x"),
        "wall": tables.duration("median_us"),
        **tables.BANDWIDTH,
        "TFLOPS": column(lambda r: (r["operations"] or 0) / kernel_us(r) / 1e6 or None, "{:.3g}"),
        "of peak": column("share_of_peak", "{:.0%}"),
        "row error": column("error", lambda error: f"{error:.1e}" if error else "exact"),
    }
    limits = [f"{name} {rate:.1f}" for name, rate in records[0]["ceilings"].items()]
    text = tables.table(records, tables.IMPLEMENTATION, figures)
    return f"{text}\nceilings: {display.listed(limits) or '-'}"
