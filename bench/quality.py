"""Measures what quantising every expert costs a real model: KL from float32, top-1 agreement."""

import os
from collections.abc import Callable
from pathlib import Path

import torch
from absl import flags

from moekit import _cli
from moekit.bench.harness import options, tables
from moekit.bench.harness.runner import Runner
from moekit.bench.harness.timing import Schedule
from moekit.bench.models import real_model
from moekit.bench.models.quantised import QuantisedModel

_MODEL = flags.DEFINE_string("model", real_model.DEFAULT_MODEL, "A Hugging Face name or a folder.")
_formats = options.define_formats()
_TOKENS = flags.DEFINE_integer("tokens", 2048, "Tokens of text to judge on.", lower_bound=1)
_CONTEXT = flags.DEFINE_integer("context", 256, "Tokens in each sequence.", lower_bound=1)
_TEXT = flags.DEFINE_string("text", None, "A UTF-8 file to use in place of the built-in text.")
_PEERS = flags.DEFINE_list("peers", "ggml", "ggml, or none.")
_CACHE = flags.DEFINE_string(
    "cache", None, "A folder that keeps the float32 and ggml results for later runs."
)
_PACKED = flags.DEFINE_list(
    "packed", "", "Folders that `moekit pack` made of --model, to judge too."
)
_CALIBRATION_TEXT = flags.DEFINE_string(
    "calibration_text", None, "Adds ggml's Q4_K and IQ4_XS, with an importance matrix of this file."
)
_CALIBRATION_TOKENS = flags.DEFINE_integer("calibration_tokens", None, "As for `moekit pack`.")
_PLOT = flags.DEFINE_string("plot", None, "A PNG file to draw KL against bits per weight in.")
_output = options.define_output()


def _mean(key: str, digits: int) -> tables.Column:
    mean = tables.column(key, f"{{:.{digits}f}}")
    error = tables.column(f"{key}_standard_error", f"{{:.{digits}f}}")
    return lambda record: f"{mean(record)} +- {error(record)}".removesuffix(" +- -")


def _calibration() -> torch.Tensor | None:
    """The very tokens that `moekit pack` takes from the text."""
    if _CALIBRATION_TEXT.value is None:
        return None
    from moekit.kernels.models.calibration import read_text

    model, text = os.path.expanduser(_MODEL.value), Path(_CALIBRATION_TEXT.value)
    try:
        return read_text(text).sample(model, _CALIBRATION_TOKENS.value).sequences
    except ValueError as error:
        raise _cli.UsageError(str(error)) from error


def _plotter(path: Path) -> Callable[..., None]:
    """Fails before the measurements rather than after them."""
    if not path.parent.is_dir():
        raise _cli.UsageError(f"--plot={path}: there is no folder {path.parent}")
    try:
        from moekit.bench.models.quality_plot import draw
    except ImportError as error:
        raise _cli.UsageError("--plot needs matplotlib: pip install 'moekit[report]'") from error
    return draw


def main(argv: list[str]) -> None:
    options.refuse_arguments(argv)
    formats, with_ggml = _formats(), "ggml" in options.any_of(_PEERS, ["ggml"])
    plot = Path(_PLOT.value).expanduser() if _PLOT.value else None
    draw = _plotter(plot) if plot else None
    runner = Runner("quality", _output(), Schedule())
    cache = Path(_CACHE.value).expanduser() if _CACHE.value else None
    if cache:
        cache.mkdir(parents=True, exist_ok=True)
    text = Path(_TEXT.value) if _TEXT.value else real_model.SAMPLE_TEXT
    model = real_model.RealModel(_MODEL.value)
    sequences = model.sequences(text, _TOKENS.value, _CONTEXT.value)
    quantised, tokens = QuantisedModel(model, sequences, cache), sequences.numel()
    case = {"model": model.name, "text": text.name, "tokens": tokens, "context": sequences.shape[1]}
    calibration = _calibration()
    packed = [quantised.packed(Path(folder).expanduser()) for folder in _PACKED.value]
    plain = [(name, quantised.implementations(name, with_ggml, calibration)) for name in formats]
    for format, implementations in (*plain, *packed):
        runner.run({**case, "quant_mode": format}, implementations)
    names = {**tables.IMPLEMENTATION, "format": tables.column(lambda r: r["settings"]["variant"])}
    if packed:
        names["folder"] = tables.column(lambda r: r["settings"].get("packed"))
    figures = {
        "bits per weight": tables.column("bits_per_weight", "{:.2f}"),
        "KL from float32": _mean("kl", 5),
        "top-1 agreement": _mean("top1_agreement", 3),
        "KL minus ggml's": _mean("kl_minus_peer", 5),
    }
    print(f"{model.name}, {tokens} tokens; +- is one standard error")
    print(tables.table(runner.records, names, figures))
    if draw and plot:
        draw(runner.records, f"{model.name}, with only the experts quantised", plot)
    runner.finish()


if __name__ == "__main__":
    _cli.run(main)
