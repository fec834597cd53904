"""Runs every benchmark that this machine supports, into one file of records.

Each runs in a process of its own, and one that fails does not stop the rest.
"""

import importlib.util
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from absl import flags

from moekit import _cli
from moekit._machine import unbound
from moekit.bench.harness import display, options
from moekit.bench.harness.records import Recorder

_DEFAULT_OUTPUT = Path("results.jsonl")
_VERDICTS = {0: "done", 1: "WRONG RESULT", 2: "REFUSED"}
# The runs that each name of --only and --flags stands for. All of one name take the same flags.
_RUNS = {
    "cpu_moe": ["cpu_moe"],
    "gpu_moe": ["gpu_moe --mode=sync-probe", "gpu_moe --mode=dispatch", "gpu_moe --mode=layer"],
    "gpu_experts": ["gpu_moe --quant_mode=bf16,fp8,int4"],
    "sparse_kv": ["sparse_kv --device=cpu", "sparse_kv --device=cuda"],
    "all_reduce": [
        "all_reduce --mode=sweep",
        "all_reduce --mode=layer",
        "all_reduce --mode=training",
        "all_reduce --mode=kernels --device=cpu",
        "all_reduce --mode=kernels --device=cuda",
    ],
    "quality": ["quality"],
    "model": ["model"],
    "gpu_model": ["model --device=cuda"],
}
_NEED_A_MODEL = ("quality", "model")

_MODEL = flags.DEFINE_string(
    "model", None, "A Hugging Face name or a folder, for the benchmarks that need a checkpoint."
)
_ONLY = flags.DEFINE_list("only", [], f"Any of {display.listed(_RUNS)}. If unset, all.")
_FLAGS = flags.DEFINE_multi_string("flags", [], "More flags for one: --flags='cpu_moe --qlen=1'.")
_LIST = flags.DEFINE_bool("list", False, "Only show what would run.")
_output = options.define_output()


def _obstacle(benchmark: str, arguments: list[str]) -> str | None:
    if benchmark == "gpu_moe" or "--device=cuda" in arguments:
        if not torch.cuda.is_available():
            return "needs a CUDA GPU"
        if not importlib.util.find_spec("triton"):
            return "needs Triton"
    if benchmark == "all_reduce" and "--mode=kernels" not in arguments:
        return None if torch.distributed.is_available() else "needs torch.distributed"
    if benchmark in _NEED_A_MODEL and not _MODEL.value:
        return "needs a checkpoint; give --model"
    return None


def _extra_flags() -> dict[str, list[str]]:
    extra: dict[str, list[str]] = {name: [] for name in _RUNS}
    for text in _FLAGS.value:
        try:
            name, *words = shlex.split(text)
            extra[name] += words
        except (ValueError, KeyError) as error:
            raise _cli.UsageError(
                f"--flags takes one of {display.listed(_RUNS)} and then its flags; got {text!r}"
            ) from error
    return extra


def _execute(benchmark: str, arguments: list[str], output: Path) -> int:
    module = f"moekit.bench.{benchmark}"
    # -P: in a checkout, the working directory has a bare `kernels` that transformers would import.
    command = [sys.executable, "-P", "-m", module, *arguments, f"--output={output}"]
    with unbound():
        status = subprocess.run(command).returncode
    if status in (-signal.SIGINT, 128 + signal.SIGINT):
        raise KeyboardInterrupt
    return status


def main(argv: list[str]) -> int:
    options.refuse_arguments(argv)
    chosen, extra = options.choices(_ONLY, _RUNS) or list(_RUNS), _extra_flags()
    output = (_output() or _DEFAULT_OUTPUT).absolute()
    if not _LIST.value:
        Recorder("all", output)  # Refuses a bad path once, not in every benchmark.
    rows, statuses = [], []
    runs = [(name, run.split()) for name in _RUNS if name in chosen for run in _RUNS[name]]
    for name, (benchmark, *own) in runs:
        model = [f"--model={_MODEL.value}"] if _MODEL.value and benchmark in _NEED_A_MODEL else []
        arguments = [*own, *model, *extra[name]]
        title = shlex.join([benchmark, *arguments])
        if obstacle := _obstacle(benchmark, own):
            rows.append([title, f"skipped: {obstacle}"])
        elif _LIST.value:
            rows.append([title, "would run"])
        else:
            print(f"\n== {title}", flush=True)
            start = time.perf_counter()
            statuses.append(status := _execute(benchmark, arguments, output))
            verdict = _VERDICTS.get(status, f"FAILED with status {status}")
            rows.append([title, verdict, display.duration(time.perf_counter() - start)])
    print("\n" + display.table(["benchmark", "outcome", "time" if statuses else ""], rows, left=2))
    if _LIST.value:
        return 0
    if not statuses:
        raise _cli.UsageError(f"nothing in --only={','.join(chosen)} can run here")
    print(f"\nThe records are in {output}. `moekit report` plots them.")
    return 1 if 1 in statuses else 2 if any(statuses) else 0


if __name__ == "__main__":
    _cli.run(main)
