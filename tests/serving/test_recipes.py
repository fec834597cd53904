"""The recipes of docs/serving.md. test_serve.py runs the client's."""

import importlib
import json
import shutil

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
    lm_eval = pytest.importorskip("lm_eval", reason="needs lm-eval, as .ci/ensure_overlay has it")
    folder = shutil.copytree(chatty.folder(), tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(folder, eos_token="w2").save_pretrained(folder)
    lm = recipes.run("HFLM", {recipes.GRANITE: folder})["lm"]
    questions = [[10, 11], [30, 31, 32, 33]]  # Two lengths, so that the batch is padded.
    scores = [
        lm.model(torch.tensor([ids])).logits[0, -1].log_softmax(0)[12:14] for ids in questions
    ]
    with (data := tmp_path / "questions.jsonl").open("w") as file:
        for ids, answer in zip(questions, [scores[0].argmax(), scores[1].argmin()], strict=True):
            text = " ".join(f"w{token}" for token in ids)
            print(json.dumps({"question": text, "answer": int(answer)}), file=file)
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": ["w12", "w13"],
        "doc_to_target": "answer",
    }
    # Listing lm-eval's own tasks would read 14000 files.
    manager = importlib.import_module("lm_eval.tasks").TaskManager(include_defaults=False)
    report = lm_eval.simple_evaluate(lm, tasks=[task], task_manager=manager, bootstrap_iters=0)
    found = [score for each in report["samples"]["local"] for score, _ in each["filtered_resps"]]
    assert found == pytest.approx(torch.cat(scores).tolist(), abs=1e-4)
    assert report["results"]["local"]["acc,none"] == 0.5
