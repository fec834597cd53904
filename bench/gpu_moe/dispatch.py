"""--mode=dispatch: the sort, the gather and the combine alone, beside torch's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from moekit._machine import require_memory
from moekit.bench.gpu_moe.problem import Case, Inputs, judge
from moekit.bench.harness import ceilings, tables
from moekit.bench.harness.devices import Device
from moekit.bench.harness.runner import OUT_OF_MEMORY, Implementation, Runner, Verdict
from moekit.bench.harness.schema import OURS
from moekit.bench.harness.timing import TimedCall
from moekit.bench.peers import torch_moe
from moekit.golden.compare import EXACT, compare
from moekit.golden.gpu_moe import sort_slots
from moekit.kernels import dispatch

_NAMES = {"op": tables.column("op"), **tables.IMPLEMENTATION}
_TIMES = {"median": tables.duration("median_us"), "on device": tables.duration(tables.kernel_us)}


def sweep(runner: Runner, cases: Sequence[Case]) -> None:
    for case in cases:
        shape, slots = case.shape, case.tokens * case.shape.top_k
        # The rows, and the check's float32 copies of them and of the result.
        needed = case.input_bytes + (6 * slots + 12 * case.tokens) * shape.hidden_size + 48 * slots
        require_memory(needed, str(case), runner.device.device)
        require_memory(32 * slots + 150 * shape.num_experts, f"the reference's sort of {case}")
    for case in cases:
        try:
            implementations = _implementations(case, runner.device)
            probes = ceilings.copy(runner.device)
        except torch.OutOfMemoryError:
            skipped = Implementation(OURS, Verdict(obstacle=OUT_OF_MEMORY), case={"op": "all"})
            implementations, probes = [skipped], []
        records = runner.run(case.keys("dispatch"), implementations, probes=probes)
        del implementations, probes  # The next case may need their memory.
        print(f"\n{case}\n{tables.table(records, _NAMES, _TIMES | tables.BANDWIDTH)}", flush=True)


def _implementations(case: Case, device: Device) -> list[Implementation]:
    inputs, experts = Inputs(case, device.device, experts=False), case.shape.num_experts
    x, ids, weights = inputs.x, inputs.ids, inputs.weights
    plan, (order, inverse, _) = dispatch(ids, experts), torch_moe.sort(ids, experts)
    rows = torch.randn(ids.numel(), x.shape[1], dtype=x.dtype, device=x.device)
    calls: dict[tuple[str, str], Callable[[], Any]] = {
        ("sort", "torch"): lambda: torch_moe.sort(ids, experts)[0],
        ("sort", "moekit"): lambda: dispatch(ids, experts).order,
        ("gather", "torch"): lambda: torch_moe.gather(x, order, inverse),
        ("gather", "moekit"): lambda: plan.gather(x),
        ("combine", "torch"): lambda: torch_moe.combine(rows, weights, order, inverse),
        ("combine", "moekit"): lambda: plan.combine(rows, weights),
    }
    true_order = sort_slots(ids, experts)["order"]

    def check(op: str, call: Callable[[], Any]) -> Verdict:
        result = call()
        if op == "sort":
            return Verdict(0.0, compare(result.int(), true_order, EXACT).problem)
        slots = torch.as_tensor(true_order, device=x.device).long()
        if op == "gather":
            equal = torch.equal(result, x[slots // ids.shape[1]])
            return Verdict(0.0, None if equal else "rows differ")
        terms = rows.float().mul_(weights.flatten()[slots, None])
        y = torch.zeros_like(x, dtype=torch.float32).index_add_(0, slots // ids.shape[1], terms)
        return judge({"y": result}, {"y": y}, case.dtype)

    # These kernels are shorter than their launch from Python, so they are replayed from a graph.
    graph = not device.is_cpu
    return [
        Implementation(
            name,
            functools.partial(check, op, call),
            TimedCall(call, cuda_graph=graph),
            case={"op": op},
            settings={"cuda_graph": graph, "cold_cache": graph},
            nbytes=None if op == "sort" else x.nbytes + rows.nbytes,
        )
        for (op, name), call in calls.items()
    ]
