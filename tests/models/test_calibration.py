"""`pack_model` with a calibration text."""

import hashlib
import json

import pytest
import torch

from moekit.golden.compare import assert_close
from moekit.kernels import CpuPool, load_model
from moekit.kernels.cpu_matmul import PackedMatrix
from moekit.kernels.models import pack_model
from moekit.kernels.models._linear import PackedLinear
from moekit.kernels.models.calibration import _hessian, _modules, _progress, read_text
from tests.checkpoints import formats
from tests.models import tiny

pytestmark = pytest.mark.filterwarnings("ignore:dense_format=.int4. without calibration")
INT4 = {"format": "int4", "dense_format": "int4"}


def words(count, seed=0):
    """Few distinct words, so that even a random model's inputs vary in few directions."""
    return torch.randint(4, 20, (count,), generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "words.txt"
    path.write_text(" ".join(f"w{word}" for word in words(1100).tolist()))
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def errors_by_module(folder, family):
    """The squared error of each packed module, on the exact model's inputs for another text."""
    model, reference, errors = load_model(folder), tiny.eager(tiny.published(family)), {}
    for name, module in model.named_modules():
        if isinstance(module, PackedLinear) or name.endswith(".experts"):

            def compare(_, inputs, output, name=name, module=module):
                errors[name] = float((module(*inputs) - output).square().sum())

            reference.get_submodule(name).register_forward_hook(compare)
    reference(words(256, seed=1)[None])
    return errors


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "gpt_oss"])
def test_every_module_errs_less_on_another_text(family, text, tmp_path):
    pack_model(tiny.published(family), tmp_path / "plain", **INT4)
    pack_model(tiny.published(family), tmp_path / "better", calibration_text=text, **INT4)
    plain, better = (errors_by_module(tmp_path / name, family) for name in ("plain", "better"))
    ratios = {name: better[name] / plain[name] for name in plain}
    assert "lm_head" in ratios and max(ratios.values()) < 0.95, ratios
    assert sum(ratios.values()) / len(ratios) < 0.7, ratios


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_streamed_model_computes_what_transformers_does(family, text, tmp_path, monkeypatch):
    outputs, folder = [], tiny.published(family)
    monkeypatch.setattr(_progress.Progress, "finish_layer", lambda _, y: outputs.append(y))
    pack_model(folder, tmp_path / "packed", "int4", calibration_text=text)
    sequences = read_text(text).sample(folder).sequences
    wanted = tiny.eager(folder)(sequences, output_hidden_states=True).hidden_states[-2]
    assert_close(outputs[-2].cpu(), wanted, tiny.FLOAT32)


def test_the_folder_records_how_it_was_made_and_does_not_warn(text, tmp_path, recwarn):
    pack_model(tiny.published("mixtral"), tmp_path / "packed", calibration_text=text, **INT4)
    load_model(tmp_path / "packed")
    record = json.loads((tmp_path / "packed/moekit.json").read_text())["calibration"]
    assert record["text_sha256"] == hashlib.sha256(text.read_bytes()).hexdigest()
    assert (record["text"], record["tokens"], record["context"]) == ("words.txt", 1024, 512)
    assert not [warning for warning in recwarn if "calibration" in str(warning.message)]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["packed", "words.txt"]


def test_an_expert_with_few_tokens_or_none_keeps_its_uncalibrated_bytes(text, tmp_path):
    text.write_text(" ".join(f"w{word}" for word in range(20, 26)) + " w5" * 1018)
    folder = tiny.published("mixtral")
    pack_model(folder, tmp_path / "packed", "int4", calibration_text=text)
    reference, counts = tiny.eager(folder), []
    for experts in tiny.experts_of(reference):
        experts.register_forward_pre_hook(
            lambda _, inputs: counts.append(inputs[1].flatten().bincount(minlength=tiny.EXPERTS))
        )
    reference(read_text(text).sample(folder).sequences)
    assert 0 in torch.cat(counts) and any(0 < count < 32 for count in torch.cat(counts))
    record = json.loads((tmp_path / "packed/moekit.json").read_text())["calibration"]
    models = load_model(tmp_path / "packed"), load_model(folder, "int4")
    rows = zip(*map(tiny.experts_of, models), record["uncalibrated_experts"].values(), strict=True)
    for (ours, plain, listed), count in zip(rows, counts, strict=True):
        same = [
            expert
            for expert in range(tiny.EXPERTS)
            if all(map(torch.equal, *(m.cpu_layer.dequantize(expert) for m in (ours, plain))))
        ]
        assert same == listed == (count < 32).nonzero().flatten().tolist()


@pytest.mark.parametrize("tokens", [32, 128])
def test_a_small_sample_of_unstructured_inputs_does_no_harm(tokens):
    """Each rounding's error costs the squared length of its row of the inverse of U."""
    inputs = torch.randn(tokens, 256, generator=torch.Generator().manual_seed(0))
    shares = _modules.error_shares(_hessian.estimate(inputs, _hessian.INTERMEDIATE))
    assert torch.linalg.inv(shares).square().sum() / 256 < 1.01


