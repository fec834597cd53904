"""Checks and times the CPU expert layer, beside its peers and this machine's limits."""

import dataclasses
import functools
import gc
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path

from absl import flags

from moekit import _cli
from moekit.bench.cpu_moe import tables
from moekit.bench.cpu_moe.plan import Plan
from moekit.bench.cpu_moe.sweep import Sweep
from moekit.bench.harness import display, options
from moekit.bench.harness.runner import Runner
from moekit.bench.harness.timing import Schedule
from moekit.bench.harness.workload import ROUTINGS, LayerWeights, Workload
from moekit.bench.models import real_model
from moekit.bench.peers import ggml, ggml_build, kt_kernel, torch_loop
from moekit.bench.peers.engine import Setup, Variants
from moekit.bench.shapes import SHAPES, Shape
from moekit.kernels.cpu_moe import CpuPool, Tiling, isa_report
from moekit.kernels.formats import WEIGHT_FORMATS

_SHAPE = flags.DEFINE_list("shape", "small", f"Layer shapes: {display.listed(SHAPES)}.")
_SIZES = {
    field: flags.DEFINE_integer(name, None, f"Overrides the shape's {letter}.", lower_bound=1)
    for field, name, letter in (
        ("num_experts", "expert_num", "E"),
        ("top_k", "num_experts_per_tok", "K"),
        ("hidden_size", "hidden_size", "H"),
        ("intermediate_size", "intermediate_size", "I"),
    )
}
_MODEL = flags.DEFINE_string(
    "model", None, "A Hugging Face name or a folder: use its weights, and its routing of real text."
)
_formats = options.define_formats(WEIGHT_FORMATS)
_QLEN = flags.DEFINE_list("qlen", "1,32,512", "Token counts.")
_ROUTING = flags.DEFINE_list("routing", "uniform", f"Any of {display.listed(ROUTINGS)}.")
_LAYER_NUM = flags.DEFINE_integer(
    "layer_num", None, "Layers to rotate through. If unset, enough to leave the cache.", 1
)
_MAX_LEN = flags.DEFINE_integer("max_len", 4096, "The token chunk that bounds scratch.", 1, 2**24)
_THREADS = flags.DEFINE_list("threads", [], "Thread counts. If unset, the pool's own choice.")
_NUMA_NODES = flags.DEFINE_list("numa_nodes", [], "NUMA nodes to spread the layer over.")
_THREADS_PER_NODE = flags.DEFINE_list("threads_per_node", [], "A count for each of --numa_nodes.")
_ISA = flags.DEFINE_list("isa", [], "CPU paths to time side by side. If unset, the best one.")
_TILES = [
    flags.DEFINE_integer(name, None, f"{meaning}; 0 is automatic.", lower_bound=0)
    for name, meaning in (
        ("m_block", "Tokens in a block"),
        ("k_block", "Reduced elements in a block"),
        ("n_block_up_gate", "Gate and up columns in a decode task"),
        ("n_block_down", "Down columns in a decode task"),
        ("n_block_up_gate_prefill", "Gate and up columns in a prefill task"),
        ("n_block_down_prefill", "Down columns in a prefill task"),
        ("prefill_min_tokens", "Tokens from which an expert uses the prefill kernel"),
    )
]
_AUTOTUNE = flags.DEFINE_bool("autotune", False, "Search the tile sizes and save them for reuse.")
_PEERS = flags.DEFINE_list("peers", "torch,ggml,kt_kernel", "Any of these, or none.")
_PEER_THREADS = flags.DEFINE_list(
    "peer_threads", [], "Thread counts for peers to choose from. If unset, n, n - 2 and n / 2."
)
_GGML_TARGET = flags.DEFINE_enum(
    "ggml_target", None, list(ggml_build.TARGETS), "ggml's build. If unset, it follows --isa."
)
_GGML_SCHEDULER = flags.DEFINE_enum("ggml_scheduler", None, ggml.SCHEDULERS, "ggml's threading.")
_schedule = options.define_schedule("warm_up_iter", "test_iter", Schedule(seconds=0.4))
_PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("hardware/*.flags"))}
_HARDWARE = flags.DEFINE_string(
    "hardware", None, f"A preset: {display.listed(_PRESETS)}. If unset, $MOEKIT_HARDWARE."
)
_output = options.define_output()

_MIN_CAPTURED_TOKENS = 256

# A format -> the layers to time in it.
Source = Callable[[str], Workload]


def _apply_preset(name: str) -> None:
    """Makes a preset's values the flags' defaults."""
    if name not in _PRESETS:
        known = display.listed(_PRESETS)
        raise _cli.UsageError(f"the hardware preset {name!r} is not one of {known}")
    for line in flags.FLAGS.read_flags_from_files([f"--flagfile={_PRESETS[name]}"]):
        flag, _, value = line.removeprefix("--").partition("=")
        flags.FLAGS.set_default(flag, value)


def _isas() -> list[str]:
    report = {name: (available, reason) for name, available, reason in isa_report()}
    forced = os.environ.get("MOEKIT_ISA")
    names = list(dict.fromkeys(_ISA.value)) or ([forced] if forced else [])
    for name in names:
        source = f"--isa={name}" if _ISA.value else f"MOEKIT_ISA={name}"
        if name not in report:
            raise _cli.UsageError(f"{source} is not one of {display.listed(report)}")
        if not report[name][0]:
            raise _cli.UsageError(f"{source} cannot run here: {report[name][1]}")
    return names


