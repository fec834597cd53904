"""Attention against its float64 reference, on every vector width that runs here."""

import pytest
import torch

from moekit.golden import cpu_attention as golden
from moekit.golden.compare import assert_close
from moekit.golden.loader import load, to_torch
from moekit.kernels.base.cpu import CpuPool, available_isas
from moekit.kernels.cpu_attention import KvCache, attend

every_isa = pytest.mark.parametrize("isa", available_isas())
NAN = float("nan")


def filled(batch, kv_heads, key_dim, value_dim, length, dtype=torch.float16, is_latent=False):
    torch.manual_seed(length)
    cache = KvCache(batch, kv_heads, key_dim, value_dim, is_latent, dtype)
    cache.resize(length)
    cache.write(0, *(torch.randn(batch, kv_heads, length, dim) for dim in (key_dim, value_dim)))
    return cache


def last_tokens(cache, heads, tokens):
    """Arguments for queries at the end of every sequence."""
    positions = torch.arange(cache.length - tokens, cache.length).repeat(cache.batch)
    q = 2 * torch.randn(len(positions), heads, cache.shape[1])
    return q, cache, positions, torch.arange(cache.batch).repeat_interleave(tokens)


def check(q, cache, positions, sequences, isa, scale=0.125, window=None, **tensors):
    out = attend(q, cache, positions, sequences, scale=scale, window=window, isa=isa, **tensors)
    arrays = [t.numpy() for t in (q, *cache.read(0, cache.length), sequences, positions)]
    options = {name: tensor.numpy() for name, tensor in tensors.items()}
    reference = golden.attend(*arrays, scale=scale, window=window, **options)
    assert_close(out, reference, golden.TOLERANCE, dtype=torch.float32)
    return out


@every_isa
@pytest.mark.parametrize("case", golden.CASES, ids=lambda case: case.name)
def test_goldens(case, isa):
    files, params = load("cpu_attention", case.name), case.params
    names = "q", "keys", "values", "sequences", "positions", "mask"
    q, keys, values, sequences, positions, mask = (to_torch(files[name]) for name in names)
    dims = params["key_dim"], params["value_dim"]
    cache = KvCache(*keys.shape[:2], *dims, params["is_latent"], keys.dtype)
    cache.resize(params["length"])
    cache.write(0, keys, values)
    sinks = to_torch(files["sinks"]) if params["has_sinks"] else None
    options = {"window": params["window"] or None, "sinks": sinks, "mask": mask.bool(), "isa": isa}
    out = attend(q, cache, positions, sequences, **options)
    assert_close(out, files["out"], golden.TOLERANCE)


def test_the_reference_agrees_with_torch():
    q, cache, positions, sequences = last_tokens(filled(1, 2, 16, 8, 40), 6, 40)
    keys, values = (t.double() for t in cache.read(0, 40))
    distance = positions[:, None] - positions
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(q.double().transpose(0, 1)[None], keys, values, (distance >= 0) & (distance < 7)),
        enable_gqa=True,
    )
    arrays = [t.numpy() for t in (q, keys, values, sequences, positions)]
    reference = torch.from_numpy(golden.attend(*arrays, scale=0.25, window=7))
    torch.testing.assert_close(reference, expected[0].transpose(0, 1))


@every_isa
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("group", [1, 2, 3, 4, 7, 8, 12, 40, 128])
def test_groups_and_lengths(group, dtype, isa):
    for length, tokens, key_dim, value_dim, is_latent in [
        (1, 1, 64, 64, False),
        (65, 2, 80, 112, False),
        (70, 13, 21, 9, False),
        (700, 1, 72, 40, True),
        (900, 1, 64, 96, False),
    ]:
        cache = filled(2, 2, key_dim, value_dim, length, dtype, is_latent)
        check(*last_tokens(cache, 2 * group, tokens), isa)


@every_isa
def test_a_long_prompt_in_large_tiles(isa):
    check(*last_tokens(filled(1, 4, 16, 16, 333), 12, 333), isa)


