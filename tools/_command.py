"""The `moekit` command: finds a sub-command's module and runs its `main`."""

import importlib
import signal
import sys
from pathlib import Path
from typing import NamedTuple, NoReturn

import moekit
from moekit import _cli


class Command(NamedTuple):
    module: str
    summary: str


COMMANDS = {
    "chat": Command("tools.chat", "talk with a model in the terminal"),
    "serve": Command("tools.serve", "serve a model over OpenAI's API"),
    "bench cpu_moe": Command("bench.cpu_moe", "time the CPU expert layer"),
    "bench gpu_moe": Command("bench.gpu_moe", "time the GPU MoE layer"),
    "bench sparse_kv": Command("bench.sparse_kv", "time selected-block gather and attention"),
    "bench all_reduce": Command("bench.all_reduce", "time the quantised all-reduce"),
    "bench model": Command("bench.model", "time a whole model"),
    "bench quality": Command("bench.quality", "measure what quantisation costs a real model"),
    "bench build_ggml": Command("bench.build_ggml", "build ggml for this CPU, as a peer"),
    "bench all": Command("bench.all", "run every benchmark that this machine supports"),
    "golden": Command("golden.generate", "list and write golden cases"),
    "verify": Command("tools.verify", "check and time a kernel against its reference"),
    "report": Command("tools.report", "turn benchmark records into a page and plots"),
    "pack": Command("tools.pack", "quantise and store a checkpoint's experts"),
    "info": Command("tools.info", "show what this machine supports, or whether a model fits it"),
}


def _entry_module(command: Command) -> str | None:
    """The module that holds `main`, found on disk because importing one can take seconds."""
    path = Path(moekit.__file__).parent.joinpath(*command.module.split("."))
    if (path / "__main__.py").exists():
        return f"moekit.{command.module}.__main__"
    if (path / "__init__.py").exists() or path.with_suffix(".py").exists():
        return f"moekit.{command.module}"
    return None


def _listing(names: list[str]) -> str:
    rows = [f"  {name:<18}{COMMANDS[name].summary}" for name in names]
    footer = "`moekit COMMAND --help` lists a command's flags."
    return "\n".join(["usage: moekit COMMAND [flags]", "", *rows, "", footer])


def _answer_without_command(arguments: list[str], names: list[str]) -> None:
    if arguments == ["--version"]:
        print(f"moekit {moekit.__version__}")
        return
    words = [word for word in arguments if word not in ("-h", "--help", "help")]
    group = [name for name in names if words and name.startswith(words[0] + " ")]
    if not words or (group and len(words) == 1 and words != arguments):
        print(_listing(group or names))
        return
    typed = " ".join(words[: 2 if group else 1])
    raise _cli.UsageError(f"{typed!r} is not a command; choose from: {', '.join(group or names)}")


def main() -> NoReturn:
    arguments = sys.argv[1:]
    modules = {name: found for name in COMMANDS if (found := _entry_module(COMMANDS[name]))}
    for name, module in modules.items():
        words = [word.replace("-", "_") for word in arguments[: len(name.split())]]
        if words == name.split():
            try:
                command_main = importlib.import_module(module).main
            except KeyboardInterrupt:
                sys.exit(128 + signal.SIGINT)
            _cli.run(command_main, [f"moekit {name}", *arguments[len(words) :]])
    _cli.run(lambda _: _answer_without_command(arguments, list(modules)), ["moekit"])


if __name__ == "__main__":
    main()
