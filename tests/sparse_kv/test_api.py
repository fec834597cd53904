"""Bad arguments, and the ops under torch.compile."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from moekit.kernels import CpuPool, choose_blocks, select_kv, selected_attention
from tests.sparse_kv import problems


@pytest.fixture
def problem():
    return problems.draw()


def arguments(problem, changes):
    named = dict(zip(problems.FIELDS, problem.tensors, strict=True)) | problem.options
    return named | {
        name: change(named[name]) if callable(change) else change
        for name, change in changes.items()
    }


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"topk": torch.Tensor.long}, TypeError, "topk must be torch.int32"),
        ({"topk": lambda x: x[0]}, ValueError, r"topk must be \[batch, queries, count\]"),
        ({"seq_lens": [150, 37]}, TypeError, "seq_lens must be a tensor"),
        ({"seq_lens": lambda x: x[:1]}, ValueError, r"seq_lens must have shape \[2\]"),
        ({"num_blocks": lambda x: x.T}, ValueError, "num_blocks must have shape"),
        ({"block_table": lambda x: x[:1]}, ValueError, "block_table must have shape"),
        ({"block_table": lambda x: x.to("meta")}, ValueError, "block_table is on meta"),
        ({"kv_cache": torch.Tensor.float}, TypeError, "kv_cache must be torch.float16 or"),
        ({"kv_cache": lambda x: x[:, ::2]}, ValueError, "must be contiguous"),
        ({"rope_cache": torch.Tensor.bfloat16}, TypeError, "rope_cache must be torch.float16"),
        ({"rope_cache": lambda x: x[:32]}, ValueError, "rope_cache has 32 rows"),
        ({"page_size": 48}, ValueError, "not whole pages of 48"),
        ({"page_size": 0}, ValueError, "page_size must be from 1"),
        ({"block_len": 16.0}, TypeError, "block_len must be an int"),
        ({"block_len": 2**30}, ValueError, r"under 2\*\*31 rows"),
        ({"near": -1}, ValueError, "near must be from 0"),
        ({"num_kv_heads": 3}, ValueError, "do not divide among 3"),
        ({"pool": 4}, TypeError, "pool must be a CpuPool"),
    ],
)
def test_both_ops_refuse(problem, changes, error, message):
    with pytest.raises(error, match=message):
        select_kv(**arguments(problem, changes))
    with pytest.raises(error, match=message):
        selected_attention(problem.query(6), **arguments(problem, changes))


@pytest.mark.parametrize("name", ["page_size", "block_len", "front", "near"])
def test_the_layout_has_no_defaults(problem, name):
    del problem.options[name]
    with pytest.raises(TypeError, match=name):
        select_kv(*problem.tensors, **problem.options)


def test_bad_buffers_are_refused_before_any_write(problem):
    k, v, lengths = select_kv(*problem.tensors, **problem.options)
    k.fill_(5)
    for out, error, message in [
        (k, TypeError, "out must be a tuple"),
        ((k, v, lengths, lengths), TypeError, "out must be a tuple"),
        ((k, v[1:]), ValueError, "out's v must have shape"),
        ((k, v.float()), TypeError, "out's v must be torch.float16"),
        ((k, k[:, :64]), ValueError, "out's v must be contiguous"),
        ((k, k.flatten()[: v.numel()].view_as(v)), ValueError, "out's v overlaps"),
        ((k, problem.kv_cache[: len(v)]), ValueError, "out's v overlaps"),
        ((k, v, problem.num_blocks), ValueError, "out's lengths overlaps"),
    ]:
        with pytest.raises(error, match=message):
            select_kv(*problem.tensors, **problem.options, out=out)
    assert (k == 5).all()
    problem.check_gather(select_kv(*problem.tensors, **problem.options, out=(k, v)))


def test_attention_refuses(problem):
    q = problem.query(3)
    for query, changes, error, message in [
        (q.float(), {}, TypeError, "q must be torch.float16"),
        (q[..., :64], {}, ValueError, r"q must have shape \[2, 1, 3, 80\]"),
        (q[..., :40], {"num_kv_heads": 2}, ValueError, "3 heads do not divide"),
        (q, {"scale": float("nan")}, ValueError, "scale must be finite"),
        (q, {"scale": torch.ones(())}, TypeError, "scale must be a number"),
        (q, {"backend": "flash"}, ValueError, "backend must be one of"),
        (q, {"backend": "hopper"}, ValueError, "needs a GPU of compute capability 9.0"),
    ]:
        with pytest.raises(error, match=message):
            selected_attention(query, **arguments(problem, changes))


def test_choose_blocks_refuses(problem):
    scores = torch.ones(2, 1, 9)
    with pytest.raises(TypeError, match="scores must be"):
        choose_blocks(scores.double(), problem.num_blocks, 3, front=1, near=2)
    with pytest.raises(ValueError, match="num_blocks must have shape"):
        choose_blocks(scores[:1], problem.num_blocks, 3, front=1, near=2)
    with pytest.raises(ValueError, match="count must be from 0"):
        choose_blocks(scores, problem.num_blocks, -1, front=1, near=2)


def test_a_gradient_is_never_silently_lost(problem):
    q = problem.query(2).requires_grad_()
    out = selected_attention(q, *problem.tensors, **problem.options)
    problem.check_attention(out, q)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        out.sum().backward()
    problem.kv_cache.requires_grad_()
    with pytest.raises(ValueError, match="no gradient"):
        select_kv(*problem.tensors, **problem.options)


def test_a_tangent_or_a_buffers_gradient_is_never_silently_lost(problem):
    q = problem.query(2)
    k, v, _ = select_kv(*problem.tensors, **problem.options)
    with pytest.raises(ValueError, match="no gradient"):
        select_kv(*problem.tensors, **problem.options, out=(k.requires_grad_() * 2, v))
    with pytest.raises(NotImplementedError, match="no gradient"):
        torch.func.jvp(
            lambda q: selected_attention(q, *problem.tensors, **problem.options), (q,), (q,)
        )
    with forward_ad.dual_level():
        problem.rope_cache = forward_ad.make_dual(problem.rope_cache, problem.rope_cache)
        with pytest.raises(NotImplementedError, match="no gradient"):
            select_kv(*problem.tensors, **problem.options)
        with pytest.raises(NotImplementedError, match="no gradient"):
            selected_attention(q, *problem.tensors, **problem.options)


def test_traced_graphs_and_negative_views(problem):
    pool = CpuPool(1)

    def both(q, *tensors):
        options = {**problem.options, "pool": pool}
        return selected_attention(q, *tensors, **options), *select_kv(*tensors, **options)

    graph, fresh = make_fx(both)(problem.query(2), *problem.tensors), problems.draw(seed=1)
    inputs = fresh.query(2), *fresh.tensors
    for out, *gathered in (graph(*inputs), both(*(torch._neg_view(-t) for t in inputs))):
        fresh.check_attention(out, inputs[0])
        fresh.check_gather(gathered)


def test_autograd_notices_an_overwritten_buffer(problem):
    out = select_kv(*problem.tensors, **problem.options)
    loss = (out[0] * torch.ones((), requires_grad=True)).sum()
    select_kv(*problem.tensors, **problem.options, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        out = select_kv(*problem.tensors, **problem.options)
        problem.check_gather(select_kv(*problem.tensors, **problem.options, out=out))


def test_meta_tensors_give_shapes(problem):
    tensors = [tensor.to("meta") for tensor in problem.tensors]
    assert select_kv(*tensors, **problem.options)[0].shape == (192, 80)
    q = problem.query(4).to("meta")
    assert selected_attention(q, *tensors, **problem.options).shape == (2, 1, 4, 64)


@pytest.mark.parametrize("own_pool", [False, True])
def test_a_decode_step_compiles_whole(own_pool):
    pool = CpuPool(1) if own_pool else None

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(q, scores, tensors, options):
        topk = choose_blocks(scores, tensors[0], 3, front=1, near=2)
        out = selected_attention(q, topk, *tensors, **options, pool=pool)
        return topk, out, select_kv(topk, *tensors, **options, return_positions=True, pool=pool)

    # The second call makes the batch size symbolic.
    for batch in (2, 5):
        problem = problems.draw(batch=batch)
        q, scores = problem.query(4), torch.rand(batch, 1, 10)
        problem.topk, out, gathered = step(q, scores, problem.tensors[1:], problem.options)
        assert problem.topk.equal(choose_blocks(scores, problem.num_blocks, 3, front=1, near=2))
        problem.check_attention(out, q)
        problem.check_gather(gathered)
