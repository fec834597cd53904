"""GGUF files: the experts of any architecture, and the other weights of the listed ones."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import gguf
import torch

from moekit.kernels.checkpoints._files import Files
from moekit.kernels.checkpoints._ggml import Blocks
from moekit.kernels.checkpoints._gguf_reader import Reader
from moekit.kernels.checkpoints._layers import Geometry, Matrix, unstack
from moekit.kernels.checkpoints._stored import CheckpointError, Stored, tensor_error
from moekit.kernels.checkpoints._weights import Rearranged, Weight

_Config = Mapping[str, Any]
_Type = gguf.GGMLQuantizationType
_FLOATS = {_Type.F32: torch.float32, _Type.F16: torch.float16, _Type.BF16: torch.bfloat16}


class _Architecture(NamedTuple):
    name: str
    # llama.cpp's converter reorders these rows to suit its rotary embedding.
    permutes_query_and_key: bool = False


# By transformers' model type. Each is known to need no rearrangement but those in `_dense_weight`.
_ARCHITECTURES = {
    "deepseek_v3": _Architecture("deepseek2"),
    "glm4_moe": _Architecture("glm4moe"),
    "gpt_oss": _Architecture("gpt-oss"),
    "granitemoe": _Architecture("granitemoe", permutes_query_and_key=True),
    "mixtral": _Architecture("llama", permutes_query_and_key=True),
    "olmoe": _Architecture("olmoe"),
    "qwen3_moe": _Architecture("qwen3moe"),
}
# Parameters that the gguf package knows under no name, or under an older one.
_BLOCK_NAMES = {
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "self_attn.sinks": "attn_sinks.weight",
}


@dataclasses.dataclass(frozen=True)
class _Multiplied(Weight):
    """A weight times its `.scale` tensor, which has one value, or one for each expert."""

    weight: Weight
    scale: Stored

    always_out_in: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    @property
    def encoding(self) -> str:
        return f"{self.weight.encoding} with a second scale"

    def read(self) -> torch.Tensor:
        values, scale = self.weight.read().float(), self.scale.read().float()
        return values * scale.view(-1, *[1] * (values.dim() - 1))

    def __getitem__(self, expert: int) -> "_Multiplied":
        scale = self.scale[expert] if self.scale.shape[0] > 1 else self.scale
        return _Multiplied(self.values[expert], self.weight[expert], scale)


def _split_names(name: str) -> list[str]:
    """All the files of a model that gguf-split cut up, given any one."""
    if split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", name):
        return [f"{split[1]}-{n + 1:05}-of-{split[2]}.gguf" for n in range(int(split[2]))]
    return [name]


class GgufFile:
    def __init__(self, files: Files, name: str) -> None:
        """`name` is a path, or else the name of one of the model's files."""
        path = Path(name).expanduser()
        if not path.is_file() and not path.is_absolute():
            files.fetch(_split_names(name))
            path = files.folder / name
        self.path = path
        self.first_part = path.with_name(_split_names(path.name)[0])  # It has the metadata.
        self._architecture = None
        self._weights: dict[str, Weight] = {}
        self._used: set[str] = set()
        for part in _split_names(path.name):
            self._add(path.with_name(part))

    def _add(self, path: Path) -> None:
        if not path.is_file():
            raise CheckpointError(f"{path} is missing")
        try:
            reader = Reader(path)
        except CheckpointError:
            raise
        except (ValueError, IndexError, KeyError) as error:
            raise CheckpointError(f"{path} is not a GGUF file, or is truncated: {error}") from None
        if reader.byte_order != "I":
            raise CheckpointError(f"{path} is big-endian, which is not supported")
        if field := reader.get_field("general.architecture"):
            self._architecture = field.contents()
        for tensor in reader.tensors:
            if tensor.name in self._weights:
                raise tensor_error(path, tensor.name, "is stored twice")
            shape, type = tuple(reversed(tensor.shape.tolist())), tensor.tensor_type
            stored = functools.partial(Stored, path, tensor.name, offset=tensor.data_offset)
            if type in _FLOATS:
                self._weights[tensor.name] = Weight(stored(_FLOATS[type], shape))
            else:
                byte_shape = tuple(gguf.quant_shape_to_byte_shape(shape, type))
                self._weights[tensor.name] = Blocks(stored(torch.uint8, byte_shape), type)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: weight.shape for name, weight in self._weights.items()}

    def _weight(self, name: str) -> Weight:
        if name not in self._weights:
            raise tensor_error(self.path, name, "is missing")
        self._used.add(name)
        weight, scale_name = self._weights[name], name.removesuffix(".weight") + ".scale"
        if scale_name not in self._weights:
            return weight
        scale = self._weights[scale_name]
        if self._architecture == "gemma4" and name.endswith("ffn_down_exps.weight"):
            # This one is the router's per_expert_scale, which the model applies by itself.
            if weight.encoding == "NVFP4":
                raise scale.values.error("has the router's scale in it, which is not supported")
            return weight
        if scale.quantised:
            raise scale.values.error(f"is a scale of the unsupported type {scale.encoding}")
        scale.values.expect((1,), weight.shape[:-2] or (1,))
        self._used.add(scale_name)
        return _Multiplied(weight.values, weight, scale.values)

    def experts(self, layer: Geometry) -> list[list[Matrix]]:
        block = f"blk.{_block_of(layer.name)[0]}"
        count, hidden, rows = layer.num_experts, layer.hidden_size, layer.intermediate_size
        if not layer.gating.gated:
            shapes = {"up": (rows, hidden), "down": (hidden, rows)}
        elif f"{block}.ffn_gate_up_exps.weight" in self._weights and not layer.gating.interleaved:
            shapes = {"gate_up": (2 * rows, hidden), "down": (hidden, rows)}
        else:
            shapes = {"gate": (rows, hidden), "up": (rows, hidden), "down": (hidden, rows)}
        projections = [
            self._projection(f"{block}.ffn_{name}", count, shape) for name, shape in shapes.items()
        ]
        return [list(matrices) for matrices in zip(*projections, strict=True)]

    def _projection(self, stem: str, count: int, shape: tuple[int, int]) -> list[Matrix]:
        if f"{stem}_exps.weight" in self._weights or f"{stem}.0.weight" not in self._weights:
            return unstack(self._weight(f"{stem}_exps.weight"), count, *shape)
        # The first files of Mixtral have a tensor for each expert.
        weights = [self._weight(f"{stem}.{expert}.weight") for expert in range(count)]
        for weight in weights:
            weight.expect_shape(shape)
        return [Matrix(weight) for weight in weights]

    def unused(self) -> list[str]:
        """The tensors that `experts` and `dense` have not taken, but for harmless ones."""
        # A block that predicts a further token is not part of the model's output.
        spare = tuple({name.partition("nextn.")[0] for name in self._weights if ".nextn." in name})
        return [
            name
            for name in self._weights
            # moekit chooses its own activation scales.
            if name not in self._used and not name.endswith(".input_scale")
            if not name.startswith(spare)
        ]

    def dense(self, config: _Config, parameters: Iterable[str]) -> dict[str, Weight] | None:
        """The weights of the named parameters, or None if they must come from elsewhere."""
        architecture = _ARCHITECTURES.get(config["model_type"])
        if architecture is None or "token_embd.weight" not in self._weights:
            return None
        if self._architecture != architecture.name:
            raise CheckpointError(
                f"{self.path} holds a {self._architecture} model, but config.json describes "
                f"{config['model_type']} ({architecture.name})"
            )
        code = next(
            code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name
        )
        names = gguf.get_tensor_name_map(code, config["num_hidden_layers"])
        return {name: self._dense_weight(name, names, architecture, config) for name in parameters}

    def _dense_weight(
        self, name: str, names: Any, architecture: _Architecture, config: _Config
    ) -> Weight:
        index, inner = _block_of(name)

        def in_block(*suffixes: str) -> list[Weight]:
            return [self._weight(f"blk.{index}.{suffix}") for suffix in suffixes]

        if inner in _BLOCK_NAMES:
            return in_block(_BLOCK_NAMES[inner])[0]
        if inner == "mlp.experts.gate_up_proj_bias":
            return Rearranged.of(_interleave, *in_block("ffn_gate_exps.bias", "ffn_up_exps.bias"))
        if (
            inner == "self_attn.kv_b_proj.weight"
            and f"blk.{index}.attn_k_b.weight" in self._weights
        ):
            return Rearranged.of(_join_heads, *in_block("attn_k_b.weight", "attn_v_b.weight"))
        weight = self._weight(names.get_name(name, try_suffixes=(".weight", ".bias")) or name)
        if architecture.permutes_query_and_key and re.match(r"self_attn\.[qk]_proj\.", inner):
            heads = config["num_attention_heads" if ".q_proj" in inner else "num_key_value_heads"]
            return Rearranged.of(functools.partial(_unpermute, heads), weight)
        return weight


def _block_of(name: str) -> tuple[str | None, str]:
    """Splits a name in the model into its decoder layer's number and the rest."""
    found = re.search(r"layers\.(\d+)\.(.*)", name)
    return (found[1], found[2]) if found else (None, name)


def _interleave(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return torch.stack([gate, up], dim=-1).flatten(-2)


def _join_heads(key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return torch.cat([key.mT, value], dim=1).flatten(0, 1)


def _unpermute(heads: int, rows: torch.Tensor) -> torch.Tensor:
    return rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
