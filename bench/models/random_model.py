"""A random Qwen3-MoE of a real model's sizes, which is quick to make and quick to check.

All layers have the same values, a few experts fill all slots, and the vocabulary's rows repeat.
Each copy still has an address of its own, so an engine reads as much as for a trained model.

The weights are those of a narrow model, whose hidden state is spread over the full width by a
matrix with orthogonal rows. Both compute the same function, so the narrow one is the reference.
Most rounding error also falls outside that subspace, where no weight reads it. A right engine thus
stays far closer to the reference than one that drops an expert, even at four bits.
"""

import functools
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers

from moekit.bench.harness import display
from moekit.bench.models import divergence, stored
from moekit.bench.models.engines import CACHE
from moekit.bench.models.subject import Subject
from moekit.bench.peers import llama_cpp, torch_loop
from moekit.bench.shapes import ModelShape
from moekit.kernels import CpuExperts
from moekit.kernels.checkpoints import Files, write_packed

_VERSION = 1  # Of the weights' values. Files made with another are not used.
_NARROWING = 32
_DISTINCT_EXPERTS = 8
_DISTINCT_TOKENS = 4096
_TEXT_TOKENS = 1 << 15
_CONTROL_TOKENS = 128
_SHARE_OF_DROPPED_KL = 1 / 3
_ROPE_BASE, _NORM_EPSILON = 1e6, 1e-6

# Each weight of a layer but its experts, with its name in a GGUF file.
_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate": "ffn_gate_inp",
}
_ENDS = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_EXPERTS = ("gate", "up", "down")
_WRITERS = ("self_attn.o_proj", "down")  # They add to the hidden state. The others read it.
_BY_TOKEN = ("model.embed_tokens", "lm_head")


