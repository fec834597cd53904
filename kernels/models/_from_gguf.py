"""A model's configuration and tokenizer, from the metadata of a GGUF file.

transformers reads the metadata and builds the tokenizer. The configuration is made here, because
its own lacks most of these families.
"""

import json
import shutil
import struct
import tempfile
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers.integrations.gguf import gguf_tokenizer_mapping, read_gguf_metadata

from moekit.kernels.checkpoints import CheckpointError, Files

# Each table gives the GGUF key of transformers' settings. All of these must be in the file.
_COMMON = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_experts_per_tok": "expert_used_count",
}
_LOCAL = {"num_local_experts": "expert_count"}
_WIDTH = {"moe_intermediate_size": "expert_feed_forward_length"}
_HEAD = {"head_dim": "attention.key_length"}
_GROUPED = _WIDTH | {
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "routed_scaling_factor": "expert_weights_scale",
}
_GRANITE = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_LATENT = {"kv_lora_rank": "attention.kv_lora_rank", "qk_rope_head_dim": "rope.dimension_count"}
_FAMILIES = {
    "deepseek2": ("deepseek_v3", _GROUPED | _LATENT),
    "glm4moe": ("glm4_moe", _GROUPED | _HEAD),
    "gpt-oss": ("gpt_oss", _LOCAL | _HEAD | {"sliding_window": "attention.sliding_window"}),
    "granitemoe": ("granitemoe", _LOCAL | _GRANITE),
    "llama": ("mixtral", _LOCAL),
    "olmoe": ("olmoe", {"num_experts": "expert_count"}),
    "qwen3moe": ("qwen3_moe", _WIDTH | _HEAD | {"num_experts": "expert_count"}),
}
# Under "refact" llama.cpp also splits off each digit, but Granite's own tokenizer does not.
_GPT2_SPLITS = ("default", "gpt-2", "olmo", "refact")
_SAME_SPLIT = {"glm4": "llama-bpe"}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model")


def _metadata(path: Path) -> dict[str, Any]:
    try:
        metadata: dict[str, Any] = read_gguf_metadata(str(path))[0]
    except (ValueError, struct.error) as error:
        raise CheckpointError(f"cannot read the metadata of {path}: {error}") from None
    return metadata


