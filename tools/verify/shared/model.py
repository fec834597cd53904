"""Builds and calls one side's model. Both sides use this code, so they pay the same costs."""

import collections
import contextlib
import copy
import dataclasses
import gc
import os
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from moekit.bench.harness import timing
from moekit.bench.harness.stats import Timing
from moekit.tools.verify.options import Job
from moekit.tools.verify.shared import memory, profiling, source, state, tensors, triton_adapter
from moekit.tools.verify.shared.pool import InputPool
from moekit.tools.verify.shared.snapshot import Snapshot, move_to
from moekit.tools.verify.shared.tensors import Inputs, Outputs, Refused
from moekit.tools.verify.shared.timer import Timer
from moekit.tools.verify.shared.triton_source import CudaToCpu, imports_triton

# The CPU would take seconds to draw more random numbers than this.
_HOST_DRAW_ELEMENTS = 1 << 24


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`changed` holds the inputs that the call wrote to, and `returned` names those it returned."""

    outputs: Outputs
    changed: Mapping[str, torch.Tensor]
    returned: Sequence[str]
    operators: collections.Counter[str]
    interpreted: bool
    devices: Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class Turn:
    """A run of timed calls, with a sample of the outputs of each, by its number."""

    timing: Timing
    samples: Mapping[int, Outputs]


@dataclasses.dataclass(frozen=True)
class Leaves:
    """What to take gradients for. `parameters` maps the reference's names to the model's own."""

    inputs: Sequence[str]
    parameters: Mapping[str, str]
    shapes: Mapping[str, torch.Size] = dataclasses.field(default_factory=dict)


def prepare_process(job: Job) -> Timer:
    """Sets a fresh process up, before any of the user's code runs in it."""
    options = job.options
    memory.steady_allocator()
    # Collections are then quick, as they skip the objects that importing torch made.
    gc.freeze()
    os.environ.setdefault("KINETO_LOG_LEVEL", "5")
    # cuDNN uses TF32 unless told not to, and a candidate should not be blamed for that.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = options.allow_tf32
    if options.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        return Timer(torch.device("cpu"))
    if options.device == "npu":
        __import__("torch_npu")
    device = torch.device(options.device, job.device_id)
    torch.get_device_module(device).set_device(device)
    timer = Timer(device)
    timer.synchronize()
    return timer


