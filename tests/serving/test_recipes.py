"""The recipes of docs/serving.md. test_serve.py runs the client's."""

import shutil
import types

import peft
import pytest
import torch
import transformers

from moekit.kernels import load_model
from tests.models import tiny
from tests.serving import chatty, recipes


def test_every_recipe_has_a_test():
    assert len(recipes.blocks()) == 4


def test_streaming(capsys):
    recipes.run("TextStreamer")
    assert capsys.readouterr().out.strip() == chatty.answer(recipes.QUESTION, 100)


def test_adapters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(tiny.eager(chatty.folder()), lora).save_pretrained("my-lora")
    logits = recipes.run("adapter=")["model"](ids := tiny.tokens()).logits
    assert torch.equal(logits, load_model(chatty.folder(), "int4", adapter="my-lora")(ids).logits)
    assert not torch.equal(logits, load_model(chatty.folder(), "int4")(ids).logits)


def test_lm_eval(tmp_path):
    pytest.importorskip("lm_eval", reason="needs `pip install lm-eval`")
    shutil.copytree(chatty.folder(), tmp_path, dirs_exist_ok=True)
    transformers.AutoTokenizer.from_pretrained(tmp_path, eos_token="w2").save_pretrained(tmp_path)
    lm = recipes.run("HFLM", {recipes.GRANITE: tmp_path})["lm"]
    ((found, _),) = lm.loglikelihood([types.SimpleNamespace(args=("w10 w11", " w12"))])
    wanted = lm.model(torch.tensor([[10, 11]])).logits[0, -1].log_softmax(0)[12]
    assert found == pytest.approx(float(wanted), abs=1e-4)
