"""Reads transformers' modules into descriptions, by the names that its models share.

These are only guesses, which `_probe.py` then checks. A ValueError says why there is none.
"""

import copy
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moekit.kernels.decoder.description import (
    Attention,
    FeedForward,
    GroupedAttention,
    LatentAttention,
    Linear,
    Norm,
    Rotary,
    Router,
    Softmax,
)
from moekit.kernels.formats import ACTIVATIONS
from moekit.kernels.formats.gating import activate
from moekit.kernels.models._linear import PackedLinear, WideningLinear
from moekit.kernels.models._module import PackedExperts
from moekit.kernels.models._narrow import NarrowParameter
from moekit.kernels.models._read_only import WatchedParameter

_GROUPED = ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm", "sinks")
_LATENT = (
    *("q_proj", "q_a_proj", "q_a_layernorm", "q_b_proj"),
    *("kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj"),
)
_MLP = ("gate_proj", "up_proj", "down_proj", "act_fn")
_MOE = ("gate", "router", "experts", "shared_expert", "shared_experts", "shared_expert_gate")


def members(module: nn.Module, known: Collection[str]) -> dict[str, Any]:
    """The module's children, parameters and buffers, all of which must be known."""
    found = {**module._modules, **module._parameters, **module._buffers}
    found = {name: member for name, member in found.items() if member is not None}
    if unknown := sorted(found.keys() - set(known)):
        raise ValueError(f"the native step does not know {type(module).__name__}.{unknown[0]}")
    return found


def _held(tensor: Tensor | None) -> Tensor | None:
    """The same memory, which then stays alive even if the parameter is given other data."""
    if tensor is not None and type(tensor) not in (
        Tensor,
        nn.Parameter,
        NarrowParameter,
        WatchedParameter,
    ):
        raise ValueError(f"a weight is a {type(tensor).__name__}")
    return None if tensor is None else tensor.detach()


def linear(module: Any) -> Linear:
    if module is None:
        return Linear()
    if type(module) is PackedLinear:
        return Linear(module.matrix, _held(module.bias))
    if type(module) in (nn.Linear, WideningLinear):
        weight = module.matrix if type(module) is WideningLinear else module.weight
        return Linear(_held(weight), _held(module.bias))
    kind = type(module)
    raise ValueError(f"a projection is a {kind.__module__.partition('.')[0]} {kind.__name__}")


def norm(module: Any) -> Norm:
    if module is None or type(module) is nn.Identity:
        return Norm()
    weight = _held(members(module, ["weight"]).get("weight"))
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if weight is not None and weight.dim() == 1 and epsilon is not None:
        # With a weight of its own, so that nothing hides behind small values in the model's.
        probe = bare_copy(module)
        probe._parameters["weight"] = ramp = torch.linspace(-2, 3, len(weight))
        x = torch.logspace(-4, 2, 4)[:, None] * (ramp.cos() + 0.3)
        scaled = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
        for offset in (0.0, 1.0):
            if torch.allclose(probe(x), scaled * (ramp + offset), rtol=1e-5, atol=1e-6):
                return Norm(weight, epsilon, offset)
    raise ValueError(f"{type(module).__name__} is not an RMS norm that the native step knows")


def bare_copy(
    module: Any, stand_ins: Mapping[Any, Any] | None = None, *, in_float32: bool = True
) -> Any:
    """The module without hooks or overrides. It shares whatever needs no conversion."""
    if stand_ins and module in stand_ins:
        return stand_ins[module]
    clone = object.__new__(type(module))
    nn.Module.__init__(clone)
    state = {name: value for name, value in vars(module).items() if name not in vars(clone)}
    vars(clone).update(state, training=False)
    vars(clone).pop("forward", None)
    if "config" in state:
        clone.config = copy.copy(module.config)
    widens = in_float32 and type(module) is not WideningLinear
    for kind in ("_parameters", "_buffers"):
        for name, tensor in getattr(module, kind).items():
            is_float = tensor is not None and tensor.is_floating_point()
            getattr(clone, kind)[name] = tensor.detach().float() if is_float and widens else tensor
    for name, child in module._modules.items():
        is_absent = child is None
        clone._modules[name] = (
            None if is_absent else bare_copy(child, stand_ins, in_float32=in_float32)
        )
    return clone


