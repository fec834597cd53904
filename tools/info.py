"""Shows which code paths this machine has, or whether a model fits it and how fast it will run.

moekit info
moekit info MODEL [--context=8192]

MODEL is a Hugging Face name, a folder or a GGUF file. No weights are downloaded or read.
"""

import importlib.metadata
import os
from collections.abc import Iterator
from pathlib import Path

import torch

import moekit
from moekit import _cli
from moekit._machine import usable_cpus
from moekit.kernels import cpu_moe
from moekit.kernels.cpu_moe import tuning
from moekit.tools import _model_flags

_MODEL = _model_flags.define_for_reading()
_CONTEXT = _model_flags.define_context(8192)


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


def _paths(forced: str | None) -> Iterator[str]:
    chosen = forced or cpu_moe.available_isas()[0]
    for name, available, reason in cpu_moe.isa_report():
        if not available:
            yield f"  {name:<13}no      {reason}"
        elif name == chosen:
            why = "MOEKIT_ISA names it" if forced else "the best that runs here"
            yield f"  {name:<13}chosen  {why}"
        else:
            yield f"  {name:<13}yes"


def _gpus() -> str:
    names = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    built = any(Path(moekit.__file__).parent.glob("kernels/*/lib*.so"))
    return f"{', '.join(names) or 'none'}; the CUDA library is {'' if built else 'not '}built"


def _show_model(name: str) -> None:
    try:
        from moekit.kernels.models import read_outline
        from moekit.tools._model_info import describe

        outline = read_outline(name, _MODEL["gguf_file"].value, _MODEL["revision"].value)
    except (ImportError, ValueError) as error:
        raise _cli.UsageError(str(error)) from error
    for line in describe(name, outline, _CONTEXT.value, cpu_moe.CpuPool(_MODEL["threads"].value)):
        print(line)


def main(argv: list[str]) -> None:
    if argv[2:]:
        raise _cli.UsageError(f"unexpected argument {argv[2]!r}")
    if argv[1:] == [""]:
        raise _cli.UsageError("the model's name is empty")
    if argv[1:]:
        _show_model(argv[1])
        return
    forced, pool, table = os.environ.get("MOEKIT_ISA"), cpu_moe.CpuPool(), tuning.table_path()
    nodes = ", ".join(f"{count} on node {node}" for node, count in pool.threads_per_node.items())
    print(f"moekit {moekit.__version__}; {', '.join(map(_version, ['torch', 'triton']))}")
    print("CPU paths, best first:", *_paths(forced), sep="\n")
    print(f"Threads: {nodes}, of {len(usable_cpus())} CPUs allowed")
    print(f"Tuning: {table if table.exists() else 'none saved; see bench cpu_moe --autotune'}")
    print(f"GPUs: {_gpus()}")
    if forced and forced not in cpu_moe.available_isas():
        raise _cli.UsageError(f"MOEKIT_ISA={forced} is not a path that runs here")


if __name__ == "__main__":
    _cli.run(main)
