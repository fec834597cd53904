"""SwiGLU in one Triton kernel."""

import torch
import triton
import triton.language as tl

BLOCK = 2048


@triton.jit
def swiglu(gate_up, out, count, width, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    gates = gate_up + index + index // width * width
    gate = tl.load(gates, mask=inside).to(tl.float32)
    up = tl.load(gates + width, mask=inside).to(tl.float32)
    tl.store(out + index, gate * tl.sigmoid(gate) * up, mask=inside)


class ModelNew(torch.nn.Module):
    def forward(self, gate_up: torch.Tensor) -> torch.Tensor:
        width = gate_up.shape[1] // 2
        out = gate_up.new_empty(gate_up.shape[0], width)
        grid = ((out.numel() + BLOCK - 1) // BLOCK,)
        swiglu[grid](gate_up.contiguous(), out, out.numel(), width, BLOCK)
        return out
