"""Which dense layers `dense_format` packs, and their packing."""

import warnings

import torch

from moekit.kernels.base.cpu import CpuPool
from moekit.kernels.checkpoints import CheckpointError
from moekit.kernels.cpu_matmul import PackedMatrix
from moekit.kernels.formats import DENSE_FORMATS
from moekit.kernels.models._checkpoint import Checkpoint
from moekit.kernels.models._linear import PackedLinear, tied_parameters

# MLA's kv_b_proj is left out, since attention on the latent cache reads it by rows and by columns.
_NAMES = frozenset(
    {"q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "q_a_proj", "q_b_proj"}
    | {"kv_a_proj_with_mqa", "in_proj_qkvz", "in_proj_qkv", "in_proj_z", "out_proj"}
    | {"gate_proj", "up_proj", "down_proj", "gate_up_proj", "input_linear", "output_linear"}
    | {"lm_head"}
)
_ROUTERS = frozenset({"router", "gate"})


def check_dense_format(dense_format: str | None) -> None:
    if dense_format is not None and dense_format not in DENSE_FORMATS:
        raise ValueError(
            f"dense_format must be {' or '.join(DENSE_FORMATS)}, or left out to keep the dense "
            f"layers exact; got {dense_format!r}"
        )


def choose_dense_format(
    checkpoint: Checkpoint, asked: str | None, calibrating: bool = False
) -> str | None:
    """A folder with packed dense layers has its own format."""
    stored = checkpoint.packed_dense
    if stored.format and asked not in (None, stored.format):
        raise CheckpointError(
            f"{checkpoint.files.name} has its dense layers packed as {stored.format}, and they are "
            f"never quantised again: leave out dense_format={asked!r}, or pack the original "
            "checkpoint in that format"
        )
    chosen = stored.format or asked
    if chosen == "int4" and not (stored.calibrated or calibrating):
        warnings.warn(
            'dense_format="int4" without calibration multiplies a model\'s error several times: '
            'use "int8", or `moekit pack --dense_format=int4 --calibration_text=FILE`',
            stacklevel=4,
        )
    return chosen


def dense_layers(checkpoint: Checkpoint) -> dict[str, str]:
    """The name of each module to pack, and the checkpoint's name for its weight.

    A layer that transformers cuts out of a larger tensor has no weight of its own, and stays exact.
    """
    return {
        name: checkpoint.sources[f"{name}.weight"]
        for name, module in checkpoint.skeleton.named_modules()
        if is_packable(name, module) and f"{name}.weight" in checkpoint.sources
    }


def is_packable(name: str, module: torch.nn.Module) -> bool:
    is_listed = name.rpartition(".")[2] in _NAMES and _ROUTERS.isdisjoint(name.split("."))
    return is_listed and type(module) is torch.nn.Linear


def replaced_weights(checkpoint: Checkpoint) -> set[str]:
    """The checkpoint's weights that only packed layers use, so that no exact copy is needed."""
    return set(dense_layers(checkpoint).values()) - tied_weights(checkpoint)


def tied_weights(checkpoint: Checkpoint) -> set[str]:
    names = {name for pair in checkpoint.skeleton.all_tied_weights_keys.items() for name in pair}
    return {source for name, source in checkpoint.sources.items() if name in names}


def pack_weight(
    checkpoint: Checkpoint, source: str, format: str, pool: CpuPool | None
) -> PackedMatrix:
    if stored := checkpoint.packed_dense.weights.get(source):
        return stored.open(pool)
    weight = checkpoint.read_dense(source)
    try:
        return PackedMatrix(weight.float() if weight.itemsize > 4 else weight, format, pool=pool)
    except ValueError as error:
        raise checkpoint.dense[source].values.error(f"cannot be packed: {error}") from None


def pack_linears(
    model: torch.nn.Module, checkpoint: Checkpoint, format: str, pool: CpuPool | None
) -> None:
    """Reads and packs one weight at a time. The model holds only stand-ins for the untied ones."""
    shared = tied_parameters(model)
    for name, source in dense_layers(checkpoint).items():
        layer = model.get_submodule(name)
        weight, bias = layer.get_parameter("weight"), layer._parameters["bias"]
        matrix = pack_weight(checkpoint, source, format, pool)
        tied = weight if weight in shared else None
        model.set_submodule(name, PackedLinear(matrix, bias, weight.dtype, tied))
