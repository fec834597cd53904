"""`dense_format`: the dense layers on the packed product."""

import copy
import json

import pytest
import torch

from moekit.golden.compare import Tolerance, assert_close
from moekit.kernels import load_model
from moekit.kernels.cpu_matmul import PackedMatrix
from moekit.kernels.models import _dense, _pretrained, pack_model
from moekit.kernels.models._checkpoint import open_checkpoint
from moekit.kernels.models._linear import PackedLinear
from tests.models import tiny

# Two roundings of Gaussian values to 8 bits, each of which errs by under 1% of a row.
INT8 = Tolerance(row=0.025, element=0.1)
pytestmark = pytest.mark.filterwarnings("ignore:dense_format=.int4. without calibration")


def packed_layers(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, PackedLinear)}


def load(family="granitemoe", **options):
    return load_model(tiny.published(family), **{"dense_format": "int8", **options})


def inputs(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_listed_layers_are_packed_and_the_rest_is_exact(family):
    model, reference = load(family), tiny.eager(tiny.published(family))
    linears = {n for n, m in reference.named_modules() if isinstance(m, torch.nn.Linear)}
    exact = {n for n in linears if n.endswith(("kv_b_proj", ".gate")) or "router" in n}
    assert set(packed_layers(model)) == linears - exact
    for name, layer in packed_layers(model).items():
        x = inputs(2, 3, layer.in_features)
        assert_close(layer(x), reference.get_submodule(name)(x), INT8, name=name)
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter.float(), reference.get_parameter(name)), name
    assert "format=int8" in str(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_any_dtype_gets_the_same_packed_weights(dtype):
    wanted = packed_layers(load("glm4_moe"))
    for model in (load("glm4_moe", dtype=dtype), load("glm4_moe").to(dtype)):
        assert model(tiny.tokens()).logits.dtype == dtype
        for name, layer in packed_layers(model).items():
            assert layer.weight.dtype == dtype
            assert torch.equal(layer.matrix.to_bytes(), wanted[name].matrix.to_bytes())


def test_a_model_that_is_moved_off_the_cpu_takes_expanded_weights():
    layer = load("glm4_moe").model.layers[0].self_attn.k_proj.to("meta")
    assert layer.weight.is_meta and layer(inputs(3, 128).to("meta")).shape == (3, 64)


def test_transformers_never_reads_a_weight_that_is_packed(monkeypatch):
    read, original = [], _pretrained._Unread.__getitem__
    monkeypatch.setattr(
        _pretrained._Unread,
        "__getitem__",
        lambda self, i: read.append(self.name) or original(self, i),
    )
    load("mixtral")
    assert read and not [name for name in read if "proj" in name or "lm_head" in name]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="dense_format must be int8 or int4"):
        load(dense_format="bf16")
    for device in ("cuda", 0):
        with pytest.raises(ValueError, match="dense_format is for the CPU"):
            load(device=device)
    with pytest.warns(UserWarning, match="without calibration") as seen:
        load(dense_format="int4")
    assert seen[0].filename == __file__


def test_a_weight_that_is_not_finite_is_named(tmp_path):
    tensors = tiny.read_tensors(tiny.copy("mixtral", tmp_path))
    tensors["model.layers.1.self_attn.o_proj.weight"][3, 4] = torch.nan
    tiny.write_tensors(tmp_path, tensors)
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn\.o_proj\.weight cannot be packed"):
        load_model(tmp_path, dense_format="int8")


def test_the_weight_can_be_read_and_never_changed_in_silence():
    layer = load().model.layers[0].self_attn.k_proj
    values = layer.matrix.dequantize()
    assert torch.equal(layer.weight.data.T[1:] * 2, values.T[1:] * 2)
    for edit in (
        "layer.weight.data += values",
        "layer.weight.data = values",
        "layer.weight.data.copy_(values)",
        "layer.weight.detach()[0, :4] = 0",
        "torch.add(values, 1, out=layer.weight)",
    ):
        with pytest.raises(RuntimeError, match="cannot be changed in place"):
            exec(edit)
    twin, x = copy.deepcopy(layer), inputs(2, 128)
    assert type(twin.weight) is torch.nn.Parameter and torch.equal(twin.weight, values)
    layer.weight = torch.nn.Parameter(-values, requires_grad=False)
    assert_close(layer(x), -twin(x), INT8)


