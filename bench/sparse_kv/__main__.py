"""Checks and times select_kv and selected_attention with a cold cache, beside plain torch.

It runs the named golden cases, then their layout at every --batch and --length.
"""

import itertools
import sys
from typing import TYPE_CHECKING

import torch
from absl import flags

from moekit import _cli
from moekit.bench.harness import options
from moekit.bench.harness.devices import Device
from moekit.bench.harness.runner import Runner
from moekit.bench.harness.timing import Schedule
from moekit.bench.peers import vllm_files
from moekit.bench.sparse_kv.cases import PEERS, Cases
from moekit.bench.sparse_kv.workload import DTYPES, FRONT, NAMED, NEAR, Size, Workload

if TYPE_CHECKING:
    from moekit.kernels import CpuPool

_OPS = ("gather", "attention")
_BATCHES = {"cpu": [1, 8], "cuda": [1, 8, 32, 128]}
_LENGTHS = {"cpu": [2048, 32768], "cuda": [4096, 65536]}

_DEVICE = flags.DEFINE_enum("device", None, ["cpu", "cuda"], "If unset, cuda where there is one.")
_OP = flags.DEFINE_list("op", ",".join(_OPS), "What to time.")
_CASES = flags.DEFINE_list("cases", ",".join(NAMED), "Named golden cases, or none.")
_SWEEP = flags.DEFINE_bool("sweep", True, "Also time every --batch at every --length.")
_BATCH = flags.DEFINE_list("batch", [], f"Sequences. If unset, {_BATCHES}.")
_LENGTH = flags.DEFINE_list("length", [], f"Tokens in each sequence. If unset, {_LENGTHS}.")
_SLOTS = flags.DEFINE_integer("slots", 16, "Blocks that each query reads.", FRONT + NEAR)
_DTYPE = flags.DEFINE_enum("dtype", "fp16", list(DTYPES), "The sweep's element type.")
_HEADS = flags.DEFINE_list("heads", "16,128", "Query heads of the attention.")
_PEERS = flags.DEFINE_list(
    "peers",
    "eager,compiled",
    "torch eager or compiled, flashmla, moekit's portable triton kernel, or none.",
)
_VLLM = flags.DEFINE_string("vllm", None, vllm_files.HELP)
_THREADS = flags.DEFINE_integer("threads", None, "CPU threads, for moekit and torch alike.", 1)
_CUDA_GRAPH = flags.DEFINE_bool("cuda_graph", True, "On a GPU, time replays of a CUDA graph.")
_schedule = options.define_schedule(
    "warm_up_iter", "test_iter", Schedule(seconds=0.1, cold_cache=True)
)
_output = options.define_output()


def _sizes(device: torch.device, heads: int) -> list[Size]:
    sizes = [Size.named(name) for name in options.any_of(_CASES, NAMED)]
    if _SWEEP.value:
        batches = options.integers(_BATCH) or _BATCHES[device.type]
        lengths = options.integers(_LENGTH) or _LENGTHS[device.type]
        pairs = itertools.product(batches, lengths)
        sizes += [Size("sweep", _DTYPE.value, *pair, _SLOTS.value) for pair in pairs]
    for flag in (_BATCH, _LENGTH, _SLOTS, _DTYPE):
        if flag.present and not _SWEEP.value:
            raise _cli.UsageError(f"--{flag.name} describes the sweep, which --nosweep leaves out")
    if not sizes:
        raise _cli.UsageError("--cases=none with --nosweep leaves nothing to time")
    for size in sizes:
        size.check(device, heads)
    return sizes


def _pool() -> "CpuPool":
    from moekit.kernels import CpuPool  # Timing a GPU does not need the native CPU module.

    try:
        pool = CpuPool(_THREADS.value)
    except ValueError as error:
        raise _cli.UsageError(str(error)) from error
    torch.set_num_threads(pool.threads)
    return pool


def main(argv: list[str]) -> None:
    options.refuse_arguments(argv)
    device = Device(_DEVICE.value or ("cuda" if torch.cuda.is_available() else "cpu"))
    ops, heads = options.choices(_OP, _OPS), options.integers(_HEADS)
    sizes = _sizes(device.device, max(heads) if "attention" in ops else 0)
    pool = _pool() if device.is_cpu else None
    runner = Runner("sparse_kv", _output(), _schedule(), device)
    peers, vllm = options.any_of(_PEERS, PEERS), vllm_files.find(_VLLM.value)
    cases = Cases(runner, peers, pool, _CUDA_GRAPH.value, vllm)
    for size in sizes:
        workload = Workload.make(size, device.device)
        if "gather" in ops:
            cases.gather(workload)
        if "attention" in ops:
            workload = workload.without_repeats()
            for count in heads:
                cases.attention(workload, count)
        del workload  # Or two caches would be alive while the next is made.
    runner.finish()


if __name__ == "__main__":
    _cli.run(main, ["sparse_kv", *sys.argv[1:]])
