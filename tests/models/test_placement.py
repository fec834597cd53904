"""Which experts go to the GPU, and the split layer's arithmetic, which runs on the CPU too."""

import pytest
import torch
import transformers

from moekit.kernels import load_model
from moekit.kernels.models import _checkpoint, count_routing, pack_model
from moekit.kernels.models._module import PackedExperts
from moekit.kernels.models._placement import place
from tests.models import tiny


def test_a_number_takes_the_busiest_of_each_layer():
    assert place(2, None, 2, 4) == [[0, 1], [0, 1]]
    assert place(2, [[1, 9, 3, 7], [5, 0, 5, 6]], 2, 4) == [[1, 3], [0, 3]]
    assert place(0, [1, 9, 3, 7], 2, 4) == [[], []]


def test_a_mask_is_for_all_layers_or_for_each():
    assert place([False, True, True], None, 2, 3) == [[1, 2], [1, 2]]
    assert place(torch.tensor([[0, 0, 1], [0, 0, 0]]).bool(), None, 2, 3) == [[2], []]


@pytest.mark.parametrize(
    ("gpu_experts", "counts", "error", "message"),
    [
        (5, None, ValueError, "from 0 to 4"),
        (-1, None, ValueError, "from 0 to 4"),
        (0.5, None, TypeError, "number of experts, or a bool mask"),
        ("all", None, TypeError, "number of experts, or a bool mask"),
        ([0, 1, 2, 3], None, TypeError, "number of experts, or a bool mask"),
        ([True] * 3, None, ValueError, r"shape \[4\] or \[2, 4\]"),
        (1, [[1, 2, 3, 4]] * 3, ValueError, "routing_counts must have shape"),
        ([True] * 4, [1, 2, 3, 4], ValueError, "not a mask"),
    ],
)
def test_bad_placements(gpu_experts, counts, error, message):
    with pytest.raises(error, match=message):
        place(gpu_experts, counts, 2, 4)


def test_counts_are_the_routers_choices():
    folder = tiny.published("mixtral")
    tokenizer, reference = transformers.AutoTokenizer.from_pretrained(folder), tiny.eager(folder)
    ids = tiny.tokens(16, batch=2)
    logits = reference(ids, output_router_logits=True).router_logits
    wanted = torch.stack(
        [layer.topk(2).indices.flatten().bincount(minlength=8) for layer in logits]
    )
    text = tokenizer.decode(ids.flatten())
    assert torch.equal(count_routing(reference, text, tokenizer, context=16), wanted)
    counts = count_routing(load_model(folder), list(map(tokenizer.decode, ids)), tokenizer)
    assert torch.equal(counts[0], wanted[0]) and counts[1].sum() == 2 * ids.numel()
    with pytest.raises(ValueError, match="text is empty"):
        count_routing(reference, "", tokenizer)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_the_two_sides_add_up_to_the_layer(family, packed, tmp_path):
    folder = tiny.published(family)
    if packed:
        pack_model(folder, folder := tmp_path, "bf16")
    model, cpu = load_model(folder, format="bf16"), torch.device("cpu")
    layers = _checkpoint.open_checkpoint(folder).layers
    for layer, chosen in zip(layers, ([1, 4, 7], range(tiny.EXPERTS)), strict=True):
        module = PackedExperts(layer, chosen, "bf16", None, torch.float32, cpu)
        model.set_submodule(layer.geometry.name, module)
    split, whole = tiny.experts_of(model)
    assert split.cpu_layer.num_experts == 5 and whole.cpu_layer is None
    tiny.assert_matches(model, tiny.eager(tiny.published(family)), "bf16")