class LoadedModel:
    module: Any

    def __init__(self, job: Job, timer: Timer) -> None:
        self._job, self._timer, self.device = job, timer, timer.device
        self._buffers: dict[str, torch.Tensor] = {}
        self._arguments: Inputs = []
        self._parameters: dict[str, torch.Tensor] = {}
        self._cotangents: dict[tuple[str, torch.Size], torch.Tensor] = {}
        self._outputs: Outputs = {}
        self._poison = memory.Poison(self.device)
        self._carried: Collection[str] = ()
        self._initial: Snapshot | None = None
        self.pool = InputPool()
        self._calls = 0
        self._leaves = Leaves((), {})

    def load(self, role: str) -> None:
        job, options = self._job, self._job.options
        source.own_build_folder(getattr(job, role))
        on_cpu = self._timer.is_cpu and any(map(imports_triton, (job.reference, job.candidate)))
        rewrite = CudaToCpu() if on_cpu else None
        if on_cpu and role == "candidate":
            triton_adapter.load()
        tensors.seed_everything(options.seed)
        self.problem = source.load(job.reference, "reference", options.set, rewrite)
        if role == "reference":
            model_class = source.require(self.problem, "Model")
        else:
            tensors.seed_everything(options.seed)
            module = source.load(job.candidate, role, options.set, rewrite, after=self.problem)
            model_class = source.require(module, "ModelNew")
        triton_adapter.adapt()
        tensors.seed_everything(options.seed)
        arguments = source.require(self.problem, "get_init_inputs")()
        # The same seed gives the same values to tensors that no state dict holds.
        tensors.seed_everything(options.seed)
        with memory.SizeGuard() if role == "reference" else contextlib.nullcontext():
            model = model_class(*(arguments or ()))
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"{model_class.__name__} is not a torch.nn.Module")
        self.module = model.to(self.device)
        self.module.train(options.train_mode)
        if options.dtype:
            convert_floats(self.module, getattr(torch, options.dtype))
        self._timer.check()

    def match_state(self, reference: state.State) -> state.Match:
        return state.match(reference, self.module)

    def load_state(self, values: state.State) -> None:
        self.reset_state()
        state.load(self.module, values)
        self.carry_state(self._carried)

    def carry_state(self, names: Collection[str], on_device: Collection[str] = ()) -> None:
        """From now on, each call starts with these attributes as they are now.

        Those in `on_device` move there first, or each timed call would pay for moving them.
        """
        move_to(self.module, on_device, self.device)
        self._carried, self._initial = names, Snapshot(self.module, names)

    def reset_state(self) -> None:
        if self._initial:
            self._initial.restore(self._carried)

    def differentiate(self, leaves: Leaves) -> None:
        self._leaves = leaves
        own = state.held_by(self.module)
        self._parameters = {name: own[own_name] for name, own_name in leaves.parameters.items()}

    def with_module(self, module: Any, device: torch.device | None = None) -> "LoadedModel":
        """The same, for a copy or a wrapper of this one's module."""
        other = copy.copy(self)
        other.module, other._buffers, other._cotangents, other._calls = module, {}, {}, 0
        other.device = device or self.device
        if isinstance(module, type(self.module)):
            other.differentiate(self._leaves)
            other.carry_state(self._carried)
        return other

    def run(
        self,
        inputs: Inputs,
        *,
        reuse: bool = False,
        keep: bool = False,
        poison: int | None = None,
        count: bool = False,
    ) -> Outcome:
        """One checked call. With `reuse`, the inputs sit at the addresses of the last call's.

        With `keep`, the tensors of `inputs` may become the model's arguments.
        """
        if keep and not reuse:
            # They were allocated while the last call's were alive, so their addresses are new.
            self._bind(inputs)
            inputs = tensors.copied(inputs)
        else:
            self._bind(tensors.copied(inputs, self._buffers if reuse else None))
        operators: collections.Counter[str] = collections.Counter()
        launched = triton_adapter.launches.total()
        poisoned = contextlib.nullcontext() if poison is None else self._poison.applied(poison)
        with self._grad_mode(), poisoned:
            if count:
                operators = profiling.count_operators(self._call)
            else:
                self._call()
            self._timer.synchronize()
        returned, self._outputs = self._outputs, {}
        dense = {name: value for name, value in returned.items() if tensors.is_dense(value)}
        # Copied at once: work that is still under way must not count.
        outputs = returned | {
            name: value.detach().clone(memory_format=torch.contiguous_format)
            for name, value in dense.items()
        }
        self._timer.check()
        triton_adapter.adapt()
        changed = {
            name: self._buffers[name].detach()
            for name, original in tensors.named_inputs(inputs).items()
            if not tensors.identical(self._buffers[name].detach(), original)
        }
        addresses = {value.data_ptr() for value in dense.values()}
        in_place = [name for name, value in changed.items() if value.data_ptr() in addresses]
        interpreted = triton_adapter.launches.total() > launched
        devices = {name: value.device.type for name, value in dense.items()}
        return Outcome(outputs, changed, in_place, operators, interpreted, devices)

    def evaluate(self, inputs: Inputs, updated: Collection[str] = ()) -> Outputs:
        """An unchecked call that copies nothing, so the model may overwrite `inputs`.

        Returns the outputs, and those inputs that `updated` names.
        """
        try:
            self._bind(inputs)
            with self._grad_mode():
                self._call()
            self._timer.synchronize()
            outputs = self._outputs | {k: v for k, v in self._buffers.items() if k in updated}
        finally:
            self.free_inputs()
        return {k: v.detach() if tensors.is_dense(v) else v for k, v in outputs.items()}

    def drew_random_numbers(self) -> bool:
        """Whether the last call took any from torch's generators."""
        owners: list[Any] = [torch]
        if not self._timer.is_cpu:
            owners.append(torch.get_device_module(self.device))
        after = [owner.get_rng_state() for owner in owners]
        tensors.seed_everything(self._job.options.seed)
        return not all(map(torch.equal, after, (owner.get_rng_state() for owner in owners)))

    def free_inputs(self) -> None:
        self._buffers, self._arguments, self._outputs = {}, [], {}

    def trim(self, *, keep_cotangents: bool = False) -> None:
        """Leaves to the other process all the memory that this one can do without."""
        if not keep_cotangents:
            self._cotangents.clear()
        memory.trim(self.device)

    def add_draw(self, inputs: Inputs) -> None:
        self.pool.draws.append(inputs)

    def take_draw(self) -> Inputs:
        return self.pool.draws.pop(0)

    def free_pool(self) -> None:
        self.pool.draws.clear()

    def turn(self, schedule: timing.Schedule) -> Turn:
        samples = {}

        def after_call() -> None:
            outputs, self._outputs = self._outputs, {}
            # On both sides, since what runs between two calls changes the time of the second.
            number = self._calls - 1
            samples[number] = {k: tensors.sample(v, number) for k, v in outputs.items()}

        self._timer.after_call = after_call
        if schedule.cold_cache:
            # Made later, its buffer would split a large free block, and keep all of it in use.
            self._timer.evict_cache()
        timed = timing.TimedCall(self._call, self._bind_next, self._grad_mode)
        with open(os.devnull, "w") as silence, contextlib.redirect_stderr(silence):
            measured = timing.measure({"": timed}, schedule, device=self._timer)[""]
        self._timer.check()
        return Turn(measured, samples)

    def profile(self) -> profiling.Profile:
        self._bind_next()
        with self._grad_mode():
            profile = profiling.profile(self._call, self.device, trace=bool(self._job.trace))
        self._outputs = {}
        return profile

    def _grad_mode(self) -> Any:
        return torch.enable_grad() if self._job.options.backward else torch.no_grad()

    def _bind_next(self) -> None:
        self._bind(self.pool.inputs(self._calls, self._buffers))
        self._calls += 1

    def _bind(self, inputs: Inputs) -> None:
        """Makes these very tensors the arguments of the next call."""
        self._arguments, self._buffers = inputs, tensors.named_inputs(inputs)
        for name in self._buffers.keys() & self._leaves.inputs:
            self._buffers[name].requires_grad_()
        self.reset_state()
        # For models that draw random numbers.
        tensors.seed_everything(self._job.options.seed)
        self._timer.synchronize()

    def _call(self) -> None:
        self._outputs = tensors.flatten_output(self.module(*self._arguments))
        if self._job.options.backward:
            self._outputs |= self._gradients()

    def _gradients(self) -> Outputs:
        roots = {k: v for k, v in self._outputs.items() if tensors.is_dense(v) and v.requires_grad}
        if not roots:
            raise Refused("no output has a gradient; wrap the kernel in a torch.autograd.Function")
        leaves = {name: self._buffers[name] for name in self._leaves.inputs} | self._parameters
        tracked = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
        cotangents = [self._cotangent(name, root) for name, root in roots.items()]
        found = torch.autograd.grad(
            list(roots.values()), list(tracked.values()), cotangents, allow_unused=True
        )
        gradients: Outputs = {}
        by_name = dict(zip(tracked, found, strict=True))
        for name, leaf in leaves.items():
            value = by_name.get(name)
            value = torch.zeros_like(leaf) if value is None else value
            if name in self._leaves.shapes:
                value = state.fit(value.to_dense(), self._leaves.shapes[name])
            gradients |= tensors.flatten_output(value, f"gradient of {name}")
        return gradients

    def _cotangent(self, name: str, root: torch.Tensor) -> torch.Tensor:
        if (name, root.shape) not in self._cotangents:
            device = self._timer.device if root.numel() > _HOST_DRAW_ELEMENTS else "cpu"
            generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
            # Values of bfloat16, so that every precision starts from the same ones.
            values = torch.randn(
                root.shape, generator=generator, dtype=torch.bfloat16, device=device
            )
            self._cotangents[name, root.shape] = values.to(root.device, root.dtype)
        return self._cotangents[name, root.shape]


def convert_floats(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Like `model.to(dtype)`, with plain tensor attributes and without complex or 8-bit ones."""
    model._apply(lambda value: value.to(dtype) if tensors.is_wide_float(value) else value)
    for module in model.modules():
        for name, value in vars(module).items():
            if tensors.is_wide_float(value):
                vars(module)[name] = value.to(dtype)
