"""Lists and writes golden cases.

moekit golden                  list every family and case
moekit golden FAMILY           list its cases with their parameters
moekit golden FAMILY CASE...   write each to OUTPUT_DIR/CASE/
"""

from absl import flags

from moekit import _cli
from moekit.golden import actions, registry

# Imported here because their flags must exist before the command line is parsed.
_COMMANDS = {family: registry.command(family) for family in registry.families()}


def main(argv: list[str]) -> None:
    if len(argv) == 1:
        _refuse_flags_of_others(None)
        actions.list_cases(list(_COMMANDS))
        return
    family, arguments = argv[1].replace("-", "_"), argv[2:]
    if family not in _COMMANDS:
        raise _cli.UsageError(f"unknown family {family!r}; choose from {', '.join(_COMMANDS)}")
    _refuse_flags_of_others(family)
    if command := _COMMANDS[family]:
        command.main(arguments)
    else:
        actions.list_or_write(family, arguments)


def _refuse_flags_of_others(family: str | None) -> None:
    for owner, command in _COMMANDS.items():
        if command and owner != family:
            for flag in flags.FLAGS.get_flags_for_module(command):
                if flag.present:
                    raise _cli.UsageError(f"--{flag.name} belongs to `moekit golden {owner}`")


if __name__ == "__main__":
    _cli.run(main)
