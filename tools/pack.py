"""Quantises a checkpoint once, into a folder that `load_model` reopens in seconds.

moekit pack MODEL FOLDER [--format=int4] [--dense_format=int8] [--calibration_text=FILE]

MODEL is a Hugging Face name, a checkpoint's folder or a GGUF file. FOLDER must be new or empty.
"""

import collections
import signal
import sys
from pathlib import Path

from absl import flags

from moekit import _cli
from moekit.kernels.formats import DENSE_FORMATS, FLOAT_PACKED_FORMATS

_FORMAT = flags.DEFINE_enum(
    "format",
    "int8",
    FLOAT_PACKED_FORMATS,
    "What the experts become. Four-bit groups keep their stored values unless this is bf16.",
)
_DENSE_FORMAT = flags.DEFINE_enum(
    "dense_format",
    None,
    DENSE_FORMATS,
    "What attention's projections, shared experts, dense MLPs and the head become. By default they "
    "stay exact.",
)
_CALIBRATION_TEXT = flags.DEFINE_string(
    "calibration_text",
    None,
    "A UTF-8 file. Whatever becomes int4 is rounded to suit its inputs on this text. After an "
    "interruption, the same command continues.",
)
_CALIBRATION_TOKENS = flags.DEFINE_integer(
    "calibration_tokens", None, "The most tokens to take from that text. By default 8192."
)
_ADAPTER = flags.DEFINE_string("adapter", None, "A peft LoRA to merge before quantising.")
_GGUF_FILE = flags.DEFINE_string("gguf_file", None, "A GGUF file to take the weights from.")
_REVISION = flags.DEFINE_string("revision", None, "The branch, tag or commit on the hub.")
_THREADS = flags.DEFINE_integer("threads", None, "Threads that quantise.", lower_bound=1)


def main(argv: list[str]) -> None:
    if len(argv) != 3 or not all(argv):
        raise _cli.UsageError("give a model and a folder to write: moekit pack MODEL FOLDER")
    model, destination = argv[1], Path(argv[2]).expanduser()
    try:
        from moekit.kernels import CpuPool
        from moekit.kernels.models import pack_model
    except ImportError as error:
        raise _cli.UsageError(str(error)) from error
    # As an exception, so that the half-written folder is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    source = {"gguf_file": _GGUF_FILE.value, "revision": _REVISION.value}
    source["adapter"] = _ADAPTER.value
    try:
        pool = CpuPool(_THREADS.value) if _THREADS.value else None
        formats = pack_model(
            model,
            destination,
            _FORMAT.value,
            dense_format=_DENSE_FORMAT.value,
            calibration_text=_CALIBRATION_TEXT.value,
            calibration_tokens=_CALIBRATION_TOKENS.value,
            pool=pool,
            **source,
        )
    except (ValueError, MemoryError) as error:
        raise _cli.UsageError(str(error) or "out of memory") from error
    layers = ", ".join(f"{count} as {name}" for name, count in collections.Counter(formats).items())
    megabytes = sum(path.stat().st_size for path in destination.resolve().iterdir()) / 1e6
    print(f"wrote {destination} ({megabytes:,.1f} MB); expert layers: {layers}")


if __name__ == "__main__":
    _cli.run(main)
