"""Runs a sample through a model that holds none of its matrices, and rounds them on the way."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.logging import tqdm

import moekit
from moekit.kernels.base.checksums import checksum
from moekit.kernels.base.cpu import CpuPool, pool_or_default
from moekit.kernels.checkpoints import Layer, StreamedLayer
from moekit.kernels.cpu_matmul import PackedMatrix
from moekit.kernels.cpu_moe import CpuExperts
from moekit.kernels.formats import layer_formats
from moekit.kernels.models._architectures import install_experts
from moekit.kernels.models._checkpoint import Checkpoint
from moekit.kernels.models._dense import dense_layers, tied_weights
from moekit.kernels.models._pretrained import without_experts
from moekit.kernels.models.calibration._modules import (
    MIN_EXPERT_TOKENS,
    Rounder,
    StreamedExperts,
    StreamedLinear,
)
from moekit.kernels.models.calibration._progress import Progress, open_progress
from moekit.kernels.models.calibration._text import Sample


@dataclasses.dataclass
class Calibration:
    """The finished strips. `record` goes into the manifest, once every layer has been applied."""

    checkpoint: Checkpoint
    progress: Progress
    record: dict[str, Any]

    def apply(self, layer: Layer, packed: CpuExperts) -> None:
        """Overwrites the uncalibrated experts of a newly packed layer."""
        strips, name = self.progress.load(layer.geometry.name) or {}, layer.geometry.name
        for expert, pair in strips.items():
            for matrix, data in zip((packed.native.gate_up, packed.native.down), pair, strict=True):
                if data is not None:
                    matrix.import_expert(expert, data.data_ptr())
        rare = sorted(set(range(packed.num_experts)) - set(strips))
        if rare and "int4" in layer_formats(packed.format):
            self.record["uncalibrated_experts"][name] = rare

    def dense(self, name: str, pool: CpuPool | None) -> PackedMatrix | None:
        if (strips := self.progress.load(name)) is None:
            return None
        rows, columns = self.checkpoint.skeleton.get_submodule(name).weight.shape
        return PackedMatrix.from_bytes(strips, "int4", (rows, columns), pool=pool)


@contextlib.contextmanager
def calibrate(
    checkpoint: Checkpoint,
    sample: Sample,
    format: str | None,
    dense_format: str | None,
    pool: CpuPool | None,
    destination: Path,
) -> Iterator[Calibration]:
    """The work is kept beside `destination`, for another attempt, until the block has succeeded."""
    formats = (layer_formats(layer.cpu_format(format)) for layer in checkpoint.layers)
    if dense_format != "int4" and not any("int4" in parts for parts in formats):
        raise ValueError(
            f"calibration would change nothing: the experts of {checkpoint.files.name} keep their "
            "stored four-bit values, and dense_format is not int4"
        )
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    record = {
        "method": "gptq",
        **sample.record,
        "model": Path(checkpoint.files.name).name,
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        "versions": {m.__name__: str(m.__version__) for m in (moekit, torch, transformers)},
        "min_expert_tokens": MIN_EXPERT_TOKENS,
        "uncalibrated_experts": {},
    }
    source = checkpoint.files.read_config(), _file_states(checkpoint)
    inputs = record, sample.sequences.tolist(), format, dense_format, source
    with open_progress(destination, checksum(repr(inputs).encode())) as progress:
        rounder = Rounder(pool_or_default(pool), progress, device)
        with torch.no_grad():
            _run(_streamed_model(checkpoint, format, dense_format, rounder), sample, rounder)
        yield Calibration(checkpoint, progress, record)


def _file_states(checkpoint: Checkpoint) -> list[tuple[str, int, int]]:
    weights = list(checkpoint.dense.values())
    for layer in checkpoint.layers:
        assert isinstance(layer, StreamedLayer)
        weights += [matrix.weight for expert in layer.experts for matrix in expert]
    paths = {*checkpoint.adapter_files, *(weight.values.path for weight in weights)}
    return sorted((str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in paths)


def _streamed_model(
    checkpoint: Checkpoint, format: str | None, dense_format: str | None, rounder: Rounder
) -> Any:
    sources = {
        name: checkpoint.sources[f"{name}.weight"]
        for name, module in checkpoint.skeleton.named_modules()
        if type(module) is torch.nn.Linear and f"{name}.weight" in checkpoint.sources
    }
    unread = set(sources.values()) - tied_weights(checkpoint)
    model = without_experts(checkpoint, torch.float32, None, unread)
    rounded = dense_layers(checkpoint) if dense_format == "int4" else {}
    head = model.get_output_embeddings()
    for name, source in sources.items():
        layer, read = model.get_submodule(name), functools.partial(_read_finite, checkpoint, source)
        label = name if name in rounded else None
        model.set_submodule(name, StreamedLinear(layer, read, rounder, label, layer is head))
    for layer in checkpoint.layers:
        install_experts(model, layer.geometry, StreamedExperts(layer, format, rounder))
    return model.to(rounder.device).eval()


def _read_finite(checkpoint: Checkpoint, source: str) -> torch.Tensor:
    weight = checkpoint.read_dense(source)
    if not weight.isfinite().all():
        raise checkpoint.dense[source].values.error("holds or scales to NaN or infinity")
    return weight


def _run(model: Any, sample: Sample, rounder: Rounder) -> None:
    """The model's own forward pass makes the masks and positions, whatever its architecture."""
    progress, finished = rounder.progress, rounder.progress.layers
    first = next(name for name, m in model.named_modules() if isinstance(m, StreamedExperts))
    layers = model.get_submodule(re.split(r"\.\d+\.", first)[0])
    with tqdm(total=len(layers), initial=finished, desc="Calibrating", unit="layer") as bar:

        def run_layer(index: int, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
            if index < finished:
                return progress.output
            progress.finish_layer(output := forward(*inputs, **options))
            bar.update()
            return output

        for index, layer in enumerate(layers):
            layer.forward = functools.partial(run_layer, index, layer.forward)
        model(sample.sequences.to(rounder.device), use_cache=False, output_router_logits=False)