def describe(name: str, path: Path, shapes: Mapping[str, tuple[int, ...]]) -> Files:
    """Stands in for the model's folder. `shapes` are those of the tensors in all of its parts."""
    metadata = _metadata(path)
    architecture = metadata["general.architecture"]
    advice = "name the original model, and give this file as gguf_file"
    if architecture not in _FAMILIES:
        raise CheckpointError(
            f"{path} has no config.json beside it, and moekit reads the configuration from the "
            f"file only for {', '.join(_FAMILIES)}, not for {architecture}: {advice}"
        )
    keys = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    try:
        config = _config(architecture, keys, shapes)
    except KeyError as error:
        problem = f"has no config.json beside it, and lacks {error.args[0]}"
        raise CheckpointError(f"{path} {problem}: {advice}") from None
    for ours, theirs in {"bos": "bos", "eos": "eos", "pad": "padding"}.items():
        config[f"{ours}_token_id"] = keys.get(f"tokenizer.ggml.{theirs}_token_id")
    generation = {key: value for key, value in config.items() if key.endswith("_token_id")}
    ends = (keys.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom"))
    generation["eos_token_id"] = [*dict.fromkeys(end for end in ends if end is not None)] or None
    files = _temporary(name)
    (files.folder / "config.json").write_text(json.dumps(config))
    (files.folder / "generation_config.json").write_text(json.dumps(generation))
    return files


def _config(
    architecture: str, keys: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Any]:
    model_type, names = _FAMILIES[architecture]
    config = {setting: keys[key] for setting, key in (_COMMON | names).items()}
    heads = config["num_attention_heads"]
    config["num_hidden_layers"] -= keys.get("nextn_predict_layers", 0)
    config |= {
        "model_type": model_type,
        "dtype": "bfloat16",
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "num_key_value_heads": keys.get("attention.head_count_kv", heads),
        "attention_bias": "blk.0.attn_q.bias" in shapes,
        "rope_parameters": (rope := _rope(architecture, keys)),
    }
    if "n_routed_experts" in config:
        # DeepSeek-V2 shares its architecture's name with V3, but routes without this bias.
        if (bias := f"blk.{config['num_hidden_layers'] - 1}.exp_probs_b.bias") not in shapes:
            raise KeyError(bias)
        config["norm_topk_prob"] = keys.get("expert_weights_norm", False)
        config["n_group"] = keys.get("expert_group_count", 1)
        config["topk_group"] = keys.get("expert_group_used_count", 1)
    if architecture == "deepseek2":
        suffix = "_mla" if "attention.key_length_mla" in keys else ""
        rotated = config["qk_rope_head_dim"]
        config["qk_nope_head_dim"] = keys[f"attention.key_length{suffix}"] - rotated
        config["v_head_dim"] = keys[f"attention.value_length{suffix}"]
        config["q_lora_rank"] = keys.get("attention.q_lora_rank")
        config["num_key_value_heads"] = heads
    elif architecture == "glm4moe":
        rope["partial_rotary_factor"] = keys["rope.dimension_count"] / config["head_dim"]
        config["use_qk_norm"] = "blk.0.attn_q_norm.weight" in shapes
    elif architecture == "qwen3moe":
        config["norm_topk_prob"] = True  # The file does not say, and llama.cpp always does this.
    elif architecture == "llama" and "attention.key_length" in keys:
        config["head_dim"] = keys["attention.key_length"]
    return config


def _rope(architecture: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10000.0)}
    if (kind := keys.get("rope.scaling.type", "none")) != "none":
        rope |= {"rope_type": kind, "factor": keys["rope.scaling.factor"]}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = keys["rope.scaling.original_context_length"]
        rope["truncate"] = keys.get("rope.scaling.yarn_truncate", architecture != "gpt-oss")
        optional = {"beta_fast": "beta_fast", "beta_slow": "beta_slow"}
        for setting, key in (optional | {"attention_factor": "attn_factor"}).items():
            if f"rope.scaling.yarn_{key}" in keys:
                rope[setting] = keys[f"rope.scaling.yarn_{key}"]
        if tenth := keys.get("rope.scaling.yarn_log_multiplier"):
            rope["mscale"] = rope["mscale_all_dim"] = round(10 * tenth, 6)
    return rope


def _temporary(name: str) -> Files:
    files = Files(name, Path(tempfile.mkdtemp(prefix="moekit-gguf-")))
    weakref.finalize(files, shutil.rmtree, files.folder, ignore_errors=True)
    return files


def has_tokenizer(files: Files) -> bool:
    return any((files.folder / name).is_file() for name in _TOKENIZER_FILES)


def read_tokenizer(path: Path) -> Any:
    """With its chat template."""
    if "tokenizer.ggml.tokens" not in _metadata(path):
        raise CheckpointError(f"{path} holds no tokenizer")
    if (splits := getattr(gguf_tokenizer_mapping, "GGUF_PRE_TOKENIZER_SPLITS", None)) is None:
        raise CheckpointError(
            f"transformers {transformers.__version__} cannot build the tokenizer of {path}: "
            "upgrade it, or take the tokenizer from the original model"
        )
    architecture, vocabulary, settings = gguf_tokenizer_mapping.get_gguf_tokenizer(str(path))
    split = vocabulary.get("pre_tokenizer_type", "default")
    vocabulary["pre_tokenizer_type"] = split = _SAME_SPLIT.get(split, split)
    backend, _ = gguf_tokenizer_mapping.convert_gguf_tokenizer(architecture, vocabulary)
    if split not in (*splits, *_GPT2_SPLITS):
        warnings.warn(
            f"{path}: transformers does not know how {split!r} splits text, so some of it may get "
            "other tokens than from the original model's tokenizer",
            stacklevel=3,
        )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings)


def with_tokenizer(files: Files, path: Path) -> Files:
    """The model's small files, and beside them the tokenizer that the GGUF file holds."""
    try:
        tokenizer = read_tokenizer(path)
    except ValueError as error:
        warnings.warn(f"the packed folder gets no tokenizer: {error}", stacklevel=3)
        return files
    completed = _temporary(files.name)
    files.copy_small_files(completed.folder)
    tokenizer.save_pretrained(completed.folder)
    return completed
