"""Times a whole model with moekit, beside stock transformers and llama.cpp.

Each runs in its own process, is judged against float32 logits, and is then timed in turns.
"""

import concurrent.futures
import functools
import importlib.util
import itertools
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from moekit import _cli
from moekit.bench.harness import ceilings, display, machine, options, timing
from moekit.bench.harness.devices import Device
from moekit.bench.harness.runner import Runner
from moekit.bench.harness.schema import OURS
from moekit.bench.models import memory, real_model, tables
from moekit.bench.models.loaded import LoadedModel, Reference
from moekit.bench.models.speed import Models, decode_case
from moekit.bench.models.worker import Case, EngineFailed
from moekit.bench.peers import llama_cpp
from moekit.bench.shapes import MODEL_SHAPES
from moekit.kernels.checkpoints import MANIFEST

if TYPE_CHECKING:
    from moekit.bench.models.subject import Subject

_MODEL = flags.DEFINE_string(
    "model",
    real_model.DEFAULT_MODEL,
    "A Hugging Face name, a folder, a packed folder or a .gguf file.",
)
_GGUF = flags.DEFINE_string("gguf_file", None, "A GGUF file with the weights of --model.")
_SHAPE = flags.DEFINE_enum("shape", None, list(MODEL_SHAPES), "Run a random model of these sizes.")
_LAYERS = flags.DEFINE_integer("layers", None, "The random model's layers.", lower_bound=1)
_formats = options.define_formats()
_DENSE = flags.DEFINE_list(
    "dense_format", "exact", "exact, int8 or int4: one for all of --quant_mode, or one for each."
)
_DEVICE = flags.DEFINE_enum("device", "cpu", ["cpu", "cuda"], "Where all but the experts run.")
_N_CPU_MOE = flags.DEFINE_list(
    "n_cpu_moe", "999", "On a GPU: the numbers of first layers whose experts stay on the CPU."
)
_DTYPE = flags.DEFINE_list(
    "dtype", "float32", "Types for all but moekit's experts. On a GPU the default is bfloat16."
)
_STOCK_DTYPE = flags.DEFINE_list("stock_dtype", "bfloat16,float32", "Types that stock may run in.")
_PEERS = flags.DEFINE_list("peers", "transformers,llama_cpp", "transformers, llama_cpp, or none.")
_BUILD = flags.DEFINE_bool("build_llama_cpp", False, "Download and build llama.cpp if need be.")
_LLAMA_CPP_INT4 = flags.DEFINE_enum(
    "llama_cpp_int4", "Q4_0", ["Q4_0", "Q4_K_M"], "llama.cpp's file beside int4."
)
_PROMPT = flags.DEFINE_integer("prompt_tokens", 512, "Tokens to prefill.", lower_bound=1)
_PROMPTS = flags.DEFINE_list("prompts", "", "Several values of --prompt_tokens.")
_DECODE = flags.DEFINE_integer("decode_tokens", 32, "Tokens to decode.", lower_bound=1)
_DECODE_CONTEXT = flags.DEFINE_integer(
    "decode_context", 128, "Tokens before the decoded ones.", lower_bound=0
)
_DEPTH = flags.DEFINE_list("depth", "", "Several values of --decode_context, which may include 0.")
_BATCH = flags.DEFINE_list("batch", "1", "Sequences to decode at once.")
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


def _given(name: str) -> bool:
    return bool(flags.FLAGS[name].present)


def _format_pairs() -> list[tuple[str, str]]:
    """The experts' and the dense layers' formats. A list of one goes with all of the other."""
    _formats()
    options.choices(_DENSE, ("exact", "int8", "int4"))
    experts, dense = flags.FLAGS.quant_mode, _DENSE.value
    if 1 in (len(experts), len(dense)):
        return list(dict.fromkeys(itertools.product(experts, dense)))
    if len(experts) != len(dense):
        raise _cli.UsageError(
            f"--quant_mode has {len(experts)} formats and --dense_format {len(dense)}: give as "
            "many of each, or just one of either"
        )
    return list(dict.fromkeys(zip(experts, dense, strict=True)))


