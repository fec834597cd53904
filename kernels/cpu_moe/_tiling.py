"""A layer's tile sizes."""

import dataclasses

from moekit.kernels.base.torch.checks import check_integer


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Zero is automatic. No value changes the result of an integer format.

    Attributes:
        m_block: The most tokens that one pass over an expert's weights serves.
        k_block: The reduced columns that the GEMM takes at a time; a multiple of 64.
        n_block_up_gate, n_block_down: The output columns of a task; multiples of 32.
        n_block_up_gate_prefill, n_block_down_prefill: The same where the GEMM runs.
        prefill_min_tokens: An expert with this many tokens uses the GEMM; with fewer, it streams.
    """

    m_block: int = 0
    k_block: int = 0
    n_block_up_gate: int = 0
    n_block_down: int = 0
    n_block_up_gate_prefill: int = 0
    n_block_down_prefill: int = 0
    prefill_min_tokens: int = 0

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            step = 64 if name == "k_block" else 32 if name.startswith("n_block") else 1
            object.__setattr__(self, name, check_integer(name, value, 0))
            if value % step:
                raise ValueError(f"{name} must be a multiple of {step}, got {value}")
