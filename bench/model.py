"""Times a whole model on the CPU with moekit, beside stock transformers and llama.cpp.

Each runs in its own process, is judged against float32 logits, and is then timed in turns.
"""

import itertools
from pathlib import Path

from absl import flags

from moekit import _cli
from moekit.bench.harness import display, machine, options, timing
from moekit.bench.harness.schema import OURS
from moekit.bench.models import real_model, tables
from moekit.bench.models.loaded import Text
from moekit.bench.models.speed import Models, PhaseRunner
from moekit.bench.models.worker import EngineFailed
from moekit.bench.peers import llama_cpp

_MODEL = flags.DEFINE_string("model", real_model.DEFAULT_MODEL, "A Hugging Face name or a folder.")
_formats = options.define_formats()
_DTYPE = flags.DEFINE_list("dtype", "float32", "Types for all but moekit's experts.")
_STOCK_DTYPE = flags.DEFINE_list("stock_dtype", "bfloat16,float32", "Types that stock may run in.")
_PEERS = flags.DEFINE_list("peers", "transformers,llama_cpp", "transformers, llama_cpp, or none.")
_BUILD = flags.DEFINE_bool("build_llama_cpp", False, "Download and build llama.cpp if need be.")
_PROMPT = flags.DEFINE_integer("prompt_tokens", 512, "Tokens to prefill.", lower_bound=1)
_DECODE = flags.DEFINE_integer("decode_tokens", 32, "Tokens to decode.", lower_bound=1)
_DECODE_CONTEXT = flags.DEFINE_integer(
    "decode_context", 128, "Tokens before the decoded ones.", lower_bound=1
)
_QUALITY = flags.DEFINE_integer(
    "quality_tokens", 2048, "Tokens to judge on, in sequences of 256.", lower_bound=1
)
_TEXT = flags.DEFINE_string("text", None, "A UTF-8 file to use in place of the built-in text.")
_THREADS = flags.DEFINE_integer("threads", None, "Default: every usable CPU.", lower_bound=1)
_ISA = flags.DEFINE_enum(
    "isa", "native", ["native", "avx2"], "avx2 holds every implementation to AVX2."
)
_REOPEN = flags.DEFINE_bool("reopen", True, "Also pack the model, and time loading that.")
_schedule = options.define_schedule("warm_up_iter", "test_iter", timing.Schedule(seconds=0))
_output = options.define_output()

_DTYPES = ("float32", "bfloat16", "float16")
_SEQUENCE_TOKENS = 256
_ENGINES = "moekit.bench.models.engines"


def _text(model: real_model.RealModel) -> Text:
    path = Path(_TEXT.value) if _TEXT.value else real_model.SAMPLE_TEXT
    context, end = _DECODE_CONTEXT.value, _DECODE_CONTEXT.value + _DECODE.value
    longest = max(_PROMPT.value, end)
    (tokens,) = model.sequences(path, longest, longest).tolist()
    sequences = model.sequences(path, _QUALITY.value, _SEQUENCE_TOKENS).tolist()
    return Text(tokens[: _PROMPT.value], tokens[:context], tokens[context:end], sequences)


def _load_llama_cpp(models: Models, formats: list[str], threads: int) -> None:
    from moekit.kernels.checkpoints import Files

    target = _ISA.value
    try:
        if not llama_cpp.library_path(target).exists():
            if not _BUILD.value:
                raise _cli.UsageError("not built; add --build_llama_cpp, which takes minutes once")
            llama_cpp.build(target)
        formats = [format for format in formats if format in llama_cpp.TYPES]
        paths = llama_cpp.gguf_files(Files.find(_MODEL.value, None).folder, formats, target)
    except _cli.UsageError as error:
        models.skip("llama.cpp", f"llama.cpp: {error}")
        return
    text = models.text
    longest = max(len(text.prompt) + 2, len(text.context + text.decoded), _SEQUENCE_TOKENS)
    for format, path in paths.items():
        settings, engine = {"type": llama_cpp.TYPES[format]}, f"{llama_cpp.__name__}:LlamaCpp"
        how = {"path": path, "target": target, "threads": threads, "max_tokens": longest}
        models.keep_fastest(models.load("llama.cpp", format, settings, engine, how))


def main(argv: list[str]) -> None:
    options.refuse_arguments(argv)
    formats = _formats()
    peers = options.choices(_PEERS, ("transformers", "llama_cpp", "none"))
    stock_dtypes = options.choices(_STOCK_DTYPE, _DTYPES)
    dtypes, threads = options.choices(_DTYPE, _DTYPES), _THREADS.value or machine.usable_cpus()
    runner = PhaseRunner("model", _output(), _schedule())
    model = real_model.RealModel(_MODEL.value)
    text = _text(model)
    display.note("computing the float32 logits ...")
    reference = text.reference(model)
    del model

    common = {"model": _MODEL.value, "threads": threads}
    case = {**common, "isa": _ISA.value, "decode_context": len(text.context)}
    try:
        with Models(text, _ISA.value) as models:
            stock = []
            for dtype in stock_dtypes if "transformers" in peers else ():
                settings, engine = {"dtype": dtype}, f"{_ENGINES}:Stock"
                stock += models.load("transformers", dtype, settings, engine, common | settings)
            models.keep_fastest(stock)
            if "llama_cpp" in peers:
                _load_llama_cpp(models, formats, threads)
            for format, dtype in itertools.product(formats, dtypes):
                settings, engine = {"format": format, "dtype": dtype}, f"{_ENGINES}:Moekit"
                models.keep_fastest(models.load(OURS, format, settings, engine, common | settings))
            records = models.run(runner, case, reference, _REOPEN.value)
    except EngineFailed as error:
        raise _cli.UsageError(f"cannot run --model={_MODEL.value}: {error}") from error
    print(
        f"{_MODEL.value}, {threads} threads: prefill of {len(text.prompt)} tokens, judged on "
        f"{_QUALITY.value}; decode of {len(text.decoded)} after {len(text.context)}\n"
    )
    print(tables.report(records))
    for record in records:
        if record["status"] == "wrong" and record["implementation"] == OURS:
            raise _cli.WrongResult(f"{record['reason']}, so it strayed too far from float32")


if __name__ == "__main__":
    _cli.run(main)
