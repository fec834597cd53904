"""Shows which code paths this machine has, which one is chosen, and why."""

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


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise _cli.UsageError(f"unexpected argument {argv[1]!r}")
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