class RandomModel(Subject):
    packed = True

    def __init__(self, name: str, shape: ModelShape) -> None:
        self.name, self._shape = f"random {name}, {shape.layers} layers", shape
        self._width = shape.experts.hidden_size // _NARROWING
        self._identity = _VERSION, shape
        self._caches: dict[int, Path] = {}
        self.vocabulary = shape.vocabulary

    def cached_values(self, tokens: int) -> int:
        shape = self._shape
        return 2 * tokens * shape.layers * shape.key_value_heads * shape.head_size

    def weight_bytes(self, bits: int) -> int:
        shape, experts = self._shape, self._shape.experts
        attention = 2 * (shape.heads + shape.key_value_heads) * shape.head_size
        dense = (shape.layers * attention + shape.vocabulary) * experts.hidden_size
        return (shape.layers * experts.num_experts * experts.weights_per_expert + dense) * bits // 8

    def text(self) -> list[int]:
        return np.random.default_rng(0).integers(self._shape.vocabulary, size=_TEXT_TOKENS).tolist()

    def logits(self, context: Sequence[int], tokens: Sequence[int]) -> torch.Tensor:
        """Also keeps the context's keys and values, which spare llama.cpp a slow prefill."""
        with stored.building("logits", (self._identity, [*context], [*tokens])) as (path, new):
            if new:
                display.note(f"computing float32 logits of {len(context) + len(tokens)} tokens ...")
                new.mkdir()
                result = self._run([*context, *tokens], len(tokens), dropping=False)
                np.save(new / "logits.npy", result.logits[0].numpy())
                layers = result[CACHE].layers
                pairs = [torch.cat([layer.keys, layer.values]).half() for layer in layers]
                cache = torch.stack(pairs, 1)[:, :, :, : len(context)].transpose(2, 3).flatten(3)
                np.save(new / "cache.npy", cache.numpy())
        self._caches[len(context)] = path / "cache.npy"
        return self._by_token(torch.from_numpy(np.load(path / "logits.npy")).T).T

    def kl_limit(self, settings: Mapping[str, str]) -> float:
        return _SHARE_OF_DROPPED_KL * self.dropped_kl

    @functools.cached_property
    def dropped_kl(self) -> float:
        """What it costs if each token loses one of its experts in every layer."""
        tokens = self.text()[:_CONTROL_TOKENS]
        right, wrong = (self._run(tokens, len(tokens), drop).logits[0] for drop in (False, True))
        return float(divergence.by_token(right, wrong)["kl"].mean())

    def for_moekit(self, format: str | None) -> dict[str, Any]:
        with stored.building("packed", (self._identity, format)) as (path, new):
            if new:
                display.note(f"writing the model with {format} experts ...")
                self._config(self._shape.experts.hidden_size).save_pretrained(new.parent / "config")
                count, wide = self._shape.experts.num_experts, self._wide
                triples = ([wide[n][e % _DISTINCT_EXPERTS] for n in _EXPERTS] for e in range(count))
                layer = CpuExperts.from_experts(triples, count, format or "int8")
                files, layers = Files.find(str(new.parent / "config"), None), self._shape.layers
                write_packed(new, files, itertools.repeat(layer, layers), self._dense())
        return {"name_or_dir": path}

    def for_transformers(self) -> str:
        with stored.building("checkpoint", self._identity) as (path, new):
            if new:
                display.note("writing the model in bf16 ...")
                self._config(self._shape.experts.hidden_size).save_pretrained(new)
                gate_up, down = self._all_experts(self._wide)
                shards = [dict(self._dense())] + [
                    {
                        f"model.layers.{index}.mlp.experts.gate_up_proj": gate_up,
                        f"model.layers.{index}.mlp.experts.down_proj": down,
                    }
                    for index in range(self._shape.layers)
                ]
                files: dict[str, str] = {}
                for index, shard in enumerate(shards):
                    safetensors.torch.save_file(shard, new / f"model-{index}.safetensors")
                    files |= dict.fromkeys(shard, f"model-{index}.safetensors")
                listing = json.dumps({"metadata": {}, "weight_map": files})
                (new / "model.safetensors.index.json").write_text(listing)
        return str(path)

    def for_llama_cpp(self, format: str | None, target: str) -> llama_cpp.Source:
        assert format
        with stored.building("llama", (self._identity, format), ".gguf") as (path, new):
            if new:
                display.note(f"writing the model as {llama_cpp.TYPES[format]} ...")
                self._write_gguf(new, llama_cpp.TYPES[format], target)
        return llama_cpp.Source(path, self._shape.experts.top_k, self._caches)

    def _config(self, hidden_size: int, **changes: Any) -> Any:
        shape = self._shape
        settings = {
            "vocab_size": shape.vocabulary,
            "hidden_size": hidden_size,
            "moe_intermediate_size": shape.experts.intermediate_size,
            "num_hidden_layers": shape.layers,
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.key_value_heads,
            "head_dim": shape.head_size,
            "num_experts": shape.experts.num_experts,
            "num_experts_per_tok": shape.experts.top_k,
            "norm_topk_prob": True,
            "rms_norm_eps": _NORM_EPSILON,
            "rope_parameters": {"rope_type": "default", "rope_theta": _ROPE_BASE},
            "max_position_embeddings": _TEXT_TOKENS,
            "dtype": "bfloat16",
        }
        return transformers.AutoConfig.for_model("qwen3_moe", **settings | changes)

    @functools.cached_property
    def _narrow(self) -> dict[str, torch.Tensor]:
        shape, width, generator = self._shape, self._width, torch.Generator().manual_seed(0)
        queries, keys = shape.heads * shape.head_size, shape.key_value_heads * shape.head_size
        inner, tokens = shape.experts.intermediate_size, min(shape.vocabulary, _DISTINCT_TOKENS)

        def matrix(*size: int, gain: float = 1.0) -> torch.Tensor:
            """Rows of equal length, so that no expert and no token is favoured."""
            return gain * torch.nn.functional.normalize(
                torch.randn(size, generator=generator), dim=-1
            )

        # Equal layers add much the same to a token, so each gets a share of its embedding's size.
        share = 1 / shape.layers
        norms = ("input_layernorm", "post_attention_layernorm", "model.norm")
        return {name: torch.ones(width) for name in norms} | {
            "model.embed_tokens": matrix(tokens, width, gain=width**0.5),
            "self_attn.q_proj": matrix(queries, width),
            "self_attn.k_proj": matrix(keys, width),
            "self_attn.v_proj": matrix(keys, width),
            "self_attn.o_proj": matrix(width, queries, gain=share),
            # Sharp attention still depends on single tokens in a long context.
            "self_attn.q_norm": torch.full((shape.head_size,), 3.0),
            "self_attn.k_norm": torch.ones(shape.head_size),
            "mlp.gate": matrix(shape.experts.num_experts, width, gain=2),
            "gate": matrix(_DISTINCT_EXPERTS, inner, width),
            "up": matrix(_DISTINCT_EXPERTS, inner, width),
            "down": matrix(_DISTINCT_EXPERTS, width, inner, gain=3 * share),
            "lm_head": matrix(tokens, width, gain=2),
        }

    @functools.cached_property
    def _wide(self) -> dict[str, torch.Tensor]:
        hidden, generator = self._shape.experts.hidden_size, torch.Generator().manual_seed(1)
        # Spreading keeps a state's root mean square, and so what the norms do to it.
        basis = torch.linalg.qr(torch.randn(hidden, self._width, generator=generator)).Q.T
        spread, gather = basis * _NARROWING**0.5, basis / _NARROWING**0.5

        def widen(name: str, weight: torch.Tensor) -> torch.Tensor:
            if weight.dim() == 1:
                return weight if name.startswith("self_attn") else torch.ones(hidden)
            if name in _WRITERS:
                return spread.T @ weight
            return weight @ (spread if name == "model.embed_tokens" else gather)

        return {name: widen(name, w).bfloat16().contiguous() for name, w in self._narrow.items()}

    def _by_token(self, rows: torch.Tensor) -> torch.Tensor:
        return rows[torch.arange(self._shape.vocabulary) % len(rows)]

    def _all_experts(self, weights: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        slots = torch.arange(self._shape.experts.num_experts) % _DISTINCT_EXPERTS
        return torch.cat([weights["gate"], weights["up"]], 1)[slots], weights["down"][slots]

    def _dense(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name in _ENDS:
            weight = self._wide[name]
            yield f"{name}.weight", self._by_token(weight) if name in _BY_TOKEN else weight
        for index, name in itertools.product(range(self._shape.layers), _LAYER):
            yield f"model.layers.{index}.{name}.weight", self._wide[name].clone()

    @functools.cached_property
    def _reference(self) -> Any:
        narrow = self._narrow
        config = self._config(self._width, vocab_size=len(narrow["lm_head"]), dtype="float32")
        with torch.device("meta"):
            model: Any = transformers.AutoModelForCausalLM.from_config(config)
        model.model.rotary_emb = type(model.model.rotary_emb)(config)
        state = {f"{name}.weight": narrow[name] for name in _ENDS}
        for index, name in itertools.product(range(self._shape.layers), _LAYER):
            state[f"model.layers.{index}.{name}.weight"] = narrow[name]
        model.load_state_dict(state, strict=False, assign=True)  # `_run` gives it its experts.
        return model.eval()

    @torch.no_grad()
    def _run(self, tokens: Sequence[int], outputs: int, dropping: bool) -> Any:
        narrow, model = self._narrow, self._reference
        gate_up = torch.cat([narrow["gate"], narrow["up"]], 1)

        def experts(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
            if dropping:
                weights = weights.scatter(1, torch.arange(len(x))[:, None] % ids.shape[1], 0)
            return torch_loop.forward(gate_up, narrow["down"], x, ids % _DISTINCT_EXPERTS, weights)

        for layer in model.model.layers:
            layer.mlp.experts.forward = experts
        return model(torch.tensor([tokens]) % len(narrow["lm_head"]), logits_to_keep=outputs)

    def _write_gguf(self, path: Path, type_name: str, target: str) -> None:
        """With the types that llama.cpp's own tool chooses, which gives Q4_0 a head of Q6_K."""
        import gguf

        shape, writer = self._shape, gguf.GGUFWriter(path, "qwen3moe")
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(shape.vocabulary)
        writer.add_block_count(shape.layers)
        writer.add_context_length(_TEXT_TOKENS)
        writer.add_embedding_length(shape.experts.hidden_size)
        writer.add_feed_forward_length(shape.experts.intermediate_size * shape.experts.top_k)
        writer.add_expert_feed_forward_length(shape.experts.intermediate_size)
        writer.add_expert_count(shape.experts.num_experts)
        writer.add_expert_used_count(shape.experts.top_k)
        writer.add_head_count(shape.heads)
        writer.add_head_count_kv(shape.key_value_heads)
        writer.add_key_length(shape.head_size)
        writer.add_value_length(shape.head_size)
        writer.add_rope_freq_base(_ROPE_BASE)
        writer.add_layer_norm_rms_eps(_NORM_EPSILON)

        def add(name: str, names: Sequence[str]) -> None:
            values, type = self._wide[name].float().numpy(), None
            if values.ndim > 1 and name != "mlp.gate":
                is_q6 = name == "lm_head" and type_name == "Q4_0"
                type = gguf.GGMLQuantizationType["Q6_K" if is_q6 else type_name]
                values = llama_cpp.quantize(values, type, target)
            if name in (*_BY_TOKEN, *_EXPERTS):
                count = shape.vocabulary if name in _BY_TOKEN else shape.experts.num_experts
                values = values[np.arange(count) % len(values)]
            for own in names:
                writer.add_tensor(f"{own}.weight", values, raw_dtype=type)

        for name, own in _ENDS.items():
            add(name, [own])
        for name, own in (_LAYER | {name: f"ffn_{name}_exps" for name in _EXPERTS}).items():
            add(name, [f"blk.{index}.{own}" for index in range(shape.layers)])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
