"""Times a whole model on the CPU with moekit, beside stock transformers and llama.cpp.

Each runs in its own process, is judged against float32 logits, and is then timed in turns.
"""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from absl import flags

from moekit import _cli
from moekit.bench import real_model
from moekit.bench.harness import display, machine, options, timing
from moekit.bench.harness.records import Recorder, Status
from moekit.bench.peers import llama_cpp
from moekit.bench.whole_model import results
from moekit.bench.whole_model.entrant import PHASES, Entrant, Reference, Text
from moekit.bench.whole_model.worker import EngineFailed, Worker

_MODEL = flags.DEFINE_string(
    "model", "ibm-granite/granite-3.1-1b-a400m-instruct", "A Hugging Face name or a folder."
)
_QUANT_MODE = flags.DEFINE_list("quant_mode", "int8,int4", "Formats: bf16, int8, int4.")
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
_ENGINES = "moekit.bench.whole_model.engines"
_AVX2_ENVIRONMENT = {
    "MOEKIT_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
# Several times what the formats cost a small model. A broken one has a KL of several nats.
_WRONG_KL = {"int4": 0.5}
_WRONG_KL_OTHERWISE = 0.05
_TRIAL = timing.Schedule(warm_up=0, seconds=0, rounds=2)


@dataclasses.dataclass
class _Run:
    text: Text
    recorder: Recorder
    case: Mapping[str, Any]
    workers: contextlib.ExitStack
    entrants: list[Entrant] = dataclasses.field(default_factory=list)
    remarks: list[str] = dataclasses.field(default_factory=list)

    def start(
        self,
        implementation: str,
        format: str,
        settings: dict[str, Any],
        engine: str,
        /,
        **options: Any,
    ) -> list[Entrant]:
        """The loaded entrant, or nothing if it is a peer that cannot run."""
        label = " ".join([implementation, *settings.values()])
        display.note(f"loading {label} ...")
        try:
            worker = Worker(engine, options, _AVX2_ENVIRONMENT if _ISA.value == "avx2" else {})
            self.workers.callback(worker.close)
            entrant = Entrant(implementation, format, settings, worker, self.text)
            entrant.load()
        except EngineFailed as error:
            if implementation == "moekit":
                raise
            self.leave_out(implementation, label, "skipped", str(error))
            return []
        return [entrant]

    def leave_out(self, implementation: str, label: str, status: Status, reason: str) -> None:
        self.remarks.append(f"{label} {status}: {reason}")
        self.recorder.add(
            case=self.case,
            implementation=implementation,
            status=status,
            reason=f"{label}: {reason}",
        )

    def enter_fastest(self, rivals: list[Entrant]) -> None:
        """Gives each phase to the rival and the variant that are fastest at it."""
        for phase in PHASES if rivals else ():
            contenders = {
                (rival, variant): rival.contender(phase, variant, trial=True)
                for rival in rivals
                for variant in rival.worker.call("list_variants")[phase]
            }
            winner, variant = next(iter(contenders))
            if len(contenders) > 1:
                label = f"finding the best {phase} settings of {winner.implementation}"
                trials = timing.measure(contenders, _TRIAL, label=label)
                winner, variant = min(trials, key=lambda key: min(trials[key].samples))
            winner.variants[phase] = variant
        for rival in rivals:
            if rival.variants:
                self.entrants.append(rival)
            else:
                rival.worker.close()

    def drop_wrong(self, reference: Reference) -> list[str]:
        wrong = []
        for entrant in display.progress(list(self.entrants), "judging against float32"):
            entrant.judge(reference)
            limit = _WRONG_KL.get(entrant.format, _WRONG_KL_OTHERWISE)
            for phase, quality in entrant.quality.items():
                if quality["kl"] is None or not quality["kl"] <= limit:
                    reason = f"{phase} KL is {quality['kl']:.3g}, above {limit}"
                    self.leave_out(entrant.implementation, entrant.label, "wrong", reason)
                    self.entrants.remove(entrant)
                    wrong += [entrant.label] if entrant.implementation == "moekit" else []
                    break
        return wrong


def _text(model: real_model.RealModel) -> Text:
    path = Path(_TEXT.value) if _TEXT.value else real_model.SAMPLE_TEXT
    context, end = _DECODE_CONTEXT.value, _DECODE_CONTEXT.value + _DECODE.value
    longest = max(_PROMPT.value, end)
    (tokens,) = model.sequences(path, longest, longest).tolist()
    sequences = model.sequences(path, _QUALITY.value, _SEQUENCE_TOKENS).tolist()
    return Text(tokens[: _PROMPT.value], tokens[:context], tokens[context:end], sequences)


def _enter_llama_cpp(run: _Run, formats: list[str], threads: int) -> None:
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
        run.leave_out("llama.cpp", "llama.cpp", "skipped", str(error))
        return
    text = run.text
    longest = max(len(text.prompt) + 2, len(text.context + text.decoded), _SEQUENCE_TOKENS)
    for format, path in paths.items():
        settings, engine = {"type": llama_cpp.TYPES[format]}, f"{llama_cpp.__name__}:LlamaCpp"
        how = {"path": path, "target": target, "threads": threads, "max_tokens": longest}
        run.enter_fastest(run.start("llama.cpp", format, settings, engine, **how))


def _measure(run: _Run) -> None:
    schedule = _schedule()
    for phase in PHASES:
        entered = [entrant for entrant in run.entrants if phase in entrant.variants]
        contenders = {
            entrant: entrant.contender(phase, entrant.variants[phase]) for entrant in entered
        }
        for entrant, result in timing.measure(
            contenders, schedule, label=f"timing {phase}"
        ).items():
            entrant.timings[phase] = result
    ours = [entrant for entrant in run.entrants if entrant.implementation == "moekit"]
    for entrant in display.progress(ours, "profiling"):
        entrant.profile(schedule.rounds)
    for entrant in display.progress(ours, "packing and reopening") if _REOPEN.value else ():
        entrant.figures["reopen_seconds"] = entrant.worker.call(
            "seconds_to_reopen", run.text.prompt[0]
        )


def main(argv: list[str]) -> None:
    options.refuse_arguments(argv)
    formats = options.choices(_QUANT_MODE, ("bf16", "int8", "int4"))
    peers = options.choices(_PEERS, ("transformers", "llama_cpp", "none"))
    stock_dtypes = options.choices(_STOCK_DTYPE, _DTYPES)
    dtypes, threads = options.choices(_DTYPE, _DTYPES), _THREADS.value or machine.usable_cpus()
    recorder = Recorder("model", _output())
    model = real_model.RealModel(_MODEL.value)
    text = _text(model)
    display.note("computing the float32 logits ...")
    reference = Reference.compute(model, text)
    del model

    common = {"model": _MODEL.value, "threads": threads}
    case = {**common, "isa": _ISA.value, "decode_context": len(text.context)}
    with contextlib.ExitStack() as workers:
        run = _Run(text, recorder, case, workers)
        try:
            stock = []
            for dtype in stock_dtypes if "transformers" in peers else ():
                how = {**common, "dtype": dtype}
                stock += run.start(
                    "transformers", dtype, {"dtype": dtype}, f"{_ENGINES}:Stock", **how
                )
            run.enter_fastest(stock)
            if "llama_cpp" in peers:
                _enter_llama_cpp(run, formats, threads)
            for format, dtype in ((format, dtype) for format in formats for dtype in dtypes):
                settings = {"format": format, "dtype": dtype}
                how = {**common, **settings}
                run.enter_fastest(
                    run.start("moekit", format, settings, f"{_ENGINES}:Moekit", **how)
                )
            wrong = run.drop_wrong(reference)
            _measure(run)
        except EngineFailed as error:
            raise _cli.UsageError(f"cannot run --model={_MODEL.value}: {error}") from error
    print(
        f"{_MODEL.value}, {threads} threads: prefill of {len(text.prompt)} tokens, judged on "
        f"{_QUALITY.value}; decode of {len(text.decoded)} after {len(text.context)}\n"
    )
    print("\n".join([results.report(run.entrants, recorder, case), *run.remarks]))
    if wrong:
        raise _cli.WrongResult(f"{display.listed(wrong)} strayed too far from float32")


if __name__ == "__main__":
    _cli.run(main)
