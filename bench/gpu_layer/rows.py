"""--mode=dispatch: the sort, the gather and the combine alone, beside torch's."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from moekit.bench.gpu_layer.problem import Case, Inputs, Run, judge
from moekit.bench.harness import ceilings, display
from moekit.bench.harness.records import Record
from moekit.bench.harness.timing import Contender, measure
from moekit.bench.peers import torch_moe
from moekit.golden.compare import EXACT, compare
from moekit.golden.gpu_moe import sort_slots
from moekit.kernels import dispatch

_HEADER = ("op", "implementation", "median", "on device", "GB/s", "of copy")


def sweep(cases: Sequence[Case], run: Run) -> list[Record]:
    records = []
    for case in cases:
        try:
            rows = _run_case(case, run)
        except torch.OutOfMemoryError:
            keys = {**case.keys("dispatch", run.dtype), "op": "all"}
            skipped: dict[str, Any] = {"status": "skipped", "reason": "out of memory"}
            rows = [run.recorder.add(case=keys, implementation="moekit", **skipped)]
        print(f"\n{case}\n{display.table(_HEADER, map(_row, rows), left=2)}", flush=True)
        records += rows
    return records


def _run_case(case: Case, run: Run) -> list[Record]:
    inputs, experts = Inputs(case, run, experts=False), case.shape.num_experts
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

    def check(op: str, result: torch.Tensor) -> tuple[float, str | None]:
        if op == "sort":
            return 0.0, compare(result.int(), true_order, EXACT).problem
        slots = torch.as_tensor(true_order, device=x.device).long()
        if op == "gather":
            return 0.0, None if torch.equal(result, x[slots // ids.shape[1]]) else "rows differ"
        terms = rows.float().mul_(weights.flatten()[slots, None])
        y = torch.zeros_like(x, dtype=torch.float32).index_add_(0, slots // ids.shape[1], terms)
        return judge({"y": result}, {"y": y}, run.dtype)

    verdicts = {key: check(key[0], call()) for key, call in calls.items()}
    # These kernels are shorter than their launch from Python, so they are replayed from a graph.
    graph = not run.device.is_cpu
    right = {key: Contender(calls[key], cuda_graph=graph) for key in calls if not verdicts[key][1]}
    timings = measure(
        {**right, **ceilings.contenders(ceilings.copy(run.device))},
        dataclasses.replace(run.schedule, cold_cache=graph),
        device=run.device,
    )
    return [
        run.recorder.add(
            case={**case.keys("dispatch", run.dtype), "op": op},
            implementation=name,
            settings={"cuda_graph": graph, "cold_cache": graph},
            status="wrong" if problem else "ok",
            reason=problem,
            timing=timings.get((op, name)),
            nbytes=None if op == "sort" else x.nbytes + rows.nbytes,
            error=error,
            ceilings=ceilings.rates(timings),
        )
        for (op, name), (error, problem) in verdicts.items()
    ]


def _row(record: Record) -> list[str]:
    names = [record["case"]["op"], record["implementation"]]
    if record["status"] != "ok":
        return [*names, f"{record['status']}: {record['reason']}"]
    on_device = record["device_median_us"] or record["median_us"]
    times = [display.duration(us / 1e6) for us in (record["median_us"], on_device)]
    if record["bytes"] is None:
        return [*names, *times, "-", "-"]
    rate = record["bytes"] / on_device / 1e3
    return [
        *names,
        *times,
        f"{rate:.0f}",
        display.percent(rate / record["ceilings"][ceilings.COPY]),
    ]
