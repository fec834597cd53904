"""Refuses an experts module that has, or does, anything that moekit would leave out.

transformers adds to its experts interface from release to release. So nothing here lists what is
wrong: the known members are listed, and the module's own code is run to see what it computes.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch.nn.utils import parametrize
from transformers.integrations import moe

# find_gating judges is_concatenated and limit_after_act. Under expert parallelism the id E means no
# expert, as it does in moekit.
_KNOWN_FLAGS = frozenset(
    {"has_gate", "has_bias", "is_transposed", "is_concatenated", "_is_expert_parallel"}
    | {"training", "gradient_checkpointing", "has_post_expert_norm", "limit_after_act"}
)
_PROBE_WIDTH = 4


def ignored_parts(module: Any) -> list[str]:
    """Names whatever the module has beyond two projections, their biases and an activation."""
    return [*_unknown_flags(module), *_unknown_members(module)] or [*_other_steps(module)]


def _projections(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _unknown_flags(module: Any) -> Iterator[str]:
    options = inspect.signature(moe.use_experts_implementation).parameters
    gate = inspect.unwrap(module._apply_gate)
    gate_reads = gate.__code__.co_names if hasattr(gate, "__code__") else ()
    for name, value in vars(module).items():
        if name in _KNOWN_FLAGS:
            continue
        if name in options:
            if value != options[name].default:
                yield f"{name}={value!r}"
        # Wrappers such as FSDP leave private ones. The gating's probe judges those that it reads.
        elif value is True and not name.startswith("_") and name not in gate_reads:
            yield f"{name}=True"


def _unknown_members(module: Any) -> Iterator[str]:
    names = _projections(module)
    known = {*names, *(f"{name}_bias" for name in names if module.has_bias)}
    # The gating's probe judges act_fn. A parametrization, as peft adds, runs when a weight is read.
    known |= {"act_fn", "parametrizations"}
    if getattr(module, "has_post_expert_norm", False):
        known.add("post_expert_norm")
    members = {
        "parameter": module._parameters,
        "buffer": module._buffers,
        "module": module._modules,
    }
    for kind, table in members.items():
        for name, member in table.items():
            is_idle = member is None or type(member) is torch.nn.Identity
            is_idle |= type(member) is torch.nn.Dropout and member.p == 0
            if name not in known and not is_idle:
                yield f"the {kind} {name}"


def _other_steps(module: Any) -> Iterator[str]:
    """Runs the eager code and transformers' generic code on small weights of a known result."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    experts, *sides = module.down_proj.shape
    hidden = sides[1 if module.is_transposed else 0]
    rows = _PROBE_WIDTH * (2 if module.has_gate else 1)
    matrices = draw(rows, hidden) / hidden**0.5, draw(hidden, _PROBE_WIDTH)
    biases = [draw(len(matrix)) * module.has_bias for matrix in matrices]
    probe: Any = object.__new__(parametrize.type_before_parametrizations(module))
    vars(probe).update(vars(module), _parameters={}, training=False)
    vars(probe)["_apply_post_expert_norm"] = lambda outputs, ids: outputs  # moekit calls it too.
    for name, matrix, bias in zip(_projections(module), matrices, biases, strict=True):
        matrix = matrix.T.contiguous() if module.is_transposed else matrix
        vars(probe)[name] = matrix.expand(experts, -1, -1)
        vars(probe)[f"{name}_bias"] = bias.expand(experts, -1)
    # The last token is large enough to meet a clamp, and the weights do not sum to one.
    x = draw(3, hidden) * torch.tensor([[0.1], [1], [100]], dtype=torch.float32, device="cpu")
    ids, weights = torch.tensor([[0, experts - 1]] * 3, device="cpu"), draw(3, 2).abs() + 0.1
    forwards: dict[str, Callable[..., torch.Tensor]] = {
        "its forward": inspect.unwrap(type(probe).forward),
        "transformers' batched_mm": moe.batched_mm_experts_forward,
    }
    for name, forward in forwards.items():
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                inner = x @ matrices[0].T + biases[0]
                inner = probe._apply_gate(inner) if module.has_gate else probe.act_fn(inner)
                wanted = (inner @ matrices[1].T + biases[1]) * weights.sum(1, keepdim=True)
                error = (forward(probe, x.clone(), ids, weights.clone()) - wanted).norm(dim=1)
        except Exception:  # Code that needs the real sizes cannot be probed, and is judged by name.
            continue
        # Loose enough for torch.set_float32_matmul_precision("medium").
        if not (error <= 0.02 * wanted.norm(dim=1)).all():
            yield f"a step of {name} besides the projections and the activation"
            return


def ignored_setting(config: Any) -> str | None:
    """What this transformers would misread in a published configuration, with the remedy."""
    if getattr(config, "model_type", None) == "minimax_m2" and getattr(config, "rotary_dim", None):
        factor = config.rope_parameters.get("partial_rotary_factor")
        if factor is None and config.rotary_dim != config.head_dim:
            return (
                f"transformers {transformers.__version__} ignores MiniMax-M2's rotary_dim: "
                "upgrade it to 5.27, or use load_model"
            )
    return None
