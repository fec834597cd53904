"""Prints, as JSON, what programs and scripts can use of the moekit on the import path.

`0.1.0.json` is this program's output for that release, and never changes.
"""

import ast
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import multiprocessing
import re
import runpy
import sys
import typing

from absl import flags

# Each public module, with the public names that are not in its `__all__`.
MODULES = {
    "moekit._cli": "UsageError WrongResult run",
    "moekit.bench.harness.options": "define_output",
    "moekit.bench.harness.records": "Recorder",
    "moekit.bench.harness.timing": "Contender Schedule measure",
    "moekit.golden.compare": "EXACT Comparison Tolerance VacuousToleranceError"
    " assert_close compare measure",
    "moekit.golden.expert_layer": "",
    "moekit.golden.gpu_moe": "",
    "moekit.golden.loader": "load to_torch",
    "moekit.golden.quant_all_reduce": "",
    "moekit.golden.sparse_kv": "",
    "moekit.kernels.collectives": "",
    "moekit.kernels.cpu_moe": "",
    "moekit.kernels.cpu_moe.ceilings": "ReadProbe peak_ops",
    "moekit.kernels.cpu_moe.tuning": "",
    "moekit.kernels.gpu_moe": "",
    "moekit.kernels.models": "",
    "moekit.kernels.sparse_kv": "",
    "moekit.kernels": "",
    "moekit.tools": "verify",
}

# Each command, and the module that runs it under `python -m`.
COMMANDS = {
    "bench all": "moekit.bench.all",
    "bench all_reduce": "moekit.bench.all_reduce",
    "bench build_ggml": "moekit.bench.build_ggml",
    "bench cpu_moe": "moekit.bench.cpu_moe",
    "bench gpu_moe": "moekit.bench.gpu_moe",
    "bench model": "moekit.bench.model",
    "bench quality": "moekit.bench.quality",
    "bench sparse_kv": "moekit.bench.sparse_kv",
    "golden": "moekit.golden.generate",
    "info": "moekit.tools.info",
    "pack": "moekit.tools.pack",
    "report": "moekit.tools.report",
    "verify": "moekit.tools.verify",
}

# Only moekit makes these: their constructors take private types.
_NOT_CONSTRUCTED = ("CpuExperts", "HostCall")
_SPECIAL_METHODS = ("__bool__", "__call__", "__enter__", "__exit__", "__iter__", "__len__")


class _Default:
    """Prints as the value does, or as `...` if that is not a Python expression."""

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        try:
            return ast.unparse(ast.parse(repr(self.value), mode="eval"))
        except SyntaxError:
            return "..."


def parameters(function):
    """Returns the parameter list as it is written in a `def`, without annotations."""
    bare = [
        inspect.Parameter(
            p.name, p.kind, default=p.empty if p.default is p.empty else _Default(p.default)
        )
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(bare))


def _describe(name, value):
    if not inspect.isclass(value):
        yield name, parameters(value) if callable(value) else "value"
        return
    if issubclass(value, Exception):
        yield name, next(c.__name__ for c in value.__mro__ if c.__module__ == "builtins")
        return
    yield name, "class" if name in _NOT_CONSTRUCTED else parameters(value)
    members = {}
    for base in reversed(value.__mro__):
        if base.__module__.startswith("moekit"):
            members |= {member: getattr(value, member, None) for member in vars(base)}
            members |= dict.fromkeys(
                re.findall(r"self\.(\w+)(?:: .+)? = ", inspect.getsource(base))
            )
    if dataclasses.is_dataclass(value):
        members |= dict.fromkeys(field.name for field in dataclasses.fields(value))
    for member, found in sorted(members.items()):
        if not member.startswith("_") or member in _SPECIAL_METHODS:
            yield f"{name}.{member}", parameters(found) if callable(found) else "value"


def _names():
    surface, first_names = {}, {}
    for path, listed in MODULES.items():
        module = importlib.import_module(path)
        section = surface[path] = {}
        for name in sorted({*getattr(module, "__all__", ()), *listed.split()}):
            value = getattr(module, name)
            if path == "moekit.kernels" and id(value) in first_names:
                section[name] = first_names[id(value)]
            else:
                first_names[id(value)] = f"{path}.{name}"
                section.update(_describe(name, value))
    return surface


def _verify_results():
    """The classes that `verify` returns have public members, but no public import path."""
    from moekit.tools import verify

    result, summary = typing.get_args(typing.get_type_hints(verify)["return"])
    _, measurement = typing.get_args(typing.get_type_hints(result)["measurements"])
    classes = {"result": result, "summary": summary, "measurement": measurement}
    members = [pair for name in classes for pair in _describe(name, classes[name])]
    internal = {*classes, "result.from_dict", "result.headline"}
    return {"moekit.tools.verify's results": {k: v for k, v in members if k not in internal}}


def _flags_of(command, module=None):
    """Asks a command for its help, and returns the flags that it has defined by then."""
    from moekit.tools._command import main

    try:
        with contextlib.redirect_stdout(io.StringIO()):
            if module:
                sys.argv = [module, "--help"]
                runpy.run_module(module, run_name="__main__", alter_sys=True)
            else:
                sys.argv = ["moekit", *command.split(), "--help"]
                main()
    except SystemExit as stop:
        if stop.code:
            raise RuntimeError(f"{module or command} --help exited with {stop.code}") from None
    else:
        raise RuntimeError(f"{module or command} ran no command")
    return {
        f"--{flag.name}": _flag(flag)
        for owner, owned in flags.FLAGS.flags_by_module_dict().items()
        if not owner.startswith("absl.")
        for flag in sorted(owned, key=lambda flag: flag.name)
    }


def _flag(flag):
    choices = getattr(flag.parser, "enum_values", None)
    described = f"{'string' if choices else flag.flag_type()} = {flag.default!r}"
    return f"{described} of {' '.join(choices)}" if choices else described


def _commands():
    # Flags are global, so each command gets a process. Forked, it need not import torch again.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        surface = {}
        for command, module in COMMANDS.items():
            found = surface[f"moekit {command}"] = pool.apply(_flags_of, (command,))
            same = pool.apply(_flags_of, (command, module)) == found
            found["python -m"] = module if same else f"{module}, with other flags"
        return surface


def _goldens():
    from moekit.golden import registry

    return {
        f"moekit golden {family}": {
            name: f"seed {case.seed}" for name, case in registry.cases(family).items()
        }
        for family in registry.families()
    }


if __name__ == "__main__":
    print(json.dumps(_names() | _verify_results() | _commands() | _goldens(), indent=2))
