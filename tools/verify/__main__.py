"""Checks a kernel against its PyTorch reference, then times both.

The reference file defines Model, get_inputs() and get_init_inputs(); the candidate file defines
ModelNew. Give two files or two folders, or neither for a built-in Triton example. The code in the
files is run as it is: this is no security sandbox.

Exit status: 0 right; 1 wrong, crashed or timed out; 2 bad usage or a broken reference.
"""

import ast
import dataclasses
import os
import sys
from typing import Any

from absl import flags

from moekit import _cli
from moekit.tools.verify.api import verify
from moekit.tools.verify.options import DTYPES, BadUsage, Options
from moekit.tools.verify.result import Result

_DEFAULT = Options()

flags.DEFINE_string("reference", None, "The reference file or folder. Else $TORCH_CODE_PATH.")
flags.DEFINE_string("candidate", None, "The candidate file or folder. Else $TRITON_CODE_PATH.")
flags.DEFINE_alias("torch_code_path", "reference")
flags.DEFINE_alias("triton_code_path", "candidate")
flags.DEFINE_string("op_name", None, "The name in the report. Else that of the reference file.")
flags.DEFINE_string(
    "device", _DEFAULT.device, "cpu, cuda, npu, or auto for the accelerator if any."
)
flags.DEFINE_list("device_id", None, "The device, or for folders several. Else $DEVICE_ID, or all.")
flags.DEFINE_string("dtype", None, f"Cast float inputs and parameters: {', '.join(DTYPES)}.")
flags.DEFINE_multi_string("set", [], "NAME=VALUE overrides a module-level size in both files.")
flags.DEFINE_integer("seed", _DEFAULT.seed, "The seed of the parameters and the inputs.")
flags.DEFINE_integer("seeds", _DEFAULT.seeds, "Draws of the given inputs to check first.")
flags.DEFINE_list("variants", list(_DEFAULT.variants), "Variants of the inputs to check as well.")
flags.DEFINE_bool("vary_parameters", True, "Randomise parameters that start as ones or zeros.")
flags.DEFINE_bool("backward", False, "Check gradients too, and time forward plus backward.")
flags.DEFINE_bool("train_mode", False, "Run both models in training mode, as KernelBench does.")
flags.DEFINE_bool("allow_tf32", False, "Accept TF32's error, and let the reference use TF32.")
flags.DEFINE_float("row_tolerance", None, "The worst row's relative error. Else derived.")
flags.DEFINE_float("element_tolerance", None, "The worst element's relative error. Else derived.")
flags.DEFINE_integer("run_times", _DEFAULT.run_times, "Timed calls of each side; 0 only checks.")
flags.DEFINE_integer("warmup_times", _DEFAULT.warmup_times, "Untimed calls before those.")
flags.DEFINE_bool("cold_cache", True, "Evict the last-level cache before each timed call.")
flags.DEFINE_bool("compile", False, "Also time the reference under torch.compile.")
flags.DEFINE_float("timeout", _DEFAULT.timeout, "Seconds for any one step, such as loading.")
flags.DEFINE_string("output", None, "A JSON lines file to append to. Folders resume from it.")
flags.DEFINE_string("trace", None, "A Chrome trace to write; for folders, a folder of them.")


def _sizes(assignments: list[str]) -> dict[str, Any]:
    sizes = {}
    for assignment in assignments:
        name, _, text = (part.strip() for part in assignment.partition("="))
        try:
            sizes[name] = ast.literal_eval(text)
        except (SyntaxError, ValueError):
            if not text.isidentifier():
                raise BadUsage(
                    "--set takes NAME=VALUE, such as N=64, shape=(2,3) or mode=sum; "
                    f"got {assignment!r}"
                ) from None
            sizes[name] = {"true": True, "false": False}.get(text, text)
    return sizes


def _device_ids(texts: list[str] | None) -> list[int] | None:
    if texts is None and ":" not in flags.FLAGS.device and os.getenv("DEVICE_ID"):
        texts = os.environ["DEVICE_ID"].split(",")
    if texts is not None and not all(text.strip().isdecimal() for text in texts):
        raise BadUsage(f"a device id is an integer from 0 up, got {','.join(texts)!r}")
    return None if texts is None else [int(text) for text in texts]


def _path(value: str | None, variable: str) -> str | None:
    return (os.getenv(variable) or None) if value is None else value


def main(argv: list[str]) -> int:
    if argv[1:]:
        raise _cli.UsageError(f"unexpected argument {argv[1]!r}; use --reference and --candidate")
    given = flags.FLAGS
    reference = _path(given.reference, "TORCH_CODE_PATH")
    options = {field.name: given[field.name].value for field in dataclasses.fields(Options)}
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")

    def show_progress(result: Result) -> None:
        if reference and os.path.isdir(os.path.expanduser(reference)):
            print(result.headline(), flush=True)

    try:
        outcome = verify(
            reference,
            _path(given.candidate, "TRITON_CODE_PATH"),
            op_name=given.op_name,
            device_id=_device_ids(given.device_id),
            output=given.output,
            trace=given.trace,
            on_result=show_progress,
            **{**options, "set": _sizes(given.set)},
        )
    except BadUsage as error:
        raise _cli.UsageError(str(error)) from error
    if isinstance(outcome, Result) and outcome.status == "broken_reference":
        raise _cli.UsageError(
            outcome.message + (f"; likely cause: {outcome.cause}" if outcome.cause else "")
        )
    print(outcome)
    return outcome.exit_status


if __name__ == "__main__":
    _cli.run(main)
