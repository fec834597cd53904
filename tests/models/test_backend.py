"""`experts_implementation="moekit"`, and the refusal of gating that moekit does not have."""

import pytest
import torch
import transformers
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from moekit.golden.compare import Tolerance, assert_close
from moekit.kernels import load_model
from tests import support
from tests.models import tiny


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="moekit"
    )


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logits_and_gradients_match_eager(family):
    folder, ids = tiny.published(family), tiny.tokens()
    model, reference = stock(folder), tiny.eager(folder).requires_grad_(True)
    ours, theirs = model(ids, labels=ids), reference(ids, labels=ids)
    assert_close(ours.logits, theirs.logits, tiny.FLOAT32)
    (ours.loss + theirs.loss).backward()
    for name, parameter in reference.named_parameters():
        gradient = model.get_parameter(name).grad
        # A floor of 1: the gradient of an attention key's bias is zero but for rounding.
        if parameter.grad.abs().max() > 1e-6:
            assert_close(gradient, parameter.grad, Tolerance(1e-3, 4e-3, floor=1), name=name)


def test_our_folder_does_not_hide_hugging_faces_kernels(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/__init__.py").write_text("from .inner import owner")
    (tmp_path / "kernels/inner.py").write_text("owner = 'theirs'")
    script = "import sys; sys.path[:0] = sys.argv[1:]; from kernels import owner; print(owner)"
    assert support.run_python("-c", script, support.ROOT, tmp_path).stdout == "theirs\n"


@pytest.mark.parametrize("called_before", [False, True])
def test_compiles_as_one_graph(called_before):
    if not called_before and torch.__version__ < "2.12":
        pytest.skip("this torch cannot pass a module to a constant function")
    model, ids = stock(tiny.published("gpt_oss")), tiny.tokens(4)
    with torch.no_grad():
        if called_before:
            model(ids)
        logits = torch.compile(model, backend="eager", fullgraph=True)(ids).logits
    assert_close(logits, tiny.eager(tiny.published("gpt_oss"))(ids).logits, tiny.FLOAT32)


@pytest.mark.parametrize("activation", ["relu", "quick_gelu", "gelu_10", "prelu"])
def test_another_activation_is_refused(activation, tmp_path):
    tiny.save(tiny.build("mixtral", hidden_act=activation), tmp_path)
    with pytest.raises(ValueError, match="MixtralExperts gates its experts in a way"):
        load_model(tmp_path)
    with pytest.raises(ValueError, match="MixtralExperts gates its experts in a way"):
        stock(tmp_path)(tiny.tokens())


@pytest.mark.parametrize(("constant", "value"), [("limit", 10.0), ("alpha", 1.7)])
def test_gpt_oss_with_other_constants_matches_eager(constant, value):
    model, reference = stock(tiny.published("gpt_oss")), tiny.eager(tiny.published("gpt_oss"))
    for module in (*model.modules(), *reference.modules()):
        if isinstance(module, GptOssExperts):
            setattr(module, constant, value)
    assert_close(model(tiny.tokens()).logits, reference(tiny.tokens()).logits, tiny.FLOAT32)


@pytest.mark.parametrize(
    ("model_type", "message"),
    [
        ("llama", "LlamaForCausalLM has no layers with transformers' experts interface"),
        ("vit", "not a causal language model"),
    ],
)
def test_models_are_refused_before_any_weight_is_needed(model_type, message, tmp_path):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)
