"""The paged cache, against plain tensors that undergo the same edits."""

import copy
import pickle
import random

import pytest
import torch

from moekit.kernels.cpu_attention import KvCache

every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str
)


def contents(cache):
    return torch.cat(cache.read(cache.start, cache.length), dim=-1)


@every_dtype
def test_random_edits_of_caches_that_share_pages(dtype):
    rng = random.Random(0)
    torch.manual_seed(0)
    pairs = [(KvCache(2, 2, 20, 7, False, dtype), torch.zeros(2, 2, 0, 27))]
    for _ in range(400):
        cache, plain = pairs.pop(rng.randrange(len(pairs)))
        position = rng.randint(cache.start, cache.length)
        action = rng.choice(["grow", "grow", "crop", "write", "write", "select", "release"])
        if action in ("grow", "crop"):
            length = position if action == "crop" else cache.length + rng.choice([1, 30, 64, 150])
            plain = torch.nn.functional.pad(plain, (0, 0, 0, length - cache.length))
            cache.resize(length)
        elif action == "write":
            new = torch.randn(cache.batch, 2, rng.randint(0, cache.length - position), 27)
            cache.write(position, new[..., :20], new[..., 20:])
            plain[:, :, position : position + new.shape[2]] = new.to(dtype)
        elif action == "select":
            indices = rng.choices(range(cache.batch), k=rng.randint(1, 3))
            pairs.append((cache.select(indices), plain[indices]))
        else:
            cache.release_before(position)
            assert position - 64 < cache.start <= position
        pairs = [*pairs[-2:], (cache, plain)]
        for cache, plain in pairs:
            assert torch.equal(contents(cache), plain[:, :, cache.start :])


@every_dtype
@pytest.mark.parametrize("is_latent", [False, True])
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))]
)
def test_copies_are_equal_and_independent(clone, is_latent, dtype):
    cache = KvCache(2, 1, 24, 8, is_latent, dtype)
    cache.release_before(70)
    assert (cache.start, cache.length, cache.nbytes) == (70, 70, 0)
    cache.resize(200)
    cache.write(70, torch.randn(2, 1, 130, 24), torch.randn(2, 1, 130, 8))
    before, other = contents(cache), clone(cache)
    assert torch.equal(before[..., 24:], before[..., :8]) == is_latent
    cache.write(100, torch.zeros(2, 1, 1, 24), torch.zeros(2, 1, 1, 8))
    assert (other.shape, other.dtype, other.start, other.length) == (cache.shape, dtype, 70, 200)
    assert torch.equal(contents(other), before)


def test_a_sliding_window_holds_bounded_memory():
    cache = KvCache(1, 8, 64, 64)
    for length in range(1, 2000):
        cache.resize(length)
        cache.release_before(max(length - 128, 0))
        assert 0 < cache.nbytes <= 3 * 64 * 8 * 128 * 2
    with pytest.raises(ValueError, match="before 1856 were released"):
        cache.resize(1855)


@pytest.mark.parametrize(("dtype", "large"), [(torch.float16, 65520), (torch.bfloat16, 3.4e38)])
@pytest.mark.parametrize("part", [0, 1])
def test_overflow_is_refused_and_stores_nothing(part, dtype, large):
    cache = KvCache(1, 1, 20, 20, False, dtype)
    cache.resize(2)
    new = torch.ones(2, 1, 1, 2, 20)
    new[part, 0, 0, 1, 19] = -large
    with pytest.raises(OverflowError, match=str(dtype)):
        cache.write(0, *new)
    assert not contents(cache).any()
    new[part, 0, 0, 1, 17:] = torch.tensor([torch.finfo(dtype).max, torch.inf, torch.nan])
    cache.write(0, *new)
    torch.testing.assert_close(torch.stack(cache.read(0, 2)), new, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.write(4, *torch.zeros(2, 1, 2, 2, 8)), "holds positions 0 to 5, not 4 to 6"),
        (lambda c: c.write(0, *torch.zeros(2, 1, 1, 2, 8)), "keys must have shape"),
        (lambda c: c.write(0, torch.zeros(1, 2, 2, 8)), "values must be a tensor"),
        (lambda c: c.read(3, 2), "not 3 to 2"),
        (lambda c: c.select([1]), "indices must be from 0 to 0"),
        (lambda c: c.resize(-1), "length must be from 0"),
        (lambda c: KvCache(1, 1, 8, 9, True), "value_dim must be from 1 to 8"),
        (lambda c: KvCache(1, 1, 8, 8, False, torch.int8), "dtype must be"),
    ],
)
def test_bad_arguments(call, message):
    cache = KvCache(1, 2, 8, 8)
    cache.resize(5)
    with pytest.raises((TypeError, ValueError), match=message):
        call(cache)
