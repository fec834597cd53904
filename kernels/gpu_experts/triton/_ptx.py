"""The PTX that the kernels need. The instructions that decode weights take uint32, or numbers."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def _three_words(INSTRUCTION: tl.constexpr, a, b, c):
    words = [tl.cast(value, tl.uint32) for value in (a, b, c)]
    return tl.inline_asm_elementwise(
        INSTRUCTION + " $0, $1, $2, $3;", "=r,r,r,r", words, tl.uint32, True, 1
    )


@triton.jit
def prmt(low, high, selector):
    """Each of the selector's low four nibbles picks a byte, or with its top bit the byte's sign."""
    return _three_words("prmt.b32", low, high, selector)


@triton.jit
def fma2(pair, factor, addend, DTYPE: tl.constexpr):
    """A fused multiply-add of both halves of words. Ampere has no other arithmetic on bf16."""
    NAME: tl.constexpr = "fma.rn.bf16x2" if tl.bfloat16 == DTYPE else "fma.rn.f16x2"
    return _three_words(NAME, pair, factor, addend)


@triton.jit
def halves(pair, DTYPE: tl.constexpr):
    """The two 16-bit floats of a word, low first, along a new axis."""
    low, high = tl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], (tl.uint16, tl.uint16), True, 1
    )
    return tl.join(low, high).to(DTYPE, bitcast=True)


@triton.jit
def doubled(value):
    """A word that has this 16-bit float in both halves. `fma2` takes one at no cost."""
    bits = value.to(tl.uint16, bitcast=True)
    return tl.inline_asm_elementwise("mov.b32 $0, {$1, $1};", "=r,h", [bits], tl.uint32, True, 1)


@triton.jit
def load4(words):
    """Four words from each pointer. `tl.load` would pass them through shared memory."""
    return tl.inline_asm_elementwise(
        "ld.global.nc.v4.b32 {$0, $1, $2, $3}, [$4];",
        "=r,=r,=r,=r,l", [words], (tl.uint32, tl.uint32, tl.uint32, tl.uint32), True, 1,
    )  # fmt: skip


@triton.jit
def finished(sums):
    """The result of a dot, unchanged. Using it makes Triton wait for the dot at once.

    Otherwise Triton leaves a loop's wgmma running into the next turn. If its left operand is in
    registers, ptxas before 13.3 may then overwrite them while they are still being read.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [sums], sums.dtype, True, 1)


@triton.jit
def start_next():
    """From sm_90 on, lets a kernel that is launched `early` start before this one has ended."""
    if tl.target_info.cuda_capability_geq(9):
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_previous():
    """Every program calls it, before it stores anything or loads what an earlier kernel stored."""
    if tl.target_info.cuda_capability_geq(9):
        tl.extra.cuda.gdc_wait()


if triton.knobs.runtime.interpret:
    from moekit.kernels.gpu_experts.triton._interpreted import (  # noqa: F401
        doubled,
        finished,
        fma2,
        halves,
        load4,
        prmt,
        start_next,
        wait_for_previous,
    )
