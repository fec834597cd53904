"""`from_pretrained` on a packed folder."""

import pytest
import torch
import transformers
from transformers.quantizers import auto

from moekit.kernels import load_model
from moekit.kernels.models import pack_model
from tests import support
from tests.models import tiny
from tests.serving import chatty

from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


def assert_same(model, wanted):
    assert type(model) is type(wanted) and model.dtype == wanted.dtype
    assert repr(model) == repr(wanted) and "native step: the head joins" in repr(model)
    ids = tiny.tokens()
    assert torch.equal(model(ids).logits, wanted(ids).logits)
    assert torch.equal(*(m.generate(ids, max_new_tokens=4) for m in (model, wanted)))
    assert model.num_parameters() == wanted.num_parameters()


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "gpt_oss"])
def test_it_gives_the_model_of_load_model(family, tmp_path):
    pack_model(tiny.published(family), tmp_path, "int4")
    assert_same(from_pretrained(tmp_path), load_model(tmp_path))


@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.bfloat16}, {"device_map": "cpu"}, {"device_map": {"": "cpu"}}]
)
def test_packed_dense_layers_and_options(options):
    wanted = load_model(chatty.packed(), dtype=options.get("dtype"))
    assert_same(from_pretrained(chatty.packed(), **options), wanted)


def test_a_pipeline_opens_it_by_name():
    chat = transformers.pipeline("text-generation", str(chatty.packed()), device="cpu")
    (result,) = chat(messages := chatty.turns("w9 w8"), max_new_tokens=5, do_sample=False)
    assert result["generated_text"][-1]["content"].strip() == chatty.answer(messages, 5)


def test_what_it_cannot_do_is_refused():
    with pytest.raises(ValueError, match="cannot change a packed model's num_experts_per_tok"):
        from_pretrained(chatty.packed(), num_experts_per_tok=1)
    with pytest.raises(ValueError, match="AutoModelForCausalLM"):
        transformers.AutoModel.from_pretrained(chatty.packed())
    with pytest.raises(ValueError, match="one device"):
        from_pretrained(chatty.packed(), device_map={"model": "cpu", "lm_head": "disk"})


def test_without_moekit_the_error_names_it(monkeypatch):
    monkeypatch.delitem(auto.AUTO_QUANTIZER_MAPPING, "moekit")
    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "moekit")
    with pytest.raises(OSError, match="import moekit to open this"):
        from_pretrained(chatty.packed())


def test_importing_moekit_is_enough_and_loads_no_torch():
    program = f"""
import sys, moekit
assert not {{"torch", "transformers"}} & sys.modules.keys()
from transformers import AutoModelForCausalLM, MixtralForCausalLM
assert "moekit.kernels" not in sys.modules
print(AutoModelForCausalLM.from_pretrained({str(chatty.packed())!r}))
"""
    done = support.run_python("-c", program)
    assert "native step: the head joins" in done.stdout, done.stderr


def test_a_transformers_without_the_interface_still_imports(tmp_path):
    (folder := tmp_path / "transformers/quantizers").mkdir(parents=True)
    for file in (folder / "auto.py", folder.parent / "__init__.py"):
        file.touch()
    start = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import "
    for modules in ("moekit, transformers.quantizers.auto", "transformers.quantizers.auto, moekit"):
        done = support.run_python("-c", start + modules)
        assert done.returncode == 0 and "cannot open moekit's packed models" in done.stderr
