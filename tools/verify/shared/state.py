"""Gives the candidate the reference's parameters."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import torch

from moekit.tools.verify.shared import tensors

State = dict[str, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Match:
    """`names` maps the reference's names to the candidate's; `spare` lists its other floats."""

    names: Mapping[str, str]
    spare: Sequence[str]


def state_of(model: torch.nn.Module) -> State:
    return {name: value for name, value in model.state_dict().items() if tensors.is_dense(value)}


def held_by(model: torch.nn.Module) -> State:
    """The model's own tensors, with those that its state dict leaves out."""
    held = dict(model.named_buffers())
    for prefix, module in model.named_modules():
        held |= {f"{prefix}.{name}".lstrip("."): value for name, value in vars(module).items()}
    held = model.state_dict(keep_vars=True) | held
    return {name: value for name, value in held.items() if tensors.is_dense(value)}


def fit(value: torch.Tensor, shape: torch.Size) -> torch.Tensor | None:
    """The value in a shape that differs at most by axes of length 1, or by a transposition."""
    if [n for n in value.shape if n != 1] == [n for n in shape if n != 1]:
        return value.reshape(shape)
    return value.T if value.dim() == 2 and value.T.shape == shape else None


def match(reference: State, model: torch.nn.Module) -> Match:
    """Pairs tensors by name, then by value, then by order."""
    candidate, registered = held_by(model), state_of(model)

    def equal(ours: torch.Tensor | None, theirs: torch.Tensor) -> bool:
        if ours is None or ours.shape != theirs.shape:
            return False
        return torch.equal(ours.to(theirs), theirs)

    def is_copyable(name: str, other: str) -> bool:
        ours, theirs = reference[name], candidate[other]
        fitted = fit(ours, theirs.shape)
        if fitted is None or ours.is_floating_point() != theirs.is_floating_point():
            return False
        # A square matrix that was built from the same seed, but transposed, is right as it is.
        return ours.dim() != 2 or not equal(ours.T, theirs) or equal(fitted, theirs)

    def by_value(name: str, other: str) -> bool:
        return equal(fit(reference[name], candidate[other].shape), candidate[other])

    def by_role(name: str, other: str) -> bool:
        return name.rpartition(".")[2] == other.rpartition(".")[2]

    rules = (
        lambda name, other: name == other,
        lambda name, other: by_role(name, other) and by_value(name, other),
        by_value,
        # An unregistered tensor with other values is more likely derived from a parameter than one.
        lambda name, other: other in registered and by_role(name, other),
        lambda name, other: other in registered,
    )
    names: dict[str, str] = {}
    free = dict(candidate)
    for rule in rules:
        for name in [name for name in reference if name not in names]:
            partner = next((k for k in free if rule(name, k) and is_copyable(name, k)), None)
            if partner is not None:
                names[name] = partner
                del free[partner]
    return Match(names, [name for name, value in free.items() if value.is_floating_point()])


def load(model: torch.nn.Module, values: State) -> None:
    held, registered = held_by(model), state_of(model)
    fitted = {name: fit(value, held[name].shape) for name, value in values.items()}
    for name, value in fitted.items():
        if name not in registered and value is not None:
            tensors.overwrite(held[name], value)
    # Through the model's own method, so that its hooks can repack what it loads.
    model.load_state_dict({k: v for k, v in fitted.items() if k in registered}, strict=False)


def vary_constants(model: torch.nn.Module, names: Collection[str], seed: int) -> State:
    """New values for parameters and running statistics that start as all ones or all zeros.

    At such values a normalisation's scale, shift and statistics do nothing, so a candidate that
    ignores them would pass.
    """
    generator = torch.Generator().manual_seed(seed)
    parameters = dict(model.named_parameters())
    varied = {}
    for name, value in state_of(model).items():
        learned = name in parameters or name.endswith(("running_mean", "running_var"))
        if name in names and learned and tensors.is_wide_float(value) and value.numel():
            first = value.flatten()[0].item()
            if first in (0, 1) and bool((value == first).all()):
                noise = torch.rand(value.shape, generator=generator, device="cpu") - 0.5
                varied[name] = (first + noise / 2).to(value)
    return varied
