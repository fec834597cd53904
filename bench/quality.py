"""Measures what quantising every expert costs a real model: KL from float32, top-1 agreement."""

from pathlib import Path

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
_output = options.define_output()


def _mean(key: str, digits: int) -> tables.Column:
    mean = tables.column(key, f"{{:.{digits}f}}")
    error = tables.column(f"{key}_standard_error", f"{{:.{digits}f}}")
    return lambda record: f"{mean(record)} +- {error(record)}".removesuffix(" +- -")


def main(argv: list[str]) -> None:
    options.refuse_arguments(argv)
    formats, with_ggml = _formats(), "ggml" in options.any_of(_PEERS, ["ggml"])
    runner = Runner("quality", _output(), Schedule())
    cache = Path(_CACHE.value).expanduser() if _CACHE.value else None
    if cache:
        cache.mkdir(parents=True, exist_ok=True)
    text = Path(_TEXT.value) if _TEXT.value else real_model.SAMPLE_TEXT
    model = real_model.RealModel(_MODEL.value)
    sequences = model.sequences(text, _TOKENS.value, _CONTEXT.value)
    quantised, tokens = QuantisedModel(model, sequences, cache), sequences.numel()
    case = {"model": model.name, "text": text.name, "tokens": tokens, "context": sequences.shape[1]}
    for format in formats:
        runner.run({**case, "quant_mode": format}, quantised.implementations(format, with_ggml))
    names = {**tables.IMPLEMENTATION, "format": tables.column(lambda r: r["settings"]["variant"])}
    figures = {
        "KL from float32": _mean("kl", 5),
        "top-1 agreement": _mean("top1_agreement", 3),
        "KL minus ggml's": _mean("kl_minus_peer", 5),
    }
    print(f"{model.name}, {tokens} tokens; +- is one standard error")
    print(tables.table(runner.records, names, figures))
    runner.finish()


if __name__ == "__main__":
    _cli.run(main)