@pytest.mark.parametrize(
    "edit",
    [
        "weight[5] = 1",
        "weight.data[5] = 1",
        "weight.data = weight.flip(0)",
        "model.lm_head.weight.data.mul_(2)",
        "model.resize_token_embeddings(101)",
    ],
)
def test_a_tied_head_follows_its_embedding(edit):
    with torch.inference_mode():
        model = load()
    weight, before = model.get_input_embeddings().weight, model.lm_head.matrix
    model.tie_weights()
    model.bfloat16().float()
    assert model.lm_head.matrix is before
    exec(edit, {"model": model, "weight": weight})
    x, wanted = inputs(2, 128), PackedMatrix(model.get_input_embeddings().weight.detach(), "int8")
    assert not torch.equal(wanted.to_bytes(), before.to_bytes())
    assert torch.equal(model.lm_head(x), wanted(x))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_gradient_is_that_of_the_packed_weights(compiled):
    layer = load("glm4_moe").model.layers[0].self_attn.k_proj
    x, gradient = inputs(3, 128).requires_grad_(), inputs(3, 64)
    y = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x)
    y.backward(gradient)
    assert torch.equal(y, layer(x.detach()))
    assert_close(x.grad, gradient @ layer.matrix.dequantize(), tiny.FLOAT32)


def test_a_compiled_model_gives_the_same_logits_and_sees_an_edit():
    model, ids = load(), tiny.tokens(5)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for _ in range(2):
        logits = compiled(ids).logits
        # The hook keeps the native step out, whose cache has 16 bits.
        with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
            assert torch.equal(logits, model(ids).logits)
        model.get_input_embeddings().weight.data.mul_(2)


@pytest.mark.parametrize("dora", [False, True])
def test_peft_adapters_apply_and_refuse_to_merge(dora):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, use_dora=dora)
    layers = []
    for dense_format in (None, "int8"):
        model = load(dense_format=dense_format, dtype=torch.bfloat16).float()
        torch.manual_seed(0)
        model = peft.get_peft_model(model, config)
        layers.append(model.base_model.model.model.layers[0].self_attn.q_proj)
    assert_close(layers[1](inputs(3, 128)).detach(), layers[0](inputs(3, 128)).detach(), INT8)
    for safe in (False, True):
        with pytest.raises(RuntimeError, match="leave the adapter unmerged"):
            model.merge_and_unload(safe_merge=safe)


@pytest.mark.parametrize(("family", "format"), [("granitemoe", "int4"), ("deepseek_v3", "int8")])
def test_a_folder_reopens_with_the_same_bits_and_no_quantising(
    family, format, tmp_path, monkeypatch
):
    pack_model(tiny.published(family), tmp_path, dense_format=format)
    wanted = load(family, dense_format=format)
    monkeypatch.setattr(PackedMatrix, "__init__", None)
    assert torch.equal(load_model(tmp_path)(tiny.tokens()).logits, wanted(tiny.tokens()).logits)
    with pytest.raises(ValueError, match="never quantised again"):
        load_model(tmp_path, dense_format="int8" if format == "int4" else "int4")

    # This is how a GPU gets them.
    checkpoint = open_checkpoint(tmp_path)
    expanded = _pretrained.without_experts(checkpoint, torch.float32, None, set())
    for name, source in _dense.dense_layers(checkpoint).items():
        weight = wanted.get_submodule(name).weight
        if source in _dense.replaced_weights(checkpoint):
            weight = weight.bfloat16().float()
        assert torch.equal(expanded.get_submodule(name).weight, weight), name


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scheme": "int2"}, "unknown scheme"),
        ({"scheme": "int4-strip32-rotated-rowscale-tables16"}, "is damaged"),
        ({"shape": [96, 64]}, "config.json implies"),
        ({"shape": None}, "damaged entry"),
    ],
)
def test_a_damaged_description_is_named(change, message, tmp_path):
    pack_model(tiny.published("mixtral"), tmp_path, dense_format="int8")
    manifest = json.loads((tmp_path / "moekit.json").read_text())
    manifest["packed_dense"]["weights"]["lm_head.weight"].update(change)
    (tmp_path / "moekit.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=f"lm_head.*{message}"):
        load_model(tmp_path, verify=False)
