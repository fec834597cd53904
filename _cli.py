"""Runs a command's `main`: flag parsing, the working directory and the exit status."""

import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

from absl import flags

from moekit._machine import is_out_of_memory

Main = Callable[[list[str]], int | None]

_HELP_FLAGS = frozenset({"-h", "-help", "--help", "--helpshort", "--helpfull"})
# A letter must follow the dashes, so "-1" and "-2.5 2.5" are positional arguments.
_FLAG = re.compile(r"--?([A-Za-z][\w-]*)(=.*)?", re.DOTALL)


class UsageError(Exception):
    """Bad usage or input: one line on stderr, exit status 2."""


class WrongResult(Exception):
    """A result failed its check: one line on stderr, exit status 1."""


def run(main: Main, argv: Sequence[str] | None = None) -> NoReturn:
    """Parses the absl flags, calls `main([program, *positional arguments])` and exits.

    `argv` defaults to `sys.argv`; its first item names the program in messages.
    """
    path, *arguments = sys.argv if argv is None else argv
    program = os.path.basename(path).removesuffix(".py")
    try:
        status = _call(main, program, arguments)
        sys.stdout.flush()  # A closed pipe must surface here, not at interpreter exit.
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    except WrongResult as error:
        _complain(program, "wrong result", error)
        status = 1
    except (UsageError, flags.Error, OSError) as error:
        _complain(program, "error", error)
        status = 2
    except Exception as error:
        if is_out_of_memory(error):
            _complain(program, "error", error if str(error) else MemoryError("out of memory"))
            status = 2
        else:
            traceback.print_exc()
            status = os.EX_SOFTWARE  # Python's own status, 1, would read as a wrong result.
    sys.exit(status)


def _call(main: Main, program: str, arguments: list[str]) -> int:
    # Popped, so that a child process started in another directory stays there.
    if caller_directory := os.environ.pop("BUILD_WORKING_DIRECTORY", None):
        os.chdir(caller_directory)
    options, positional = _split(flags.FLAGS.read_flags_from_files(arguments))
    if _HELP_FLAGS.intersection(options):
        print(_help(main, program))
        return 0
    flags.FLAGS([program, *options])
    return main([program, *positional]) or 0


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Separates flags, respelled as absl's `--a_b=value`, from positional arguments."""
    options: list[str] = []
    positional: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--":
            positional.extend(remaining)
        elif argument in _HELP_FLAGS:
            options.append(argument)
        elif match := _FLAG.fullmatch(argument):
            name, value = match[1].replace("-", "_"), match[2] or ""
            if name not in flags.FLAGS:
                if name.startswith("no_") and name[3:] in flags.FLAGS:
                    name = "no" + name[3:]
            elif not value and not flags.FLAGS[name].boolean:
                following = next(remaining, None)
                if following is None or following.startswith("--"):
                    raise UsageError(f"--{name} needs a value")
                value = "=" + following
            options.append(f"--{name}{value}")
        else:
            positional.append(argument)
    return options, positional


def _help(main: Main, program: str) -> str:
    sections = [f"usage: {program} [flags]", (sys.modules[main.__module__].__doc__ or "").strip()]
    # Each module's help opens with its Python name, which means nothing to a user.
    flag_lines = [
        line
        for module in flags.FLAGS.flags_by_module_dict()
        if not module.startswith("absl.")
        for line in flags.FLAGS.module_help(module).splitlines()[2:]
    ]
    if flag_lines:
        sections.append("\n".join(["flags (--a-b and --a_b are the same):", *flag_lines]))
    return "\n\n".join(filter(None, sections))


def _complain(program: str, kind: str, error: Exception) -> None:
    print(f"{program}: {kind}: {' '.join(str(error).split())}", file=sys.stderr)