def _refuse_conflicts() -> None:
    for name in ("model", "gguf_file", "text", "llama_cpp_int4") if _SHAPE.value else ():
        if _given(name):
            raise _cli.UsageError(f"--shape makes a random model, so it takes no --{name}")
    if _LAYERS.value and not _SHAPE.value:
        raise _cli.UsageError("--layers needs --shape")
    if _DEPTH.value and _given("decode_context"):
        raise _cli.UsageError("give either --depth or --decode_context")
    if _PROMPTS.value and _given("prompt_tokens"):
        raise _cli.UsageError("give either --prompts or --prompt_tokens")
    for name in ("dense_format", "isa", "quality_tokens") if _on_gpu() else ():
        if _given(name):
            raise _cli.UsageError(f"--{name} is for the CPU: leave it out with --device=cuda")
    if _given("n_cpu_moe") and not _on_gpu():
        raise _cli.UsageError("--n_cpu_moe needs --device=cuda")


def _on_gpu() -> bool:
    return _DEVICE.value == "cuda"


def _placements() -> list[dict[str, int]]:
    """The engines' argument for each way to place the experts."""
    counts = options.integers(_N_CPU_MOE, minimum=0)
    return [{"n_cpu_moe": count} for count in counts] if _on_gpu() else [{}]


def _dtypes(flag: flags.FlagHolder[list[str]]) -> list[str]:
    return ["bfloat16"] if _on_gpu() and not flag.present else options.choices(flag, _DTYPES)


def _llama_cpp_target() -> str:
    return "cuda" if _on_gpu() else _ISA.value


def _llama_cpp_types() -> dict[str, str]:
    types = llama_cpp.TYPES | {"int4": _LLAMA_CPP_INT4.value}
    return {format: types[format] for format in _formats() if format in types}


def _subject() -> "Subject":
    if importlib.util.find_spec("transformers") is None:
        raise _cli.UsageError("this benchmark needs transformers, from moekit's models extra")
    if _SHAPE.value:
        from moekit.bench.models.random_model import RandomModel

        shape = MODEL_SHAPES[_SHAPE.value]
        return RandomModel(_SHAPE.value, shape.with_layers(_LAYERS.value or shape.layers))
    from moekit.bench.models.subject import Checkpoint

    text = Path(_TEXT.value or real_model.SAMPLE_TEXT)
    return Checkpoint(_MODEL.value, _GGUF.value, text, _llama_cpp_types())


def _prompts() -> list[int]:
    return options.integers(_PROMPTS) or [_PROMPT.value]


def _judged_tokens() -> int:
    return _SEQUENCE_TOKENS if _on_gpu() else _QUALITY.value


def _references(subject: "Subject", depths: list[int], batches: list[int]) -> dict[Case, Reference]:
    """Each case, beginning with prefill."""
    text, judged, prompts = subject.text(), _judged_tokens(), _prompts()
    if judged > _SEQUENCE_TOKENS and judged % _SEQUENCE_TOKENS:
        raise _cli.UsageError(f"{judged} tokens do not fill whole sequences of {_SEQUENCE_TOKENS}")
    if len(text) < (needed := max(judged, *prompts)):
        raise _cli.UsageError(f"{needed} tokens are needed, but the text has only {len(text)}")
    sequences = [
        text[:judged][i : i + _SEQUENCE_TOKENS] for i in range(0, judged, _SEQUENCE_TOKENS)
    ]
    references: dict[Case, Reference] = {}
    for prompt in (tuple(text[:length]) for length in prompts):
        if _on_gpu():  # A prompt's length chooses its path, so the timed prompt itself is judged.
            reference = [(prompt, subject.logits(prompt[:-judged], prompt[-judged:]))]
        else:
            reference = [(tuple(s), subject.logits((), s)) for s in sequences]
        references[Case("prefill", (prompt,))] = reference
    for depth, batch in itertools.product(depths, batches):
        case = decode_case(text, depth, batch, _DECODE.value)
        references[case] = [(case.rows[-1], subject.logits(case.context, case.rows[-1])[1:])]
    subject.forget_reference()
    return references


def _start_ours(models: Models, threads: int) -> list[LoadedModel]:
    packed = not _SHAPE.value and Path(_MODEL.value, MANIFEST).expanduser().is_file()
    pairs: list[tuple[str | None, str]] = [*_format_pairs()]
    if packed and not _given("quant_mode"):  # It has a format of its own.
        pairs = [(None, dense) for dense in dict.fromkeys(_DENSE.value)]
    ours = []
    for (format, dense), dtype, where in itertools.product(pairs, _dtypes(_DTYPE), _placements()):
        # Records of exact dense layers have no key for them, as they had none in version 0.1.0.
        settings = {"format": format or "packed", "dtype": dtype}
        settings |= {} if dense == "exact" else {"dense_format": dense}
        how = {"format": format, "dense_format": dense, "dtype": dtype, "threads": threads}
        ours.append(models.start(OURS, format, settings, f"{_ENGINES}:Moekit", **how | where))
    return ours


