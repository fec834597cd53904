"""Draws layers, runs them and judges the results."""

import numpy as np
import torch

from moekit.golden.compare import assert_close
from moekit.golden.gpu_moe import tolerance, with_gradients
from moekit.golden.gpu_moe.cases import draw
from moekit.golden.loader import to_torch
from moekit.kernels import moe_experts

DIFFERENTIABLE = ("x", "gate_up", "down", "routing_weights", "gate_up_bias", "down_bias")


def random_layer(tokens, experts, top_k, hidden, intermediate, *, seed=0, **options):
    sizes = {"hidden": hidden, "intermediate": intermediate}
    rng = np.random.RandomState(seed)
    return draw(rng, tokens=tokens, experts=experts, top_k=top_k, **sizes, **options)


def to_tensors(arrays, device, dtype):
    kept = ("expert_ids", "routing_weights")
    return {
        name: to_torch(np.array(array)).to(device, None if name in kept else dtype)
        for name, array in arrays.items()
        if name in (*DIFFERENTIABLE, "expert_ids", "dy")
    }


def infer(tensors, function=moe_experts, **options):
    return function(**{name: t for name, t in tensors.items() if name != "dy"}, **options)


def train(tensors, function=moe_experts, wanted=DIFFERENTIABLE, **options):
    """Returns the output and the gradients, under the reference's names."""
    leaves = {name: t.detach().requires_grad_() for name, t in tensors.items() if name in wanted}
    y = infer({**tensors, **leaves}, function, **options)
    grads = torch.autograd.grad(y, list(leaves.values()), tensors["dy"])
    return {
        "y": y.detach(),
        **{f"d_{name}": grad for name, grad in zip(leaves, grads, strict=True)},
    }


def assert_right(results, expected, dtype, *, stored_as=None):
    for name, result in results.items():
        wanted = torch.float32 if name == "d_routing_weights" else stored_as or dtype
        assert_close(result, expected[name], tolerance(name, dtype), dtype=wanted, name=name)


def assert_same_bits(results, expected):
    for name, result in results.items():
        assert torch.equal(result, expected[name]), name


def check(arrays, device, dtype, *, activation="silu", **options):
    results = train(to_tensors(arrays, device, dtype), activation=activation, **options)
    assert_right(results, with_gradients(**arrays, activation=activation), dtype)
    return results
