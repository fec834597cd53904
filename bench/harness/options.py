"""Flags and flag parsing that the benchmarks share."""

from collections.abc import Callable, Collection
from pathlib import Path

from absl import flags

from moekit._cli import UsageError
from moekit._machine import require_memory
from moekit.bench.harness.display import listed
from moekit.bench.harness.timing import Schedule
from moekit.kernels.formats import FLOAT_PACKED_FORMATS

# What the timer keeps for each round, and for each call.
_ROUND_BYTES, _CALL_BYTES = 500, 40


def define_output() -> Callable[[], Path | None]:
    """Defines --output, and returns the function that reads it."""
    output = flags.DEFINE_string("output", None, "A JSON lines file to append the records to.")
    return lambda: Path(output.value).expanduser() if output.value else None


def define_formats(known: Collection[str] = FLOAT_PACKED_FORMATS) -> Callable[[], list[str]]:
    """Defines --quant_mode, and returns the function that reads it."""
    flag = flags.DEFINE_list("quant_mode", "int8,int4", f"Any of {listed(known)}.")
    return lambda: choices(flag, known)


def define_schedule(
    warm_up_name: str, iterations_name: str, defaults: Schedule
) -> Callable[[], Schedule]:
    """Defines the timing flags under a benchmark's own names, and returns their reader."""
    warm_up = flags.DEFINE_integer(
        warm_up_name, defaults.warm_up, "Untimed calls before the first round.", lower_bound=0
    )
    iterations = flags.DEFINE_integer(
        iterations_name,
        defaults.iterations,
        "Timed calls of each implementation. If unset, --seconds decides.",
        lower_bound=1,
    )
    seconds = flags.DEFINE_float(
        "seconds", defaults.seconds, "Time for each implementation in each case.", lower_bound=0
    )
    flags.register_validator(seconds, lambda value: value < float("inf"), "must be finite")
    rounds = flags.DEFINE_integer(
        "rounds", defaults.rounds, "Turns that each implementation takes.", lower_bound=1
    )

    def read() -> Schedule:
        nbytes = _ROUND_BYTES * rounds.value + _CALL_BYTES * (iterations.value or 0)
        require_memory(
            nbytes, "keeping every time", advice=f"lower --rounds or --{iterations_name}"
        )
        return Schedule(
            warm_up.value, iterations.value, seconds.value, rounds.value, defaults.cold_cache
        )

    return read


def integers(
    flag: flags.FlagHolder[list[str]], *, minimum: int = 1, distinct: bool = True
) -> list[int]:
    """The integers of a list flag, in order."""
    for text in flag.value:
        if not text.isdecimal() or int(text) < minimum:
            raise UsageError(f"--{flag.name} takes integers from {minimum} up, got {text!r}")
    values = list(map(int, _required(flag)))
    return list(dict.fromkeys(values)) if distinct else values


def choices(flag: flags.FlagHolder[list[str]], known: Collection[str]) -> list[str]:
    """The distinct names of a list flag, in order."""
    for name in flag.value:
        if name not in known:
            raise UsageError(f"--{flag.name} takes any of {listed(known)}; got {name!r}")
    return list(dict.fromkeys(_required(flag)))


def any_of(flag: flags.FlagHolder[list[str]], known: Collection[str]) -> list[str]:
    """Like `choices`, but an empty list or `none` chooses nothing."""
    names = choices(flag, [*known, "none"]) if flag.value else []
    return [name for name in names if name != "none"]


def refuse_arguments(argv: list[str]) -> None:
    if argv[1:]:
        raise UsageError(f"unexpected argument {argv[1]!r}; flags are written --name=value")


def _required(flag: flags.FlagHolder[list[str]]) -> list[str]:
    if flag.default and not flag.value:
        raise UsageError(f"--{flag.name} needs at least one value")
    return flag.value