def _start_llama_cpp(models: Models, threads: int, sequences: int) -> list[LoadedModel]:
    if not llama_cpp.library_path(_llama_cpp_target()).exists():
        try:
            if not _BUILD.value:
                raise _cli.UsageError("not built; add --build_llama_cpp, which takes minutes once")
            llama_cpp.build(_llama_cpp_target())
        except _cli.UsageError as error:
            models.skip("llama.cpp", f"llama.cpp: {error}")
            return []
    types: Mapping[Any, str] = _llama_cpp_types()
    if _GGUF.value or _MODEL.value.endswith(".gguf"):
        types = {None: Path(_GGUF.value or _MODEL.value).name}
    engine = f"{llama_cpp.__name__}:LlamaCpp"
    how = {"target": _llama_cpp_target(), "threads": threads, "sequences": sequences}
    return [
        models.start("llama.cpp", format, {"type": type}, engine, **how | where)
        for (format, type), where in itertools.product(types.items(), _placements())
    ]


def _run(models: Models, runner: Runner) -> None:
    from moekit.kernels import CpuPool

    started, threads = time.perf_counter(), _THREADS.value or machine.usable_cpus()
    peers = options.choices(_PEERS, ("transformers", "llama_cpp", "none"))
    depths = options.integers(_DEPTH, minimum=0) or [_DECODE_CONTEXT.value]
    batches, stock_dtypes = options.integers(_BATCH), _dtypes(_STOCK_DTYPE)
    ours, stock = _start_ours(models, threads), []
    if "transformers" in peers and (_given("peers") or not _SHAPE.value):
        for dtype in stock_dtypes:
            how = {"dtype": dtype, "threads": threads, "device": _DEVICE.value}
            stock.append(
                models.start("transformers", dtype, {"dtype": dtype}, f"{_ENGINES}:Stock", **how)
            )
    llamas = _start_llama_cpp(models, threads, max(batches)) if "llama_cpp" in peers else []

    def reached(step: str) -> None:
        display.note(f"{step} after {time.perf_counter() - started:.0f} s")

    subject = _subject()
    prompt = max(_prompts())
    tokens = memory.Tokens(_judged_tokens(), prompt, max(depths), _DECODE.value, max(batches))
    needed = memory.require_for_moekit(subject, [model.format for model in ours], tokens)
    for model in stock.copy():
        if obstacle := memory.stock_obstacle(subject, model.settings["dtype"], needed):
            models.skip(model.name, f"{model.label}: {obstacle}")
            model.worker.close()
            stock.remove(model)
    # llama.cpp's files are written while torch computes the reference.
    with concurrent.futures.ThreadPoolExecutor(1) as writer:
        target = _llama_cpp_target()
        files = [writer.submit(subject.for_llama_cpp, model.format, target) for model in llamas]
        references = _references(subject, depths, batches)
        sources = [subject.for_moekit(model.format) for model in ours]
    reached("the files and the float32 logits are ready")
    cases = list(references)
    models.load(stock, subject.for_transformers, cases)
    for model, file in zip(llamas, files, strict=True):
        models.load([model], file.result, cases)
    reached("the peers are ready")
    for model, source in zip(ours, sources, strict=True):
        models.load([model], functools.partial(dict, source), cases)
    if _REOPEN.value and not (subject.packed or _on_gpu()):
        models.reopen()
    reached("moekit is ready")

    print(f"{subject.name}, {threads} threads\n")
    shared = {"model": subject.name, "threads": threads, "isa": _ISA.value}
    probes = [] if _on_gpu() else ceilings.cpu_read(CpuPool(threads))
    for case, records in models.run(runner, shared, references, subject.kl_limit, probes):
        if records:
            print(tables.speed(case.label, records), end="\n\n", flush=True)
    print(tables.loading(runner.records))
    reached("done")


def main(argv: list[str]) -> None:
    options.refuse_arguments(argv)
    _refuse_conflicts()
    runner = Runner("model", _output(), _schedule(), Device(_DEVICE.value))
    try:
        with Models(_ISA.value) as models:
            _run(models, runner)
    except EngineFailed as error:
        raise _cli.UsageError(f"cannot run the model: {error}") from error
    for record in runner.records:
        if record["status"] == "wrong" and record["implementation"] == OURS:
            raise _cli.WrongResult(f"{record['reason']}, so it strayed too far from float32")


if __name__ == "__main__":
    _cli.run(main)
