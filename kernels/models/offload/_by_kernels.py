"""The GPU's side of a mailbox, which it reads and writes in place in the host's memory."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

from moekit.kernels.cpu_moe import Mailbox
from moekit.kernels.formats import DTYPE_CODES
from moekit.kernels.gpu_moe.triton.launch import launch

# One warp asks and waits, because reads of one word across the link take turns, a microsecond each.
# It also copies up to this many values. More get a launch of their own.
_FEW_VALUES = 8192
# Reads across the link are slow to return, so it takes this many programs to fill it.
_PROGRAMS = 128
# The server always answers, so this only frees the GPU of a process that is stuck.
_TIMEOUT_SECONDS = 600

_BLOCK, _CHOICES = tl.constexpr(2048), tl.constexpr(256)
# Why the GPU gave up on a request.
_TIMED_OUT, _COLLIDED = tl.constexpr(1), tl.constexpr(2)
_ASKED, _LAYER, _TOKENS = map(tl.constexpr, (Mailbox.ASKED, Mailbox.LAYER, Mailbox.TOKENS))
_TOP_K, _DTYPE = map(tl.constexpr, (Mailbox.TOP_K, Mailbox.DTYPE))
_ANSWERED, _FAULT = map(tl.constexpr, (Mailbox.ANSWERED, Mailbox.FAULT))


@triton.jit
def _release(pointer, value):
    code: tl.constexpr = "st.release.sys.global.b64 [$1], $2; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(code, "=r,l,l", [pointer, value], tl.int32, False, 1)


@triton.jit
def _acquire(pointer):
    code: tl.constexpr = "ld.acquire.sys.global.b64 $0, [$1];"
    return tl.inline_asm_elementwise(code, "=l,l", [pointer], tl.int64, False, 1)


@triton.jit
def _nanoseconds():
    return tl.extra.cuda.globaltimer()


@triton.jit(
    do_not_specialize=["choices", "experts", "first_slot", "layer", "tokens", "top_k", "dtype"]
)
def _send(
    x, ids, weights, slots, box_x, box_ids, box_weights, header, issued, ticket,
    values, choices, experts, first_slot, layer, tokens, top_k, dtype,
):  # fmt: skip
    """Copies the inputs, with ids as slots. A launch of one program then makes the request."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    for start in range(program * _BLOCK, values, programs * _BLOCK):
        at = start + tl.arange(0, _BLOCK)
        tl.store(box_x + at, tl.load(x + at, at < values), at < values)
    for start in range(program * _CHOICES, choices, programs * _CHOICES):
        index = start + tl.arange(0, _CHOICES)
        expert = tl.load(ids + index, index < choices, -1)
        slot = tl.load(slots + expert, (expert >= 0) & (expert < experts), -1)
        slot = tl.where(slot < first_slot, -1, slot)
        # The CPU reports an id that is out of range.
        stray = tl.minimum(tl.maximum(expert, -(2**30)), 2**30).to(tl.int32)
        slot = tl.where((expert < -1) | (expert > experts), stray, slot)
        tl.store(box_ids + index, slot, index < choices)
        weight = tl.load(weights + index, index < choices).to(tl.float32)
        tl.store(box_weights + index, weight, index < choices)
    if programs == 1:
        tl.store(header + _LAYER, layer)
        tl.store(header + _TOKENS, tokens)
        tl.store(header + _TOP_K, top_k)
        tl.store(header + _DTYPE, dtype)
        number = tl.atomic_add(issued, 1, sem="relaxed") + 1
        tl.store(ticket, number)
        tl.debug_barrier()
        _release(header + _ASKED, number)


@triton.jit(do_not_specialize=["adds", "seconds"])
def _receive(out, addend, box_out, header, issued, ticket, values, adds, seconds):
    """Stores the answer, plus `addend` if `adds`. Without an answer, it stores NaN.

    A launch of one program, with one warp, waits first. A larger one must follow such a launch.
    """
    number = tl.load(ticket)
    if tl.num_programs(0) == 1:
        deadline = _nanoseconds() + seconds.to(tl.int64) * 1_000_000_000
        answered = _acquire(header + _ANSWERED)
        while (answered < number) & (_nanoseconds() < deadline):
            answered = _acquire(header + _ANSWERED)
        tl.store(ticket + 1, answered)
    else:
        answered = tl.load(ticket + 1)
    for start in range(tl.program_id(0) * _BLOCK, values, tl.num_programs(0) * _BLOCK):
        at = start + tl.arange(0, _BLOCK)
        total = tl.load(box_out + at, at < values, volatile=True).to(tl.float32)
        total += tl.load(addend + at, (at < values) & (adds != 0), 0).to(tl.float32)
        tl.store(out + at, tl.where(answered == number, total, float("nan")), at < values)
    if answered < number:
        tl.store(header + _FAULT, _TIMED_OUT)
    elif tl.load(issued, volatile=True) != number:
        tl.store(header + _FAULT, _COLLIDED)


class Client:
    def __init__(self, box: Mailbox, device: torch.device) -> None:
        self.box, self._words = box, box.header.numpy()
        self._issued = torch.zeros(1, dtype=torch.int64, device=device)
        self._views = {dtype: (box.x.view(dtype), box.out.view(dtype)) for dtype in DTYPE_CODES}

    def send(
        self,
        layer: int,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        slots: torch.Tensor,
        first_slot: int,
    ) -> torch.Tensor:
        """Returns the tensor that will hold the numbers of the request and of its answer."""
        box, sizes, ticket = self.box, (x.numel(), ids.numel()), self._issued.new_empty(2)
        targets = self._views[x.dtype][0], box.ids, box.weights
        tensors = x, ids, weights, slots, *targets, box.header, self._issued, ticket
        request = slots.numel() - 1, first_slot, layer, *ids.shape, DTYPE_CODES[x.dtype]
        if x.numel() > _FEW_VALUES:
            launch(_send, _PROGRAMS, tensors, (*sizes, *request), (), 1, 1)
            sizes = 0, 0
        launch(_send, 1, tensors, (*sizes, *request), (), 1, 1)
        return ticket

    def receive(self, ticket: torch.Tensor, out: torch.Tensor, addend: torch.Tensor | None) -> None:
        sources = out if addend is None else addend.contiguous(), self._views[out.dtype][1]
        tensors = out, *sources, self.box.header, self._issued, ticket
        values, settings = out.numel(), (int(addend is not None), _TIMEOUT_SECONDS)
        is_few = values <= _FEW_VALUES
        launch(_receive, 1, tensors, (values if is_few else 0, *settings), (), 1, 1)
        if not is_few:
            launch(_receive, _PROGRAMS, tensors, (values, *settings), (), 1, 1)

    def check(self) -> None:
        if fault := self._words[Mailbox.FAULT]:
            self._words[Mailbox.FAULT] = 0
            raise RuntimeError(
                f"they did not answer the GPU in {_TIMEOUT_SECONDS} seconds"
                if fault == _TIMED_OUT.value
                else "two CUDA graphs of one model ran at once: replay them on one stream"
            )