@every_isa
@pytest.mark.parametrize("tokens", [1, 3, 100])
@pytest.mark.parametrize("window", [1, 5, 64, 900])
def test_windows_sinks_and_masks(window, tokens, isa):
    cache = filled(3, 1, 32, 32, 1000)
    mask = torch.rand(3, 1000) < 0.7
    mask[1, :960] = mask[2] = False
    keys, values = (t.masked_fill(~mask[:, None, :, None], NAN) for t in cache.read(0, 1000))
    cache.write(0, keys, values)
    arguments = last_tokens(cache, 2, tokens)
    for options in ({}, {"sinks": torch.tensor([4.0, -torch.inf])}):
        out = check(*arguments, isa, window=window, mask=mask, **options)
        assert not out[2 * tokens :].any()


@every_isa
@pytest.mark.parametrize("bad", [NAN, torch.inf])
def test_a_bad_row_reaches_only_the_queries_that_see_it(bad, isa):
    q, cache, positions, _ = last_tokens(filled(1, 1, 32, 32, 100), 2, 100)
    before = attend(q, cache, positions, window=10, isa=isa)
    cache.write(50, *torch.full((2, 1, 1, 1, 32), bad))
    after = attend(q, cache, positions, window=10, isa=isa)
    sees = (positions >= 50) & (positions < 60)
    assert torch.equal(after[~sees], before[~sees])
    assert not after[sees].isfinite().any()


@every_isa
def test_gaps_and_sequences_without_queries(isa):
    positions, sequences = torch.tensor([0, 3, 3, 200, 299, 17]), torch.tensor([0, 0, 0, 0, 0, 2])
    cache = filled(4, 2, 32, 32, 300)  # This also seeds the queries.
    check(torch.randn(6, 4, 32), cache, positions, sequences, isa, window=90)


@every_isa
@pytest.mark.parametrize("tokens", [1, 20])
def test_huge_logits_choose_one_key(tokens, isa):
    q, cache, positions, _ = last_tokens(filled(1, 1, 64, 64, 600), 1, tokens)
    keys, values = (t[0, 0] for t in cache.read(0, 600))
    best = (q[:, 0] @ keys.T).masked_fill(torch.arange(600) > positions[:, None], -1e9).argmax(1)
    assert torch.equal(attend(q, cache, positions, scale=1e6, isa=isa)[:, 0], values[best])


@pytest.mark.parametrize(("heads", "tokens"), [(4, 1), (64, 1), (4, 70)])
def test_the_bits_do_not_depend_on_the_threads(heads, tokens):
    arguments = last_tokens(filled(1, 2, 64, 64, 1500), heads, tokens)
    first, *others = (attend(*arguments, pool=CpuPool(threads)) for threads in (1, 2, 5))
    assert all(torch.equal(first, other) for other in others)


def test_a_window_needs_no_released_page():
    arguments = last_tokens(cache := filled(2, 2, 32, 32, 300), 4, 3)
    before = attend(*arguments, window=100)
    cache.release_before(198)
    assert torch.equal(attend(*arguments, window=100), before)
    with pytest.raises(ValueError, match="holds positions 192 to 300"):
        attend(*arguments, window=107)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(2, 3, 8)}, "a multiple of 2 heads"),
        ({"q": torch.zeros(2, 4, 8, requires_grad=True)}, "no gradient"),
        ({"positions": torch.tensor([3, 10])}, "position 10"),
        ({"positions": torch.tensor([-1, 2])}, "position -1"),
        ({"positions": torch.tensor([3, 2])}, "ordered"),
        ({"sequences": torch.tensor([0, 1])}, "batch of 1"),
        ({"mask": torch.ones(1, 9, dtype=torch.bool)}, "mask must have shape"),
        ({"sinks": torch.zeros(2)}, "sinks must have shape"),
        ({"window": 0}, "window"),
        ({"scale": NAN}, "finite"),
    ],
)
def test_bad_arguments(change, message):
    good = {"q": torch.zeros(2, 4, 8), "positions": torch.tensor([2, 3])}
    with pytest.raises(ValueError, match=message):
        attend(cache=filled(1, 2, 8, 8, 10), **good | change)