def attentions(module: Any, window: int, angles: int) -> Iterator[Attention]:
    """Each form of rotary embedding that `angles` cosines a token could mean."""
    is_latent = hasattr(module, "kv_b_proj")
    found = members(module, _LATENT if is_latent else _GROUPED)
    projections = {name: linear(m) for name, m in found.items() if "_proj" in name}
    norms = {name: norm(m) for name, m in found.items() if "norm" in name}
    heads = module.config.num_attention_heads
    softmax = Softmax(heads, float(module.scaling), window, _held(found.get("sinks")))
    for rotary in itertools.starmap(Rotary, itertools.product((angles, 2 * angles), (False, True))):
        if is_latent:
            yield LatentAttention(
                projections.get("q_a_proj") or projections["q_proj"],
                projections.get("q_b_proj", Linear()),
                projections["kv_a_proj_with_mqa"],
                projections["kv_b_proj"],
                projections["o_proj"],
                norms.get("q_a_layernorm", Norm()),
                norms["kv_a_layernorm"],
                rotary,
                softmax,
            )
        else:
            q, k, v, o = (projections[name] for name in _GROUPED[:4])
            q_norm, k_norm = (norms.get(name, Norm()) for name in ("q_norm", "k_norm"))
            clip = getattr(module.config, "clip_qkv", None) or 0.0
            yield GroupedAttention(q, k, v, o, rotary, softmax, q_norm, k_norm, clip)


def mlp(module: Any) -> FeedForward:
    found = members(module, _MLP)
    gate = torch.linspace(-30, 30, 241)
    result = bare_copy(found["act_fn"])(gate.clone())
    for name in ACTIVATIONS:
        if torch.allclose(result, activate(gate, torch.ones(()), name), rtol=1e-5, atol=1e-5):
            gate_proj, up, down = (linear(found[projection]) for projection in _MLP[:3])
            return FeedForward(Router(), None, gate_proj, up, down, name)
    raise ValueError(f"the native step does not know {type(found['act_fn']).__name__}")


def shared_mlp(module: Any) -> Any:
    return module._modules.get("shared_expert") or module._modules.get("shared_experts")


def feed_forwards(module: Any, held: Callable[[Any], Any]) -> Iterator[FeedForward]:
    """Each way in which the router could score and weight the experts.

    `held` turns the module of the experts into what the description holds.
    """
    if not hasattr(module, "experts"):
        yield mlp(module)
        return
    found = members(module, _MOE)
    experts, router = found["experts"], found.get("gate") or found["router"]
    if type(experts) is not PackedExperts:
        raise ValueError(f"the native step does not know {type(experts).__name__}")
    experts = held(experts)
    tensors = members(router, ("weight", "bias", "e_score_correction_bias"))
    logits = Linear(_held(tensors["weight"]), _held(tensors.get("bias")))
    bias = _held(tensors.get("e_score_correction_bias"))

    def setting(name: str, default: Any = None) -> Any:
        value = getattr(router, name, getattr(module, name, None))
        return default if value is None else value

    groups = setting("num_group", setting("n_group", 1))
    limits = groups, setting("topk_group", groups), float(setting("routed_scaling_factor", 1))
    shared = FeedForward() if shared_mlp(module) is None else mlp(shared_mlp(module))
    dense = (
        shared.gate,
        shared.up,
        shared.down,
        shared.activation,
        linear(found.get("shared_expert_gate")),
    )
    # The probe cannot tell the two apart if the chosen experts' scores happen to sum to 1.
    normalizes = bool(setting("norm_topk_prob", True))
    for sigmoid in (False, True) if bias is None else (True,):
        described = Router(logits, setting("top_k", 0), sigmoid, normalizes, bias, *limits)
        yield FeedForward(described, experts, *dense)
