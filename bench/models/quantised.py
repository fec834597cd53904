"""A model's predictions with every expert quantised, against its own in float32."""

import dataclasses
import functools
import gc
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from moekit._cli import UsageError
from moekit._files import replacing
from moekit.bench.harness import display, machine
from moekit.bench.harness.runner import Implementation, Unavailable, Verdict
from moekit.bench.harness.schema import OURS
from moekit.bench.harness.workload import Batch
from moekit.bench.models import divergence, importance, real_model
from moekit.bench.peers import ggml, ggml_build
from moekit.bench.peers.engine import Engine, Setup
from moekit.kernels.checkpoints import MANIFEST
from moekit.kernels.cpu_moe import CpuExperts

_CACHE_VERSION = 1
_WITH_IMPORTANCE = ("Q4_K tiled", "IQ4_XS tiled")

Tensors = dict[str, torch.Tensor]


@dataclasses.dataclass
class QuantisedModel:
    """`cache` keeps the float32 logits and ggml's results."""

    model: real_model.RealModel
    sequences: torch.Tensor
    cache: Path | None
    # By format, the result of the ggml type with the least divergence so far.
    _best_peer: dict[str, Tensors] = dataclasses.field(default_factory=dict)
    _importance: Tensors = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def reference(self) -> torch.Tensor:
        def compute() -> Tensors:
            return {"logits": self._logits("float32", self.model.float32_experts)}

        return self._cached("float32", compute)["logits"]

    def implementations(
        self, format: str, with_ggml: bool, calibration: torch.Tensor | None = None
    ) -> Iterator[Implementation]:
        """ggml comes first, so that moekit's divergence can be set against it token by token.

        With `calibration` sequences, ggml's best four-bit types run with an importance matrix too.
        """
        variant = next(iter(ggml.TYPES.get(format, ())), "")
        if with_ggml and variant:
            yield self._ggml(format, variant, None)
        if with_ggml and format == "int4" and calibration is not None:
            yield from (self._ggml(format, name, calibration) for name in _WITH_IMPORTANCE)

        def pack(layer: int) -> CpuExperts:
            weights = self.model.layers[layer]
            return CpuExperts.from_experts(weights.experts(), weights.shape.num_experts, format)

        check = functools.partial(self._judge, format, pack)
        yield Implementation(OURS, check, settings={"variant": format})

    def packed(self, folder: Path) -> tuple[str, list[Implementation]]:
        """A packed folder's format. Its experts run alone, then with its packed dense layers.

        A bad folder is refused at once. Each row opens it again, so that only one is in memory.
        """
        layers = _expert_layers(folder)
        found = [(x.num_experts, x.hidden_size, x.intermediate_size) for x in layers]
        shapes = (layer.shape for layer in self.model.layers)
        wanted = [(x.num_experts, x.hidden_size, x.intermediate_size) for x in shapes]
        if not (folder / MANIFEST).is_file() or found != wanted:
            raise UsageError(f"--packed={folder} is not a packed folder of {self.model.name}")
        manifest = json.loads((folder / MANIFEST).read_text())

        def label(format: str) -> str:
            return format + " calibrated" * ("calibration" in manifest and "int4" in format)

        name = label(layers[0].format)

        def experts_alone() -> Verdict:
            # Each layer is freed once it has run, which makes room for the logits.
            return self._judge(name, dict(enumerate(_expert_layers(folder))).pop)

        def whole() -> Verdict:
            model = _open(folder)
            rows = zip(self.sequences, self.reference.split(self.sequences.shape[1]), strict=True)
            parts = [divergence.by_token(right, model(row[None]).logits[0]) for row, right in rows]
            return _verdict(divergence.joined(parts), None)

        checks = {name: experts_alone}
        if dense := manifest.get("packed_dense"):
            checks[f"{name}, dense {label(dense['format'])}"] = whole
        return layers[0].format, [
            Implementation(OURS, check, settings={"variant": variant, "packed": folder.name})
            for variant, check in checks.items()
        ]

    def _judge(self, name: str, pack: Callable[[int], CpuExperts]) -> Verdict:
        layers: list[tuple[str, int]] = []

        def experts(layer: int, batch: Batch) -> torch.Tensor:
            packed = pack(layer)
            layers.append((packed.format, packed.nbytes))
            return packed(batch.x, batch.ids, batch.weights)

        result = divergence.by_token(self.reference, self._logits(f"moekit {name}", experts))
        shapes = [layer.shape for layer in self.model.layers]
        weights = sum(shape.num_experts * shape.weights_per_expert for shape in shapes)
        bits = 8 * sum(nbytes for _, nbytes in layers) / weights
        return _verdict(result, self._best_peer.get(layers[0][0]), bits_per_weight=bits)

    def _ggml(self, format: str, variant: str, calibration: torch.Tensor | None) -> Implementation:
        threads, type = machine.usable_cpus(), ggml.TYPES[format][variant]
        name = variant if calibration is None else f"{variant.split()[0]} with importance"

        def experts(layer: int, batch: Batch) -> torch.Tensor:
            setup = Setup([self.model.layers[layer]], format, [threads], len(batch))
            engine: Engine
            if calibration is None:
                engine = ggml.variants(setup)[variant]()
            else:
                engine = ggml.with_importance(setup, variant, self._importance[str(layer)])
            with engine.turn(threads):
                return engine.prepare(0, batch, threads)()

        def compute() -> Tensors:
            ggml.library()  # A missing build is found before anything is computed.
            if calibration is not None and not self._importance:
                self._measure_importance(calibration)
            return divergence.by_token(self.reference, self._logits(f"ggml {name}", experts))

        def check() -> Verdict:
            key = f"ggml-{ggml_build.VERSION}-{variant.split()[0]}"
            try:
                result = self._cached(key, compute, calibration)
            except Unavailable as error:
                return Verdict(obstacle=str(error))
            if result["kl"].mean() <= self._best_peer.get(format, result)["kl"].mean():
                self._best_peer[format] = result
            return _verdict(result, None, bits_per_weight=8 * type.block_nbytes / type.block)

        return Implementation("ggml", check, settings={"variant": name})

    def _measure_importance(self, calibration: torch.Tensor) -> None:
        def experts(layer: int, batch: Batch) -> torch.Tensor:
            y, self._importance[str(layer)] = importance.measure(self.model.layers[layer], batch)
            return y

        self.model.logits(calibration, experts, last=1)

    def _logits(self, label: str, experts: real_model.Experts) -> torch.Tensor:
        steps = iter(display.progress(self.model.layers, label))

        def step(layer: int, batch: Batch) -> torch.Tensor:
            next(steps)
            return experts(layer, batch)

        logits = self.model.logits(self.sequences, step).flatten(0, 1)
        next(steps, None)
        return logits

    def _cached(
        self, name: str, compute: Callable[[], Tensors], calibration: torch.Tensor | None = None
    ) -> Tensors:
        if self.cache is None:
            return compute()
        inputs = repr((self.model.name, self.model.fingerprint(), self.sequences.tolist()))
        inputs += "" if calibration is None else repr(calibration.tolist())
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


def _open(folder: Path) -> Any:
    from moekit.kernels.models import load_model

    gc.collect()  # A model has reference cycles, so nothing else frees the last one.
    try:
        return load_model(folder)
    except ValueError as error:
        raise UsageError(f"cannot load --packed={folder}: {error}") from error


def _expert_layers(folder: Path) -> list[CpuExperts]:
    layers = [m.cpu_layer for m in _open(folder).modules() if hasattr(m, "cpu_layer")]
    gc.collect()
    return layers


def _verdict(result: Tensors, peer: Tensors | None, **extra: float) -> Verdict:
    if not result["kl"].isfinite().all():
        return Verdict(problem="the logits are not finite")
    return Verdict(extra={**divergence.summarize(result, peer), **extra})
