"""`moekit golden quant_all_reduce`: named cases, or CANN's twelve positional arguments."""

import sys

from absl import flags

from moekit._cli import UsageError
from moekit.golden import actions, registry
from moekit.golden.case import Case, check_name
from moekit.golden.collectives.cases import build

_FAMILY = "quant_all_reduce"
_ARGUMENT_COUNT = 12
_USAGE = (
    'case_name bs hidden_size "lo hi" x_type "lo hi" scale_type output_type ranksize reduce_op'
    " mxfp seed"
)
_SWITCH = {"0": False, "1": True, "false": False, "true": True}


def main(arguments: list[str]) -> None:
    known = registry.cases(_FAMILY)
    if len(arguments) <= 1 or all(name in known for name in arguments[:2]):
        actions.list_or_write(_FAMILY, arguments)
        return
    if len(arguments) != _ARGUMENT_COUNT:
        raise UsageError(
            f"expected names of cases, or the {_ARGUMENT_COUNT} arguments {_USAGE};"
            f" got {len(arguments)} arguments"
        )
    if any(flags.FLAGS[name].present for name in ("all", "seed", "set")):
        raise UsageError("--all, --seed and --set apply only to named cases")
    try:
        case = _parse(*arguments)
    except ValueError as error:
        raise UsageError(error) from None
    actions.write(case)


def _parse(
    name: str,
    bs: str,
    hidden_size: str,
    x_range: str,
    x_type: str,
    scale_range: str,
    scale_type: str,
    output_type: str,
    ranksize: str,
    reduce_op: str,
    mxfp: str,
    seed: str,
) -> Case:
    check_name(name)
    if mxfp.lower() not in _SWITCH:
        raise ValueError(f"mxfp must be 0 or 1, got {mxfp!r}")
    params = {
        "bs": _integer("bs", bs),
        "hidden_size": _integer("hidden_size", hidden_size),
        "x_range": _range(x_range),
        "x_type": x_type,
        "scale_range": _range(scale_range),
        "scale_type": scale_type,
        "output_type": output_type,
        "ranksize": _integer("ranksize", ranksize),
        "reduce_op": reduce_op.lower(),
        "mxfp": _SWITCH[mxfp.lower()],
    }
    folder = f"quantallreduce_{name}_{params['bs']}_{params['hidden_size']}"
    return Case(folder, _integer("seed", seed), build, params)


def _integer(argument: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{argument} must be an integer, got {text!r}") from None


def _range(text: str) -> list[float]:
    try:
        low, high = map(float, text.split())
    except ValueError:
        raise ValueError(f'a range is two numbers, as in "-1 1"; got {text!r}') from None
    # The manifest is JSON, which has no infinity. Either way the type's own limit applies.
    return [min(max(bound, -sys.float_info.max), sys.float_info.max) for bound in (low, high)]
