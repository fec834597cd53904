"""The flags that say which model to read and how, for all the commands that take a model."""

from typing import Any

from absl import flags

from moekit import _cli
from moekit.kernels.formats import DENSE_FORMATS, FLOAT_PACKED_FORMATS, FP8

Flags = dict[str, flags.FlagHolder]

_FORMAT = "What the experts become. Four-bit groups keep their stored values unless this is bf16."
_DENSE_FORMAT = "What attention's projections, shared experts, dense MLPs and the head become."


def _by_name(*holders: flags.FlagHolder) -> Flags:
    return {holder.name: holder for holder in holders}


def values(holders: Flags) -> dict[str, Any]:
    return {name: holder.value for name, holder in holders.items()}


def define_for_reading() -> Flags:
    return _by_name(
        flags.DEFINE_string("gguf_file", None, "A GGUF file to take the weights from."),
        flags.DEFINE_string("revision", None, "The branch, tag or commit on the hub."),
        flags.DEFINE_integer("threads", None, "Default: every usable core.", lower_bound=1),
    )


def define_context(default: int | None, more: str = "") -> flags.FlagHolder:
    text = f"The tokens to have room for. {more}".strip()
    return flags.DEFINE_integer("context", default, text, lower_bound=1)


def _define_adapter() -> flags.FlagHolder:
    return flags.DEFINE_string("adapter", None, "A peft LoRA to merge before quantising.")


def define_for_packing() -> Flags:
    return define_for_reading() | _by_name(
        flags.DEFINE_enum("format", "int8", FLOAT_PACKED_FORMATS, _FORMAT),
        flags.DEFINE_enum(
            "dense_format", None, DENSE_FORMATS, f"{_DENSE_FORMAT} By default they stay exact."
        ),
        _define_adapter(),
    )


def define_for_running() -> Flags:
    own = "or a packed model's own."
    return define_for_reading() | _by_name(
        flags.DEFINE_enum(
            "format", None, [*FLOAT_PACKED_FORMATS, FP8], f"{_FORMAT} Default: int4, {own}"
        ),
        flags.DEFINE_enum(
            "dense_format",
            None,
            [*DENSE_FORMATS, "exact"],
            f"{_DENSE_FORMAT} Default on the CPU: int8, {own}",
        ),
        _define_adapter(),
        define_context(None, "A prompt and its answer may not be longer."),
        flags.DEFINE_string("device", None, "cpu or cuda. Default: the GPU, if there is one."),
        flags.DEFINE_string(
            "dtype", None, "What all else computes in: float32, bfloat16, float16 or auto."
        ),
        flags.DEFINE_string(
            "gpu_experts",
            None,
            "The experts of each layer on the GPU. Default: auto, all that fit.",
        ),
        flags.DEFINE_string(
            "routing_counts", None, "A file from torch.save of what count_routing returned."
        ),
        flags.DEFINE_string(
            "stream_experts",
            None,
            "The share of the CPU's experts that a long prompt runs on the GPU: 0 to 1, or auto.",
        ),
        flags.DEFINE_string("attn_implementation", None, "As in from_pretrained."),
        flags.DEFINE_bool("verify", True, "Check a packed model against its checksums."),
    )


def open_source(argv: list[str], holders: Flags) -> Any:
    """The `Source` that a command's one argument and the flags of `define_for_running` name."""
    if len(argv) != 2 or not argv[1]:
        raise _cli.UsageError(f"give one model: {argv[0]} MODEL")
    options = values(holders)
    for name, number in ("gpu_experts", int), ("stream_experts", float):
        if options[name] not in (None, "auto"):
            try:
                options[name] = number(options[name])
            except ValueError:
                message = f"--{name} must be a number or auto, got {options[name]!r}"
                raise _cli.UsageError(message) from None
    if options["routing_counts"]:
        options["routing_counts"] = _read_counts(options["routing_counts"])
    try:
        from moekit.kernels.models.serving import Source

        return Source(argv[1], **options)
    except (ImportError, ValueError) as error:
        raise _cli.UsageError(str(error)) from error


def _read_counts(path: str) -> Any:
    import torch

    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except OSError:
        raise
    except Exception as error:  # The unpickler has many kinds.
        raise _cli.UsageError(f"{path} is not a tensor from torch.save") from error