def test_a_few_huge_inputs_do_not_drown_the_rest():
    inputs = torch.randn(512, 64, generator=torch.Generator().manual_seed(0))
    wanted = _hessian.estimate(inputs, _hessian.INTERMEDIATE)[1:, 1:]
    inputs[:2, 0] = 1e6
    found = _hessian.estimate(inputs, _hessian.INTERMEDIATE)
    assert found[0, 0] > 10 * found[1, 1]
    assert (found[1:, 1:] - wanted).norm() < 0.05 * wanted.norm()


def test_a_token_with_a_large_effect_keeps_its_products_accurate():
    generator = torch.Generator().manual_seed(0)
    inputs, slopes = torch.randn(512, 128, generator=generator), torch.ones(512, 8)
    layer = _hessian.estimate(inputs, _hessian.HIDDEN)

    def error():
        shares = _modules.error_shares(_hessian.of_expert(inputs, slopes, layer))
        weight = torch.randn(256, 128, generator=generator)
        strips = _modules.pack_with_feedback([weight], shares, CpuPool(1))
        found = PackedMatrix.from_bytes(strips, "int4", weight.shape).dequantize()
        return ((found - weight) @ inputs[0]).square().sum()

    ordinary = error()
    slopes[0] = 1000
    assert error() < 0.2 * ordinary


@pytest.mark.parametrize("then", ["continue", "damage", "other text"])
def test_an_interrupted_run_ends_with_the_same_bytes(then, text, tmp_path, monkeypatch, recwarn):
    calls, forward = [], _modules.StreamedExperts.forward

    def pack(name):
        pack_model(tiny.published("glm4_moe"), tmp_path / name, calibration_text=text, **INT4)

    def interrupted(self, *inputs):
        calls.append(self)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return forward(self, *inputs)

    monkeypatch.setattr(_modules.StreamedExperts, "forward", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pack("resumed")
    assert not (tmp_path / "resumed").exists()
    if then == "damage":
        (path,) = (tmp_path / "resumed.moekit-calibration").glob("*.experts")
        path.write_bytes(path.read_bytes()[:-1])
    elif then == "other text":
        text.write_text("w9 " + text.read_text())
    pack("resumed")
    assert len(calls) == (3 if then == "continue" else 4)
    assert any("starts again" in str(w.message) for w in recwarn) == (then != "continue")
    pack("whole")
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")


def test_two_runs_cannot_share_a_destination(text, tmp_path):
    with (
        _progress.open_progress(tmp_path / "packed", ""),
        pytest.raises(FileExistsError, match="another process is calibrating"),
    ):
        pack_model(tiny.published("mixtral"), tmp_path / "packed", "int4", calibration_text=text)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b" \n", {}, "words.txt is empty"),
        (b"w5 " * 1023, {}, "too short: it has 1023 tokens, and at least 1024"),
        (b"\xff\xfe", {}, "not UTF-8"),
        (None, {"calibration_tokens": 100}, "calibration_tokens"),
        (None, {"format": "int8"}, "only changes int4"),
        (None, {"calibration_text": None, "calibration_tokens": 2048}, "needs calibration_text"),
    ],
    ids=["empty", "short", "binary", "few", "int8", "no text"],
)
def test_bad_input_is_named_and_leaves_nothing(content, options, message, text, tmp_path):
    if content is not None:
        text.write_bytes(content)
    options = {"format": "int4", "calibration_text": text, **options}
    with pytest.raises(ValueError, match=message):
        pack_model(tiny.published("mixtral"), tmp_path / "packed", **options)
    assert list(tmp_path.iterdir()) == [text]


def test_stored_four_bit_values_are_left_as_they_are(text, tmp_path):
    reference = formats.gpt_oss_mxfp4(folder := tmp_path / "model")
    with pytest.raises(ValueError, match="would change nothing"):
        pack_model(folder, tmp_path / "packed", "int4", calibration_text=text)
    pack_model(folder, tmp_path / "packed", calibration_text=text, **INT4)
    tiny.assert_stored_unchanged(load_model(tmp_path / "packed"), reference)


@pytest.mark.parametrize("name", ["self_attn.v_proj", "block_sparse_moe.experts.3.w2"])
def test_a_weight_that_is_not_finite_is_named(name, text, tmp_path):
    tensors = tiny.read_tensors(folder := tiny.copy("mixtral", tmp_path / "model"))
    tensors[f"model.layers.0.{name}.weight"][0, 0] = torch.inf
    tiny.write_tensors(folder, tensors)
    with pytest.raises(ValueError, match=f"{name}.weight holds or scales to NaN"):
        pack_model(folder, tmp_path / "packed", "int4", calibration_text=text)
