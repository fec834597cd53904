"""Every MoE text model of the installed transformers, shrunk: it matches eager, or is refused."""

import contextlib
import re
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

from moekit.golden.compare import assert_close
from moekit.golden.cpu_moe import layer_tolerance
from moekit.kernels import load_model
from moekit.kernels.models import pack_model
from tests.models import shrink, tiny

# docs/models.md lists these.
REFUSED = {
    "diffusion_gemma": "diffusion_gemma is not a causal language model",
    "doge": "DogeForCausalLM has no layers with transformers' experts interface",
    "qwen3_omni_moe": "qwen3_omni_moe is not a causal language model",
}
if transformers.__version__.startswith("5.17."):
    REFUSED |= dict.fromkeys(
        ("aria", "aria_text", "longcat_flash", "step3p7"),
        "has no layers with transformers' experts interface",
    )
WITHOUT_THE_INTERFACE = ("DbrxExperts", "JetMoeMoE", "Llama4TextMoe")
MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def has_experts(model_type):
    """Reads the source, since importing every model would take a minute."""
    name = configuration_auto.model_type_to_module_name(model_type)
    path = Path(transformers.__file__).parent / "models" / name / f"modeling_{name}.py"
    return path.is_file() and re.search(r"^class \w*(Experts|MoE)\(", path.read_text(), re.M)


# Kimi-K2.5 and Mistral 4 hold another family's text model.
MODEL_TYPES = sorted(
    {*filter(has_experts, {*CAUSAL, *MULTIMODAL}), "kimi_k25", "mistral3", "qwen3_omni_moe"}
)


def assert_matches(model, reference):
    """As `tiny.assert_matches`, for experts that may be called unlike the reference's."""
    seen, ids = [], tiny.tokens(12, batch=1)

    def first(output):
        return output[0] if isinstance(output, tuple) else output

    def check(module, inputs, output):
        wanted = seen.pop(0)
        assert_close(first(output), first(wanted), layer_tolerance("bf16", against="original"))
        return wanted

    def record(module, inputs, output):
        seen.append(first(output).clone() if torch.is_tensor(output) else output)

    with contextlib.ExitStack() as hooks:
        for name, theirs in reference.named_modules():
            if hasattr(theirs, "has_gate") or type(theirs).__name__ in WITHOUT_THE_INTERFACE:
                hooks.enter_context(theirs.register_forward_hook(record))
                hooks.enter_context(model.get_submodule(name).register_forward_hook(check))
        wanted = reference(input_ids=ids, use_cache=False).logits
        assert seen
        assert_close(model(input_ids=ids, use_cache=False).logits, wanted, tiny.FLOAT32)
    assert not seen
    return ids, wanted


def build(model_type, folder):
    config = shrink.config(model_type)
    is_causal = model_type in CAUSAL
    auto = (
        transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    )
    with torch.device("meta"):  # A new model with a size that is not shrunk could fill the memory.
        assert auto.from_config(config).num_parameters() < 3e7
    reference = shrink.randomise(auto.from_config(config, experts_implementation="eager"))
    reference.save_pretrained(folder)
    return reference


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_it_matches_eager_or_is_refused(model_type, tmp_path):
    if model_type in REFUSED:
        transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
        with pytest.raises(ValueError, match=REFUSED[model_type]):
            load_model(tmp_path)
        return
    if model_type == "inkling_mm_model":
        pytest.importorskip("scipy")  # transformers needs it to build the vision encoder.
    reference = build(model_type, tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = load_model(tmp_path, "bf16")
    said = " ".join(str(warning.message) for warning in caught)
    is_cut = model_type not in CAUSAL and hasattr(reference.config, "text_config")
    assert ("only its text model is loaded" in said) == is_cut
    assert "no place for" not in said
    ids, wanted = assert_matches(model, reference)
    # Without hooks the native step may run. Rounding can change a token's routing, but few tokens'.
    errors = (model(input_ids=ids).logits - wanted).norm(dim=-1) / wanted.norm(dim=-1)
    assert errors.median() < 0.01


@pytest.mark.parametrize("model_type", ["deepseek_v4", "nemotron_h", "llama4_text", "kimi_k25"])
@pytest.mark.filterwarnings("ignore:.*is multimodal")
def test_it_packs_and_generates(model_type, tmp_path):
    build(model_type, tmp_path / "source")
    pack_model(tmp_path / "source", tmp_path / "packed")
    options = {"input_ids": tiny.tokens(5, batch=1), "max_new_tokens": 3, "do_sample": False}
    wanted = load_model(tmp_path / "source").generate(**options)
    assert torch.equal(load_model(tmp_path / "packed").generate(**options), wanted)


@pytest.mark.parametrize("model_type", ["deepseek_v4", "nemotron_h", "ergo", "inkling2_text"])
def test_the_back_end_has_eagers_gradients(model_type, tmp_path):
    if model_type not in MODEL_TYPES:
        pytest.skip(f"this transformers has no {model_type}")
    model, ids, results = build(model_type, tmp_path).requires_grad_(True), tiny.tokens(6), []
    weights = [p for name, p in model.named_parameters() if ".experts." in name and p.ndim == 3]
    for implementation in ("eager", "moekit"):
        model.config._experts_implementation = implementation
        logits = model(ids, use_cache=False).logits
        results.append([logits, *torch.autograd.grad(logits.square().mean(), weights)])
    for theirs, ours in zip(*results, strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


@pytest.mark.parametrize("model_type", ["nemotron_h", "llama4_text"])
def test_calibration_lowers_the_error(model_type, tmp_path):
    source = tiny.copy("olmoe", tmp_path / "source")  # For its tokenizer.
    reference, ids = build(model_type, source), tiny.tokens(64, batch=16)
    (text := tmp_path / "text").write_text(" ".join(f"w{id}" for id in ids.flatten().tolist()))
    pack_model(source, tmp_path / "packed", "int4", calibration_text=text)
    wanted = reference(ids[:4], use_cache=False).logits
    calibrated, plain = (
        (load_model(folder, "int4")(ids[:4], use_cache=False).logits - wanted).norm(dim=-1).median()
        for folder in (tmp_path / "packed", source)
    )
    assert calibrated < plain
