"""--mode=layer: the expert layer beside its peers."""

import dataclasses
import functools
import importlib.util
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from moekit._machine import require_memory
from moekit.bench.gpu_moe.problem import PEER_SLACK, Case, Inputs, Layer, Step, judge
from moekit.bench.harness import ceilings, display, tables
from moekit.bench.harness.runner import OUT_OF_MEMORY, Implementation, Runner, Verdict
from moekit.bench.harness.schema import OURS, Record
from moekit.bench.harness.tables import column
from moekit.bench.harness.timing import TimedCall
from moekit.bench.peers import liger, torch_moe
from moekit.kernels import moe_experts

_LAYERS: dict[str, Layer] = {
    "masked": torch_moe.masked,
    "sorted": torch_moe.sorted_loop,
    "grouped_mm": torch_moe.grouped_mm,
    "grouped_mm_compiled": torch_moe.grouped_mm,
    "liger": liger.layer,
    "moekit_triton": functools.partial(moe_experts, backend="triton"),
    "moekit": moe_experts,
}
IMPLEMENTATIONS = tuple(_LAYERS)
PASSES = ("forward", "train")

_RUN_ON_CPU = ("masked", "sorted", "moekit")
_WAITS = "waits for the GPU, so it cannot be captured"


@dataclasses.dataclass(frozen=True)
class Options:
    implementations: Sequence[str]
    passes: Sequence[str]
    cuda_graph: bool
    liger_search: bool


def _needed_bytes(case: Case, train: bool, on_cpu: bool) -> int:
    """The inputs and the float32 reference. On a GPU, an implementation may run out by itself."""
    shape, slots = case.shape, case.tokens * case.shape.top_k
    weights, x = shape.num_experts * shape.weights_per_expert, case.tokens * shape.hidden_size
    slot = 2 * shape.hidden_size + 4 * shape.intermediate_size
    if train:
        reference = 10 * weights + 16 * x + 4 * slots * slot
    else:  # It holds one expert's rows at a time.
        reference = 4 * weights + 8 * x + 4 * slots * slot // shape.num_experts
    return case.input_bytes + 2 * weights + reference + (2 * slots * slot if on_cpu else 0)


def sweep(runner: Runner, cases: Sequence[Case], options: Options) -> None:
    for case, name in itertools.product(cases, options.passes):
        needed = _needed_bytes(case, name == "train", runner.device.is_cpu)
        require_memory(needed, f"--passes={name} at {case}", runner.device.device)
    limits = {}
    if not runner.device.is_cpu:
        probes = [*ceilings.copy(runner.device), ceilings.matmul(runner.device, cases[0].dtype)]
        limits = ceilings.rates(runner.time(ceilings.calls(probes), "finding the ceilings"))
        del probes
        print("Ceilings: " + ", ".join(f"{name} {rate:.0f}" for name, rate in limits.items()))
    for case, name in itertools.product(cases, options.passes):
        keys, train = {**case.keys("layer"), "pass": name}, name == "train"
        implementations = _implementations(runner, case, train, options, limits)
        records = runner.run(keys, implementations, label=f"{case} {name}")
        title = "forward and backward" if train else name
        print(f"\n{case}, {title}\n{_table(records)}", flush=True)


def _implementations(
    runner: Runner, case: Case, train: bool, options: Options, limits: Mapping[str, float]
) -> Iterator[Implementation]:
    on_cpu, obstacle, nbytes = runner.device.is_cpu, None, None
    operations = case.shape.operations(case.tokens) * (3 if train else 1)
    try:
        inputs = Inputs(case, runner.device.device)
        reference = inputs.reference(train)
        if not train:
            weights = len(inputs.ids.unique()) * case.shape.weights_per_expert
            nbytes = weights * case.dtype.itemsize + 2 * inputs.x.nbytes
    except torch.OutOfMemoryError:
        obstacle, reference = OUT_OF_MEMORY, {}

    def check(name: str, step: Step, settings: dict[str, Any]) -> Verdict:
        if name == "liger":
            settings["tuning"] = liger.configure(case.shape, search=options.liger_search)
            if settings["tuning"] == "searched":
                display.note("Liger is tuning itself, which takes minutes for a new shape.")
        slack = 1.0 if name.startswith(OURS) else PEER_SLACK
        verdict = judge(step(), reference, case.dtype, slack)
        costs = {} if on_cpu else step.footprint()
        waits = _WAITS if options.cuda_graph and costs["syncs"] else None
        return Verdict(verdict.error, verdict.problem, waits, costs)

    for name in options.implementations:
        settings = {"cuda_graph": options.cuda_graph, "cold_cache": runner.schedule.cold_cache}
        reason = obstacle or _obstacle(name, on_cpu)
        item = Implementation(name.replace("moekit_", "moekit "), Verdict(obstacle=reason))
        item.settings, item.ceilings = settings, limits
        item.nbytes, item.operations = nbytes, operations
        if not reason:
            step = inputs.bind(_build(name), train)
            item.check = functools.partial(check, name, step, settings)
            item.call = TimedCall(step, cuda_graph=options.cuda_graph)
        yield item
    reference.clear()  # All are checked by now, and timing may need its memory.


def _obstacle(name: str, on_cpu: bool) -> str | None:
    if on_cpu and name not in _RUN_ON_CPU:
        return "needs a GPU"
    if name == "liger" and not importlib.util.find_spec("liger_kernel"):
        return "not installed: pip install liger-kernel"
    return None


def _build(name: str) -> Layer:
    if not name.endswith("_compiled"):
        return _LAYERS[name]
    torch.compiler.reset()  # A long sweep would pass the limit on recompiling.
    return torch.compile(_LAYERS[name], fullgraph=True, dynamic=False)


def _name(record: Record) -> str:
    untuned = record["settings"].get("tuning") == "untuned"
    return f"{record['implementation']}{' (untuned)' if untuned else ''}"


def _table(records: Sequence[Record]) -> str:
    figures = {
        **{name: tables.duration(f"{name}_us") for name in ("median", "min", "max")},
        "TFLOPS": column("flops_TFLOPS", "{:.1f}"),
        "GB/s": column("bandwidth_GBs", "{:.0f}"),
        "peak": column("peak_bytes", display.size),
        "kept": column("kept_bytes", display.size),
        "syncs": column("syncs"),
        "error": column("error", "{:.4f}"),
        "speed-up": tables.speedup(r for r in records if not r["implementation"].startswith(OURS)),
    }
    if records[0]["settings"]["cuda_graph"]:
        figures["on device"] = tables.duration("device_median_us")
        figures["of copy"] = tables.BANDWIDTH["of copy"]
    return tables.table(records, {"implementation": _name}, figures)
