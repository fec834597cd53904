"""Measures what quantising every expert costs a real model: KL from float32, top-1 agreement."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from absl import flags

from moekit import _cli
from moekit.bench import divergence, real_model
from moekit.bench.harness import display, machine, options
from moekit.bench.harness.records import Recorder
from moekit.bench.harness.schema import OURS
from moekit.bench.peers import ggml, ggml_build
from moekit.bench.peers.engine import Setup, Unavailable
from moekit.bench.workload import Batch
from moekit.kernels.base.files import replacing
from moekit.kernels.cpu_moe import CpuExperts

_MODEL = flags.DEFINE_string("model", real_model.DEFAULT_MODEL, "A Hugging Face name or a folder.")
_QUANT_MODE = flags.DEFINE_list("quant_mode", "int8,int4", "Formats: bf16, int8, int4.")
_TOKENS = flags.DEFINE_integer("tokens", 2048, "Tokens of text to judge on.", lower_bound=1)
_CONTEXT = flags.DEFINE_integer("context", 256, "Tokens in each sequence.", lower_bound=1)
_TEXT = flags.DEFINE_string("text", None, "A UTF-8 file to use in place of the built-in text.")
_PEERS = flags.DEFINE_list("peers", "ggml", "ggml, or none.")
_CACHE = flags.DEFINE_string(
    "cache", None, "A folder that keeps the float32 and ggml results for later runs."
)
_output = options.define_output()

_GGML_TYPES = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
_CACHE_VERSION = 1

Tensors = dict[str, torch.Tensor]


@dataclasses.dataclass
class _Judge:
    model: real_model.RealModel
    sequences: torch.Tensor
    cache: Path | None

    @functools.cached_property
    def reference(self) -> torch.Tensor:
        def compute() -> Tensors:
            return {"logits": self._logits("float32", self.model.float32_experts)}

        return self._cached("float32", compute)["logits"]

    def moekit(self, format: str) -> Tensors:
        def experts(layer: int, batch: Batch) -> torch.Tensor:
            weights = self.model.layers[layer]
            packed = CpuExperts.from_experts(weights.experts(), weights.shape.num_experts, format)
            return packed(batch.x, batch.ids, batch.weights)

        return divergence.by_token(self.reference, self._logits(f"moekit {format}", experts))

    def ggml(self, format: str) -> Tensors:
        name, threads = _GGML_TYPES[format], machine.usable_cpus()

        def experts(layer: int, batch: Batch) -> torch.Tensor:
            setup = Setup([self.model.layers[layer]], format, [threads], len(batch))
            engine = ggml.variants(setup)[name]()
            with engine.turn(threads):
                return engine.prepare(0, batch, threads)()

        def compute() -> Tensors:
            ggml.library()
            return divergence.by_token(self.reference, self._logits(f"ggml {name}", experts))

        return self._cached(f"ggml-{ggml_build.VERSION}-{name}", compute)

    def _logits(self, label: str, experts: real_model.Experts) -> torch.Tensor:
        steps = iter(display.progress(self.model.layers, label))

        def step(layer: int, batch: Batch) -> torch.Tensor:
            next(steps)
            return experts(layer, batch)

        logits = self.model.logits(self.sequences, step).flatten(0, 1)
        next(steps, None)
        return logits

    def _cached(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        if self.cache is None:
            return compute()
        inputs = repr((self.model.name, self.model.fingerprint(), self.sequences.tolist()))
        key = hashlib.sha256(inputs.encode()).hexdigest()[:16]
        path = self.cache / f"v{_CACHE_VERSION}-{key}-{name}.safetensors"
        if path.exists():
            try:
                return safetensors.torch.load_file(path)
            except safetensors.SafetensorError:
                display.note(f"{path} is damaged and will be made again")
        tensors = compute()
        with replacing(path) as file:
            file.write(safetensors.torch.save(tensors))
        return tensors


def _cache_folder() -> Path | None:
    if not _CACHE.value:
        return None
    folder = Path(_CACHE.value).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _cli.UsageError(f"cannot use --cache={folder}: {error.strerror}") from error
    return folder


def _cell(summary: dict[str, float | None], key: str, digits: int) -> str:
    value, error = summary.get(key), summary.get(f"{key}_standard_error")
    if value is None:
        return "-"
    return f"{value:.{digits}f}" + ("" if error is None else f" +- {error:.{digits}f}")


def main(argv: list[str]) -> None:
    options.refuse_arguments(argv)
    formats = options.choices(_QUANT_MODE, _GGML_TYPES)
    with_ggml = "ggml" in options.any_of(_PEERS, ["ggml"])
    recorder, cache = Recorder("quality", _output()), _cache_folder()
    text = Path(_TEXT.value) if _TEXT.value else real_model.SAMPLE_TEXT
    model = real_model.RealModel(_MODEL.value)
    judge = _Judge(model, model.sequences(text, _TOKENS.value, _CONTEXT.value), cache)
    rows = []
    for format in formats:
        case = {
            "model": model.name,
            "text": text.name,
            "tokens": judge.sequences.numel(),
            "context": judge.sequences.shape[1],
            "quant_mode": format,
        }
        results = {}
        if with_ggml:
            try:
                results["ggml", _GGML_TYPES[format]] = judge.ggml(format)
            except Unavailable as error:
                recorder.add(case=case, implementation="ggml", status="skipped", reason=str(error))
                rows.append(["ggml", _GGML_TYPES[format], f"skipped: {error}"])
        peer = next(iter(results.values()), None)
        results[OURS, format] = judge.moekit(format)
        for (name, variant), result in results.items():
            if not result["kl"].isfinite().all():
                raise _cli.WrongResult(f"{name} {variant} gave logits that are not finite")
            summary = divergence.summarize(result, None if result is peer else peer)
            recorder.add(
                case=case, implementation=name, settings={"variant": variant}, extra=summary
            )
            columns = (("kl", 5), ("top1_agreement", 3), ("kl_minus_peer", 5))
            rows.append([name, variant, *(_cell(summary, *column) for column in columns)])
    print(f"{model.name}, {judge.sequences.numel()} tokens; +- is one standard error")
    header = ["implementation", "format", "KL from float32", "top-1 agreement", "KL minus ggml's"]
    print(display.table(header, rows, left=2))


if __name__ == "__main__":
    _cli.run(main)
