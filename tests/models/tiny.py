"""Tiny random models, and the check of a loaded model against transformers' eager one."""

import contextlib
import functools
import json
import shutil
import tempfile
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers

from moekit.golden.compare import Tolerance, assert_close
from moekit.golden.cpu_moe import layer_tolerance

EXPERTS = 8
VOCABULARY = 96
# Float32 on both sides: only the order of sums differs.
FLOAT32 = Tolerance(row=1e-4, element=4e-4)

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {
    "n_routed_experts": EXPERTS,
    "moe_intermediate_size": 64,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_hidden_layers": 3,
}
FAMILIES = {
    "granitemoe": {"num_local_experts": EXPERTS, "tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 64, "head_dim": 32},
    "mixtral": {"num_local_experts": EXPERTS},
    "olmoe": {"num_experts": EXPERTS, "num_key_value_heads": 4},
    "deepseek_v3": {
        **_GROUPED,
        "num_key_value_heads": 4,
        "q_lora_rank": 64,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 24,
    },
    "glm4_moe": {**_GROUPED, "head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    # H = I as in the real model, where shapes alone cannot tell a transposed matrix.
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 32, "intermediate_size": 128},
}

_SCRATCH = tempfile.TemporaryDirectory(prefix="moekit-tiny-")


def build(family, **settings):
    """A float32 model whose values all fit bf16, and are large enough to bend the activation."""
    settings = {**_COMMON, **FAMILIES.get(family, {}), **settings}
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        values = torch.randn(tensor.shape, generator=generator)
        if "norm" in name:
            values = 1 + values / 4
        elif "bias" in name:
            values /= 4
        else:
            gain = 3 if family == "gpt_oss" and "gate_up" in name else 1  # It clamps at 7.
            values *= gain / tensor.shape[-1] ** 0.5
        tensor.copy_(values.bfloat16())
    return model.requires_grad_(False).eval()


def save(model, folder, **options):
    """In bf16, and by default in the layout that the family's checkpoints are published in."""
    state = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    for name in model.all_tied_weights_keys:
        del state[name]
    model.save_pretrained(folder, state_dict=state, **options)
    edit_config(folder, dtype="bfloat16")
    return Path(folder)


@functools.cache
def published(family):
    """A shared folder: copy it before changing it."""
    folder = save(build(family), Path(_SCRATCH.name, family))
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w3")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def copy(family, folder):
    return Path(shutil.copytree(published(family), folder, dirs_exist_ok=True))


def eager(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    ).requires_grad_(False)


def edit_config(folder, **settings):
    path = Path(folder, "config.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), **settings}))


def read_tensors(folder):
    return safetensors.torch.load(Path(folder, "model.safetensors").read_bytes())


def write_tensors(folder, tensors):
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})


def tokens(length=24, batch=2, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(4, VOCABULARY, (batch, length), generator=generator)


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def assert_matches(model, reference, format, *, against="original", length=24):
    """Checks each expert layer at its format's tolerance, and all the rest at float32's.

    Each layer's output is replaced by the reference's once checked. Otherwise its rounding would
    flip a later routing choice, and only a tolerance too loose to mean anything would hold.
    """
    seen, ids = [], tokens(length)
    tolerance = layer_tolerance(format, against=against)

    def check(module, inputs, output):
        wanted_inputs, wanted = seen.pop(0)
        assert_close(inputs[0], wanted_inputs[0], FLOAT32, name="expert input")
        assert_close(output, wanted, tolerance, name="expert output")
        return wanted

    with contextlib.ExitStack() as hooks:
        for theirs, ours in zip(experts_of(reference), experts_of(model), strict=True):
            hooks.enter_context(theirs.register_forward_hook(lambda _, *call: seen.append(call)))
            hooks.enter_context(ours.register_forward_hook(check))
        wanted = reference(ids).logits
        assert seen
        assert_close(model(ids).logits, wanted, FLOAT32, name="logits")
    assert not seen


def take_expert_weights(reference, model):
    """Gives the reference the values that the kernels compute with, and returns how far they moved.

    Against the original weights, int4's own error would hide that of a dropped expert.
    """
    moved = []
    for ours, theirs in zip(experts_of(model), experts_of(reference), strict=True):
        for expert in range(theirs.num_experts):
            gate_up, down = theirs.gate_up_proj[expert], theirs.down_proj[expert]
            if theirs.is_transposed:
                matrices = gate_up.T[0::2], gate_up.T[1::2], down.T
            else:
                matrices = *gate_up.chunk(2), down
            for matrix, values in zip(matrices, ours.cpu_layer.dequantize(expert), strict=True):
                moved.append(float((values - matrix).norm() / matrix.norm()))
                matrix.copy_(values)
    return max(moved)


def logits_with_one_routing(model, reference, length=24):
    """Both models' logits. Each runs its own experts, but on the reference's routing."""
    routings, ids = [], tokens(length)
    with contextlib.ExitStack() as hooks:
        for theirs, ours in zip(experts_of(reference), experts_of(model), strict=True):
            hooks.enter_context(
                theirs.register_forward_pre_hook(lambda _, a: routings.append(a[1:]))
            )
            hooks.enter_context(
                ours.register_forward_pre_hook(lambda _, a: (a[0], *routings.pop(0)))
            )
        wanted = reference(ids).logits
        return model(ids).logits, wanted


def without_routing_choices(family, folder):
    """Every token uses every expert, so the logits move only as far as the rounding does."""
    edit_config(copy(family, folder), num_experts_per_tok=EXPERTS)
    return folder


def assert_greedy(generated, prompt_length, reference):
    """Each new token is the reference's likeliest, or ties with it to within bf16's rounding."""
    logits = reference(generated.cpu()).logits[:, prompt_length - 1 : -1]
    chosen = logits.gather(2, generated.cpu()[:, prompt_length:, None])
    assert chosen.numel() and (logits.amax(2, keepdim=True) - chosen).max() < 0.02 * logits.std()


def formats_of(model):
    return {module.cpu_layer.format for module in experts_of(model)}


def assert_stored_unchanged(model, reference, format="group4"):
    """The kernels compute with exactly the reference's values."""
    assert formats_of(model) == {format}
    for ours, theirs in zip(experts_of(model), experts_of(reference), strict=True):
        for expert in range(EXPERTS):
            gate_up, down = theirs.gate_up_proj[expert], theirs.down_proj[expert]
            if theirs.is_transposed:
                wanted = gate_up.T[0::2], gate_up.T[1::2], down.T
            else:
                wanted = *gate_up.chunk(2), down
            assert all(map(torch.equal, ours.cpu_layer.dequantize(expert), wanted))
