"""Times the GPU MoE layer.

  --mode=sync-probe  a launch, a wait for the GPU, and what such waits cost a masked model
  --mode=layer       the expert layer beside its peers, forward and with backward
  --mode=dispatch    the sort, the gather and the combine alone
  --quant_mode=...   inference in those weight formats, over a sweep of token counts

Every result is checked before it is timed. A speed-up is over the fastest peer.
"""

import dataclasses
import sys

import torch
from absl import flags

from moekit import _cli
from moekit.bench.gpu_moe import dispatch, engines, inference, layer, sync_probe
from moekit.bench.gpu_moe.problem import Case
from moekit.bench.harness import options
from moekit.bench.harness.devices import Device
from moekit.bench.harness.display import listed
from moekit.bench.harness.runner import Runner
from moekit.bench.harness.timing import Schedule
from moekit.bench.peers import vllm_files
from moekit.bench.shapes import SHAPES, Shape

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

_MODE = flags.DEFINE_enum(
    "mode", "sync-probe", ["sync-probe", "layer", "dispatch"], "What to time."
)
_SHAPE = flags.DEFINE_enum(
    "shape", None, list(SHAPES), "A model's sizes. Size flags override them."
)
_HIDDEN = flags.DEFINE_integer("hidden_size", 768, "H.", lower_bound=1)
_WIDTH = flags.DEFINE_integer("intermediate_size", None, "I. If unset, twice H.", lower_bound=1)
_LAYERS = flags.DEFINE_integer("num_hidden_layers", 8, "For the probe's estimate.", lower_bound=1)
_BATCH = flags.DEFINE_integer("batch_size", 8, "Sequences.", lower_bound=1)
_LENGTH = flags.DEFINE_integer("seq_len", 512, "Tokens in a sequence.", lower_bound=1)
_TOKENS = flags.DEFINE_list("tokens", [], "Token counts, in place of batch_size x seq_len.")
_TOP_K = flags.DEFINE_integer("top_k", 1, "Experts for each token.", lower_bound=1)
_EXPERTS = flags.DEFINE_list("experts", "2,4,8,16", "Expert counts.")
_DTYPE = flags.DEFINE_enum("dtype", "bf16", list(_DTYPES), "The type of tokens and weights.")
_DEVICE = flags.DEFINE_enum("device", "cuda", ["cuda", "cpu"], "The CPU runs only the loops.")
_IMPLEMENTATIONS = flags.DEFINE_list(
    "implementations",
    list(layer.IMPLEMENTATIONS),
    f"The layers. With --quant_mode they are {listed(engines.IMPLEMENTATIONS)}.",
)
_FORMATS = flags.DEFINE_list(
    "quant_mode",
    [],
    f"Time inference in any of {listed(engines.FORMATS)}. The defaults are then qwen3-30b, "
    f"{listed(inference.TOKENS)} tokens, --cuda_graph and --cold_cache.",
)
_VLLM = flags.DEFINE_string("vllm", None, vllm_files.HELP)
_MARLIN_VLLM = flags.DEFINE_string("marlin_vllm", None, "Another vLLM, for Marlin alone.")
_PASSES = flags.DEFINE_list("passes", list(layer.PASSES), "train is forward and backward.")
_GRAPH = flags.DEFINE_bool("cuda_graph", False, "Replay each layer from a CUDA graph.")
_COLD = flags.DEFINE_bool("cold_cache", False, "Empty the cache before each call.")
_LIGER_SEARCH = flags.DEFINE_bool("liger_search", False, "Let Liger tune even a stored shape.")
_schedule = options.define_schedule("warmup", "reps", Schedule(warm_up=10, iterations=20))
_output = options.define_output()


def _shapes() -> list[Shape]:
    name = _SHAPE.value or ("qwen3-30b" if _FORMATS.value else None)
    named = SHAPES[name] if name else None
    hidden = named.hidden_size if named and not _HIDDEN.present else _HIDDEN.value
    top_k = named.top_k if named and not _TOP_K.present else _TOP_K.value
    width = _WIDTH.value or (named.intermediate_size if named else 2 * hidden)
    counts = [named.num_experts] if named and not _EXPERTS.present else options.integers(_EXPERTS)
    if top_k > min(counts):
        raise _cli.UsageError(f"--top_k={top_k} is more than {min(counts)} experts")
    return [Shape(experts, top_k, hidden, width) for experts in counts]


def _cases() -> list[Case]:
    counts = options.integers(_TOKENS) or [_BATCH.value * _LENGTH.value]
    if _FORMATS.value and not (_TOKENS.value or _BATCH.present or _LENGTH.present):
        counts = list(inference.TOKENS)
    return [Case(shape, tokens, _DTYPES[_DTYPE.value]) for shape in _shapes() for tokens in counts]


def _runner(*, cold: bool) -> Runner:
    if _DEVICE.value == "cuda" and not torch.cuda.is_available():
        raise _cli.UsageError("this benchmark needs a CUDA GPU, and torch sees none")
    probing = _MODE.value == "sync-probe" and not _FORMATS.value
    if _DEVICE.value == "cpu" and (_GRAPH.value or probing):
        raise _cli.UsageError("--cuda_graph and --mode=sync-probe need --device=cuda")
    device = Device(_DEVICE.value)
    runner = Runner("gpu_moe", _output(), dataclasses.replace(_schedule(), cold_cache=cold), device)
    print(f"{device.describe()['device_name'] or 'CPU'}, torch {torch.__version__}, {_DTYPE.value}")
    return runner


def _time_formats(cases: list[Case]) -> Runner:
    if (_MODE.present and _MODE.value != "layer") or (_PASSES.present and "train" in _PASSES.value):
        raise _cli.UsageError("--quant_mode times only the forward pass of --mode=layer")
    formats, on_gpu = options.choices(_FORMATS, engines.FORMATS), _DEVICE.value == "cuda"
    names = list(engines.IMPLEMENTATIONS)
    if _IMPLEMENTATIONS.present:
        names = options.choices(_IMPLEMENTATIONS, names)
    for format in formats:
        if not any(engines.computes(name, format) for name in names):
            raise _cli.UsageError(f"none of {listed(names)} computes --quant_mode={format}")
    chosen = inference.Options(
        formats,
        names,
        _GRAPH.value if _GRAPH.present else on_gpu,
        vllm_files.find(_VLLM.value),
        vllm_files.find(_MARLIN_VLLM.value or _VLLM.value),
    )
    runner = _runner(cold=_COLD.value if _COLD.present else on_gpu)
    inference.sweep(runner, cases, chosen)
    return runner


def _time_mode(cases: list[Case]) -> Runner:
    layer_options = layer.Options(
        options.choices(_IMPLEMENTATIONS, layer.IMPLEMENTATIONS),
        options.choices(_PASSES, layer.PASSES),
        _GRAPH.value,
        _LIGER_SEARCH.value,
    )
    runner = _runner(cold=_DEVICE.value == "cuda" if _MODE.value == "dispatch" else _COLD.value)
    if _MODE.value == "layer":
        layer.sweep(runner, cases, layer_options)
    elif _MODE.value == "dispatch":
        dispatch.sweep(runner, cases)
    else:
        sync_probe.probe(runner, [shape.num_experts for shape in _shapes()], _LAYERS.value)
    return runner


def main(argv: list[str]) -> None:
    options.refuse_arguments(argv)
    (_time_formats if _FORMATS.value else _time_mode)(_cases()).finish()


if __name__ == "__main__":
    _cli.run(main, ["gpu_moe", *sys.argv[1:]])
