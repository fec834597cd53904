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
from moekit.tools import _model_flags

_MODEL = _model_flags.define_for_packing()
_CALIBRATION_TEXT = flags.DEFINE_string(
    "calibration_text",
    None,
    "A UTF-8 file. Whatever becomes int4 is rounded to suit its inputs on this text. After an "
    "interruption, the same command continues.",
)
_CALIBRATION_TOKENS = flags.DEFINE_integer(
    "calibration_tokens", None, "The most tokens to take from that text. By default 8192."
)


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
    options = _model_flags.values(_MODEL)
    threads = options.pop("threads")
    try:
        pool = CpuPool(threads) if threads else None
        formats = pack_model(
            model,
            destination,
            calibration_text=_CALIBRATION_TEXT.value,
            calibration_tokens=_CALIBRATION_TOKENS.value,
            pool=pool,
            **options,
        )
    except (ValueError, MemoryError) as error:
        raise _cli.UsageError(str(error) or "out of memory") from error
    layers = ", ".join(f"{count} as {name}" for name, count in collections.Counter(formats).items())
    megabytes = sum(path.stat().st_size for path in destination.resolve().iterdir()) / 1e6
    print(f"wrote {destination} ({megabytes:,.1f} MB); expert layers: {layers}")


if __name__ == "__main__":
    _cli.run(main)
