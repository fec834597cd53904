"""Shrinks the default configuration of any model, and gives the model random weights."""

import copy
import dataclasses

import torch
import transformers

from tests.models import tiny

LAYERS = 2


def _each(value, names):
    return dict.fromkeys(names.split(), value)


# A configuration takes those of these that it has.
SIZES = {
    **_each(tiny.VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    **_each(64, "hidden_size d_model moe_hidden_size out_hidden_size"),
    **_each(96, "intermediate_size ffn_hidden_size intermediate_size_mlp dense_intermediate_size"),
    **_each(64, "moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size"),
    **_each(64, "shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
    **_each(LAYERS, "num_hidden_layers n_layers num_layers"),
    **_each(4, "num_attention_heads num_key_value_heads n_heads num_heads"),
    **_each(4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_each(2, "num_experts_per_tok moe_topk moe_top_k moe_k top_k_experts"),
    **_each(1, "n_group topk_group first_k_dense_replace num_dense_layers depth"),
    **_each(32, "q_lora_rank kv_lora_rank o_lora_rank"),
    **_each(16, "head_dim qk_nope_head_dim qk_rope_head_dim v_head_dim"),
    **_each(8, "mamba_chunk_size chunk_size mamba_d_state ssm_state_size"),
    **_each(16, "linear_key_head_dim linear_value_head_dim linear_head_dim"),
    **_each(4, "linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads"),
    **_each(256, "max_position_embeddings max_seq_len"),
    **_each(1.5, "swiglu_limit mlp_gate_softcap"),  # Low enough to be reached.
    **_each(32, "index_head_dim indexer_head_dim hidden_size_per_layer_input mamba_head_dim"),
    **_each(4, "swa_num_attention_heads swa_num_key_value_heads mamba_num_heads mamba_n_heads"),
    **_each(16, "swa_head_dim kv_channels hc_lowrank"),
    **_each(2, "o_groups n_groups zero_expert_num n_shared_experts"),
    **_each(64, "shared_experts_intermediate_size first_dense_intermediate_size share_expert_dim"),
    **_each(64, "mlp_only_intermediate_size text_hidden_size projector_hidden_size mlp_dim"),
    **_each(64, "projection_intermediate_size projection_hidden_dim projection_hidden_size"),
    **_each(64, "adapter_in_dim adapter_out_dim adapter_input_size downsample_hidden_size"),
    **_each(64, "vision_output_dim projector_input_dim projector_output_dim output_channels"),
    "mlp_layer_types": ["sparse"] * LAYERS,
    "mlp_only_layers": [],
    "enable_moe_block": True,
    "mlp_up_softcap": 2.5,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# What those do not settle. Kinds of layer have the names that the oldest transformers knows too.
_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_INDEXED = {
    "layer_types": ["linear_attention", "qwen_sparse_attention"],
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
}


def _sections(*sizes, **rope):
    rope |= {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [*sizes]}
    return {"rope_parameters": rope}


EXTRA = {
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v4": {"mlp_layer_types": ["moe"] * LAYERS},
    "dots3_note_vision_encoder": {"pyramid_num_routed": [0, 0]},
    "glm4v_moe_text": _sections(2, 1, 1, partial_rotary_factor=0.5),
    "glm5_next_text": {"qk_rope_head_dim": 0}
    | {"layer_types": ["linear_attention", "deepseek_sparse_attention"]},
    "hy_v4_vl_text": _sections(4, 2, 2),
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen3_omni_moe_audio_encoder": {"encoder_attention_heads": 4, "encoder_layers": 1}
    | {"encoder_ffn_dim": 64, "output_dim": 64},
    "zaya": {"num_experts_per_tok": 1},
    **_each(_INDEXED, "qwen4_exp_text qwen4_moe_text"),
    "bailing_hybrid": {"layer_group_size": 2, "expert_swiglu_limit_list": [1.5, 1.5]},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [64, 32]} | _sections(2, 2, 4),
    "gemma4_text": {"global_head_dim": 16},
    "inkling2_loop_text": {"num_hidden_layers": 4, "n_layers_per_attn_res_block": 1}
    | {"loop_layer_index_start": 1, "loop_layer_index_end": 3},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "minimax_m3_vl_text": {"rotary_dim": 8},
    "muse_spark_audio": {"hidden_sizes": (16, 16, 16, 16), "num_hidden_layers": 4},
    "step3p5": {"swiglu_limits": [1.5, 1.5], "sliding_window": 8},
    **_each(_LINEAR, "qwen3_next qwen3_5_moe_text granitemoehybrid kimi_linear"),
}


def config(model_type):
    return _shrunk(transformers.CONFIG_MAPPING[model_type])


def _shrunk(config_class):
    fields = {field.name for field in dataclasses.fields(config_class)}
    settings = {name: size for name, size in SIZES.items() if name in fields}
    if config_class.sub_configs:
        default = config_class()
        for name in config_class.sub_configs:
            if (part := getattr(default, name, None)) is not None:
                settings[name] = _shrunk(type(part))
        if config_class.model_type == "mistral3":  # As Mistral 4 is published.
            settings["text_config"] = config("mistral4")
    return config_class(**copy.deepcopy(settings | EXTRA.get(config_class.model_type, {})))


def randomise(model):
    """The experts' values fit bf16, and are large enough to bend the activation."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.requires_grad_(False).named_parameters():
        if parameter.is_floating_point():
            values = torch.randn(parameter.shape, generator=generator)
            values = 1 + values / 4 if "norm" in name else values / 8
            parameter.copy_(values.bfloat16())
    return model.eval()
