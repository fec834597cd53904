"""--mode=layer: the expert layer beside its peers."""

import dataclasses
import functools
import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moekit.bench.gpu_layer.footprint import footprint
from moekit.bench.gpu_layer.problem import Case, Inputs, Layer, Run, Step, judge
from moekit.bench.harness import ceilings, display
from moekit.bench.harness.records import Record, Status
from moekit.bench.harness.timing import Contender, measure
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
# The peers round every intermediate, and some add in 16 bits.
_PEER_SLACK = 3.0
_OUT_OF_MEMORY = "out of memory"
_HEADER = "implementation median min max TFLOPS GB/s peak kept syncs error speed-up".split()  # noqa: SIM905


@dataclasses.dataclass(frozen=True)
class Options:
    implementations: Sequence[str]
    passes: Sequence[str]
    cuda_graph: bool
    liger_search: bool


@dataclasses.dataclass
class _Entry:
    """An implementation in one case. It has a step only while it is fit to be timed."""

    name: str
    settings: dict[str, Any]
    step: Step | None = None
    status: Status = "skipped"
    reason: str | None = None
    error: float | None = None
    costs: Mapping[str, int] = dataclasses.field(default_factory=dict)


def sweep(cases: Sequence[Case], run: Run, options: Options) -> list[Record]:
    limits = _ceilings(run)
    if limits:
        print("Ceilings: " + ", ".join(f"{name} {rate:.0f}" for name, rate in limits.items()))
    records = []
    for case in cases:
        for name in options.passes:
            rows = _run_case(case, name, run, options, limits)
            title = "forward and backward" if name == "train" else name
            print(f"\n{case}, {title}\n{_table(rows)}", flush=True)
            records += rows
    return records


def _ceilings(run: Run) -> dict[str, float]:
    if run.device.is_cpu:
        return {}
    probes = [*ceilings.copy(run.device), ceilings.matmul(run.device, run.dtype)]
    return ceilings.rates(measure(ceilings.contenders(probes), run.schedule, device=run.device))


def _run_case(
    case: Case, pass_name: str, run: Run, options: Options, limits: Mapping[str, float]
) -> list[Record]:
    train = pass_name == "train"
    shared = {"cuda_graph": options.cuda_graph, "cold_cache": run.schedule.cold_cache}
    entries = [_Entry(name, dict(shared)) for name in options.implementations]
    timings, nbytes = {}, None
    try:
        inputs = Inputs(case, run)
        reference = inputs.reference(train)
        for entry in entries:
            _prepare(entry, case, inputs, reference, run, options)
        del reference
        contenders = {
            entry.name: Contender(entry.step, cuda_graph=options.cuda_graph)
            for entry in entries
            if entry.step
        }
        timings = measure(contenders, run.schedule, device=run.device, label=f"{case} {pass_name}")
        if not train:
            weights = len(inputs.ids.unique()) * case.shape.weights_per_expert
            nbytes = weights * run.dtype.itemsize + 2 * inputs.x.nbytes
    except torch.OutOfMemoryError:
        for entry in entries:
            if entry.reason is None:
                entry.status, entry.reason = "skipped", _OUT_OF_MEMORY
    return [
        run.recorder.add(
            case={**case.keys("layer", run.dtype), "pass": pass_name},
            implementation=entry.name.replace("moekit_", "moekit "),
            settings=entry.settings,
            status=entry.status,
            reason=entry.reason,
            timing=timings.get(entry.name),
            nbytes=nbytes,
            operations=case.shape.operations(case.tokens) * (3 if train else 1),
            error=entry.error,
            ceilings=limits,
            extra=entry.costs,
        )
        for entry in entries
    ]


def _obstacle(name: str, run: Run) -> str | None:
    if run.device.is_cpu and name not in _RUN_ON_CPU:
        return "needs a GPU"
    if name == "liger" and not importlib.util.find_spec("liger_kernel"):
        return "not installed: pip install liger-kernel"
    return None


def _build(entry: _Entry, case: Case, options: Options) -> Layer:
    layer = _LAYERS[entry.name]
    if entry.name == "liger":
        entry.settings["tuning"] = liger.configure(case.shape, search=options.liger_search)
        if entry.settings["tuning"] == "searched":
            display.note("Liger is tuning itself, which takes minutes for a new shape.")
    if entry.name.endswith("_compiled"):
        torch.compiler.reset()  # A long sweep would pass the limit on recompiling.
        return torch.compile(layer, fullgraph=True, dynamic=False)
    return layer


def _prepare(
    entry: _Entry,
    case: Case,
    inputs: Inputs,
    reference: Mapping[str, Tensor],
    run: Run,
    options: Options,
) -> None:
    """Runs an implementation once, checks it and measures its footprint."""
    entry.reason = _obstacle(entry.name, run)
    if entry.reason:
        return
    ours = entry.name.startswith("moekit")
    try:
        step = inputs.bind(_build(entry, case, options), train="d_x" in reference)
        entry.error, entry.reason = judge(
            step(), reference, run.dtype, 1.0 if ours else _PEER_SLACK
        )
        entry.costs = {} if run.device.is_cpu else footprint(step)
    except torch.OutOfMemoryError:
        entry.reason = _OUT_OF_MEMORY
        return
    except Exception as error:
        if ours:
            raise
        entry.reason = f"failed: {type(error).__name__}: " + str(error).partition("\n")[0]
        return
    if entry.reason:
        entry.status = "wrong"
    elif options.cuda_graph and entry.costs["syncs"]:
        entry.reason = "waits for the GPU, so it cannot be captured"
    else:
        entry.status, entry.step = "ok", step


def _table(records: Sequence[Record]) -> str:
    timed = [record for record in records if record["status"] == "ok"]
    peers = [r["median_us"] for r in timed if not r["implementation"].startswith("moekit")]
    text = display.table(_HEADER, [_row(record, min(peers, default=None)) for record in records])
    for record in timed:
        if record["implementation"] == "moekit" and record["settings"]["cuda_graph"]:
            text += f"\nmoekit on the device: {display.duration(record['device_median_us'] / 1e6)}"
            if record["bytes"]:
                rate = record["bytes"] / record["device_median_us"] / 1e3
                share = display.percent(rate / record["ceilings"][ceilings.COPY])
                text += f", {rate:.0f} GB/s, {share} of copy bandwidth"
    return text


def _row(record: Record, fastest_peer_us: float | None) -> list[str]:
    name = record["implementation"]
    if record["settings"].get("tuning") == "untuned":
        name += " (untuned)"
    if record["status"] != "ok":
        return [name, f"{record['status']}: {record['reason']}"]
    return [
        name,
        *(display.duration(record[key] / 1e6) for key in ("median_us", "min_us", "max_us")),
        f"{record['flops_TFLOPS']:.1f}",
        f"{record['bandwidth_GBs']:.0f}" if record["bytes"] else "-",
        *(
            display.size(record[key]) if key in record else "-"
            for key in ("peak_bytes", "kept_bytes")
        ),
        str(record.get("syncs", "-")),
        f"{record['error']:.4f}",
        f"{fastest_peer_us / record['median_us']:.2f}" if fastest_peer_us else "-",
    ]
