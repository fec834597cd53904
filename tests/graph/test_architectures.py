"""Every architecture that loads generates the same with its graphs as without them."""

import warnings

import pytest
import torch

from tests.decoder import families
from tests.graph import harness
from tests.graph.test_generate import assert_same_run, generate
from tests.models import shrink, test_architectures

pytestmark = pytest.mark.slow
# Their steps compute on the host, in at least one version of transformers.
ON_THE_HOST = {"granitemoe_swa", "jetmoe", "mimo_v2_flash", "phimoe"}
# Its `generate` needs a setting that the default configuration lacks.
LEFT_OUT = {*test_architectures.REFUSED, "qwen3_omni_moe_thinker"}


@pytest.mark.parametrize("model_type", sorted({*test_architectures.MODEL_TYPES} - LEFT_OUT))
def test_it_replays_or_says_why_not(model_type, device, counts, tmp_path, monkeypatch):
    if model_type == "inkling_mm_model":
        pytest.importorskip("scipy")
    if (model_type, device) == ("jetmoe", "cpu"):
        pytest.skip("a recording on the CPU does not see its router's `tolist`")
    for name in ("sliding_window", "attention_chunk_size"):
        monkeypatch.setitem(shrink.SIZES, name, 6)
    reference = test_architectures.build(model_type, tmp_path)
    if model_type == "dbrx":
        # Their names hold "norm", so they were drawn around 1, which magnifies rounding 1000 times.
        for block in reference.transformer.blocks:
            for weight in block.norm_attn_norm.attn.parameters():
                weight.sub_(1).div_(2)
        reference.save_pretrained(tmp_path)
    harness.as_for_a_gpu(monkeypatch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = families.load_exact(tmp_path, device=device, dtype=torch.float32)
        ours = generate(model, *families.padded())
    reasons = [str(w.message) for w in caught if "without a CUDA graph" in str(w.message)]
    assert (counts.replays, len(reasons)) in ((5, 0), (0, 1))
    assert all("slower: the cache" in reason or model_type in ON_THE_HOST for reason in reasons), (
        reasons
    )
    del model.forward
    assert_same_run(ours, generate(model, *families.padded()))
