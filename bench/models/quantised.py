"""A model's predictions with every expert quantised, against its own in float32."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from moekit._files import replacing
from moekit.bench.harness import display, machine
from moekit.bench.harness.runner import Implementation, Verdict
from moekit.bench.harness.schema import OURS
from moekit.bench.harness.workload import Batch
from moekit.bench.models import divergence, real_model
from moekit.bench.peers import ggml, ggml_build
from moekit.bench.peers.engine import Setup, Unavailable
from moekit.kernels.cpu_moe import CpuExperts

_CACHE_VERSION = 1

Tensors = dict[str, torch.Tensor]


@dataclasses.dataclass
class QuantisedModel:
    """`cache` keeps the float32 logits and ggml's results."""

    model: real_model.RealModel
    sequences: torch.Tensor
    cache: Path | None

    @functools.cached_property
    def reference(self) -> torch.Tensor:
        def compute() -> Tensors:
            return {"logits": self._logits("float32", self.model.float32_experts)}

        return self._cached("float32", compute)["logits"]

    def implementations(self, format: str, with_ggml: bool) -> Iterator[Implementation]:
        """ggml comes first, so that moekit's divergence can be set against it token by token."""
        peer: Tensors = {}
        variant = next(iter(ggml.TYPES.get(format, ())), "")

        def theirs() -> Verdict:
            name = f"ggml-{ggml_build.VERSION}-{variant}"
            try:
                peer.update(self._cached(name, lambda: self._ggml(format, variant)))
            except Unavailable as error:
                return Verdict(obstacle=str(error))
            return _verdict(peer, None)

        def experts(layer: int, batch: Batch) -> torch.Tensor:
            weights = self.model.layers[layer]
            packed = CpuExperts.from_experts(weights.experts(), weights.shape.num_experts, format)
            return packed(batch.x, batch.ids, batch.weights)

        def ours() -> Verdict:
            logits = self._logits(f"moekit {format}", experts)
            return _verdict(divergence.by_token(self.reference, logits), peer or None)

        if with_ggml and variant:
            yield Implementation("ggml", theirs, settings={"variant": variant})
        yield Implementation(OURS, ours, settings={"variant": format})

    def _ggml(self, format: str, variant: str) -> Tensors:
        ggml.library()  # A missing build is found before the reference is computed.
        threads = machine.usable_cpus()

        def experts(layer: int, batch: Batch) -> torch.Tensor:
            setup = Setup([self.model.layers[layer]], format, [threads], len(batch))
            engine = ggml.variants(setup)[variant]()
            with engine.turn(threads):
                return engine.prepare(0, batch, threads)()

        return divergence.by_token(self.reference, self._logits(f"ggml {variant}", experts))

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


def _verdict(result: Tensors, peer: Tensors | None) -> Verdict:
    if not result["kl"].isfinite().all():
        return Verdict(problem="the logits are not finite")
    return Verdict(extra=divergence.summarize(result, peer))
