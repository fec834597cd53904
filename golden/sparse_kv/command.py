"""`moekit golden sparse_kv`: the common actions, and --check."""

from pathlib import Path

from absl import flags

from moekit._cli import UsageError, WrongResult
from moekit.golden import actions
from moekit.golden.sparse_kv.check import check_folder

_FAMILY = "sparse_kv"
_CHECK = flags.DEFINE_string(
    "check", None, "sparse_kv: compare the output files in this folder with the case."
)


def main(arguments: list[str]) -> None:
    if _CHECK.value is None:
        actions.list_or_write(_FAMILY, arguments)
        return
    if len(arguments) != 1:
        raise UsageError("--check needs exactly one case")
    (case,) = actions.selected_cases(_FAMILY, arguments)
    folder = Path(_CHECK.value)
    if not _CHECK.value or not folder.is_dir():
        raise UsageError(f"--check: {_CHECK.value!r} is not a folder")
    try:
        faults = check_folder(case.tensors(), folder)
    except (ValueError, MemoryError) as error:
        raise UsageError(f"{case.name}: {error}") from None
    for file, fault in faults.items():
        print(f"{file}: {fault or 'equal'}")
    for file, fault in faults.items():
        if fault:
            raise WrongResult(f"{file}: {fault}")
