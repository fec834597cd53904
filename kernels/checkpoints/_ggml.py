"""The quantised blocks of ggml, which GGUF files hold."""

import dataclasses
from typing import Any, ClassVar

import gguf
import torch

from moekit.kernels.checkpoints._weights import INT4_TABLE, MXFP4, Scheme, Weight, halved_e8m0

_Type = gguf.GGMLQuantizationType
_SCHEMES = {
    _Type.Q4_0: Scheme("group4", torch.float16, INT4_TABLE),
    _Type.MXFP4: MXFP4,
    _Type.IQ4_NL: Scheme("group4_wide", torch.float16, tuple(gguf.quants.IQ4_NL.kvalues)),
    _Type.Q4_1: Scheme("group4_offset", torch.float16),
    _Type.Q4_K: Scheme("group4_k", torch.float16),
}


@dataclasses.dataclass(frozen=True)
class Blocks(Weight):
    """Rows of blocks, as bytes."""

    type: Any

    always_out_in: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(gguf.quant_shape_from_byte_shape(self.values.shape, self.type))

    @property
    def encoding(self) -> str:
        return str(self.type.name)

    @property
    def scheme(self) -> Scheme | None:
        return _SCHEMES.get(self.type)

    def read(self) -> torch.Tensor:
        try:
            return torch.from_numpy(gguf.dequantize(self.values.read().numpy(), self.type))
        except NotImplementedError:
            raise self.values.error(f"has the unsupported type {self.type.name}") from None

    def groups(self) -> tuple[torch.Tensor, ...]:
        return split_blocks(self.values.read(), self.type)


def split_blocks(rows: torch.Tensor, type: Any) -> tuple[torch.Tensor, ...]:
    """The tensors of the group matrix that has these blocks' values."""
    values, size = gguf.GGML_QUANT_SIZES[type]
    blocks = rows.unflatten(-1, (-1, size))
    head, body = blocks[..., : -values // 2].contiguous(), blocks[..., -values // 2 :]
    codes = _in_order(body.contiguous().view(*rows.shape[:-1], -1, min(values // 2, 32)))
    if type == _Type.MXFP4:
        return codes, halved_e8m0(head).squeeze(-1)
    if type != _Type.Q4_K:
        return codes, *head.view(torch.float16).unbind(-1)
    multiples = gguf.quants.Q4_K.get_scale_min(head[..., 4:].reshape(-1, 12).numpy())
    pairs = torch.stack([*map(torch.from_numpy, multiples)], -1).view(*rows.shape[:-1], -1, 2)
    units = head.view(torch.float16)[..., :2].clone()
    units[..., 1].neg_()  # ggml subtracts its offsets.
    return codes, pairs, units


def _in_order(runs: torch.Tensor) -> torch.Tensor:
    """In ggml, byte j of a run of n holds values j and j + n. Ours holds 2j and 2j + 1."""
    pairs = runs.view(torch.int16)
    swapped = (pairs >> 4).bitwise_xor_(pairs).bitwise_and_(0xF0)
    pairs = swapped.mul_(17).bitwise_xor_(pairs)  # The middle nibbles have changed places.
    return torch.cat([pairs.byte(), (pairs >> 8).byte()], dim=-1).flatten(-2)