def _peers(isas: list[str]) -> dict[str, Callable[[Setup], Variants]]:
    target = _GGML_TARGET.value or ("avx2" if isas == ["avx2"] else "native")
    known: dict[str, Callable[[Setup], Variants]] = {
        "torch": torch_loop.variants,
        "ggml": functools.partial(ggml.variants, target=target, scheduler=_GGML_SCHEDULER.value),
        "kt_kernel": kt_kernel.variants,
    }
    return {name: known[name] for name in options.any_of(_PEERS, known)}


def _plan() -> Plan:
    isas = _isas()
    tiles = {flag.name: flag.value for flag in _TILES if flag.value is not None}
    try:
        Tiling(**tiles)
    except ValueError as error:
        raise _cli.UsageError(str(error)) from error
    return Plan(
        formats=_formats(),
        # Ascending, so that the scratch seen after a case is what that case needed.
        token_counts=sorted(options.integers(_QLEN)),
        routings=options.choices(_ROUTING, ROUTINGS),
        isas=isas or [None],
        layer_count=_LAYER_NUM.value,
        max_len=_MAX_LEN.value,
        tiles=tiles,
        autotune=_AUTOTUNE.value,
        peers=_peers(isas),
        peer_threads=options.integers(_PEER_THREADS),
    )


def _pool_makers() -> list[Callable[[], CpuPool]]:
    nodes = options.integers(_NUMA_NODES, minimum=0) or None
    per_node = options.integers(_THREADS_PER_NODE, distinct=False) or None
    counts: list[int | None] = [*options.integers(_THREADS)]
    makers: list[Callable[[], CpuPool]] = [
        functools.partial(CpuPool, count, numa_nodes=nodes, threads_per_node=per_node)
        for count in counts or [None]
    ]
    try:
        for make in makers:
            make()
    except ValueError as error:
        raise _cli.UsageError(str(error)) from error
    return makers


def _synthetic_sources(plan: Plan) -> list[Source]:
    sizes = {field: flag.value for field, flag in _SIZES.items() if flag.value}
    sources: list[Source] = []
    for name in options.choices(_SHAPE, SHAPES):
        shape = dataclasses.replace(SHAPES[name], **sizes)
        name = name if shape == SHAPES[name] else "custom"
        if shape.top_k > shape.num_experts:
            raise _cli.UsageError(f"--num_experts_per_tok is above --expert_num in {shape}")
        for format in plan.formats:
            plan.require_memory(name, shape, format, plan.layers(shape, format))
        sources.append(functools.partial(_synthetic, plan, name, shape))
    return sources


_synthetic_weights = functools.lru_cache(maxsize=1)(LayerWeights.synthetic)


def _synthetic(plan: Plan, name: str, shape: Shape, format: str) -> Workload:
    return Workload(name, [_synthetic_weights(shape)] * plan.layers(shape, format))


def _model_source(plan: Plan, name: str) -> Source:
    for flag in (_SHAPE, _ROUTING, *_SIZES.values()):
        if flag.present:
            raise _cli.UsageError(f"--model decides the shape and routing; drop --{flag.name}")
    display.note(f"loading {name} ...")
    model = real_model.RealModel(name)
    available = len(model.layers)
    if (plan.layer_count or 0) > available:
        raise _cli.UsageError(f"--layer_num={plan.layer_count}, but {name} has {available} layers")
    counts = {
        format: min(plan.layers(model.shape, format, real_routing=True), available)
        for format in plan.formats
    }
    for format, count in counts.items():
        plan.require_memory(name, model.shape, format, count)
    display.note("capturing activations and routing ...")
    text = model.tokenize(real_model.SAMPLE_TEXT)[: max(*plan.token_counts, _MIN_CAPTURED_TOKENS)]
    captured = model.capture(text, max(counts.values()))
    return lambda format: Workload(name, model.layers[: counts[format]], captured[: counts[format]])


def main(argv: list[str]) -> None:
    options.refuse_arguments(argv)
    if preset := _HARDWARE.value or os.environ.get("MOEKIT_HARDWARE"):
        _apply_preset(preset)
    plan, pool_makers = _plan(), _pool_makers()
    runner = Runner("cpu_moe", _output(), _schedule())
    sources = [_model_source(plan, _MODEL.value)] if _MODEL.value else _synthetic_sources(plan)
    for make_pool in pool_makers:
        sweep = Sweep(plan, make_pool, runner)
        for source, format in itertools.product(sources, plan.formats):
            workload = source(format)
            records = sweep.run(workload, format)
            gc.collect()  # One format's weights must be gone before the next is packed.
            print(
                f"\n{workload.name} ({workload.shape}), {format}, "
                f"layers: {len(workload.layers)}, threads: {sweep.threads}"
            )
            print(tables.table(records), flush=True)
    if len(pool_makers) > 1:
        print(f"\nspeed by thread count\n{tables.scaling_table(runner.records)}")
    runner.finish()


if __name__ == "__main__":
    _cli.run(main, ["cpu_moe", *sys.argv[1:]])
