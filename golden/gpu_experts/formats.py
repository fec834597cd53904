"""The formats whose stored values a layer keeps: random ones, and the weights that they mean."""

from collections.abc import Mapping

import numpy as np

from moekit.golden.arrays import Array, to_dtype, to_float64

# The tensors of one matrix. A layer rounds "values" itself in the first three formats.
FIELDS = {
    "bf16": ("values",),
    "int8": ("values",),
    "int4": ("values",),
    "fp8": ("values", "scales"),
    "group4": ("codes", "scales"),
    "group4_wide": ("codes", "scales"),
    "group4_offset": ("codes", "scales", "offsets"),
    "group4_zero": ("codes", "scales", "zero_points"),
    "group4_k": ("codes", "multiples", "units"),
}
# Each pair is a table of levels, and the type of the scales that checkpoints give it.
TABLES = {
    "mxfp4": ((0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12), "bfloat16"),
    "q4_0": (tuple(range(-8, 8)), "float16"),
    "int4": (tuple(range(-8, 8)), "bfloat16"),
    "wide": ((-128, -99, -77, -60, -41, -27, -12, 0, 9, 22, 35, 51, 66, 83, 102, 127), "float16"),
}
_BLOCK, _GROUP, _SUPERBLOCK = 128, 32, 256


def draw(
    rng: np.random.RandomState, format: str, table: str, shape: tuple[int, int, int], size: float
) -> dict[str, Array]:
    """Stored tensors for `[E, rows, columns]` weights whose RMS is about `size`.

    Neighbouring scales differ by up to four times, so that reading the wrong one shows.
    """
    (experts, rows, columns), (levels, scale_type) = shape, TABLES[table]

    def spread(*sides: int) -> Array:
        return size * 2.0 ** rng.uniform(-1.2, 0.8, (experts, *sides))

    def stored(values: Array, dtype: str) -> Array:
        return values.astype(np.float32).astype(to_dtype(dtype))

    if format == "fp8":
        values = np.clip(rng.standard_normal(shape) * 128, -448, 448)
        scales = spread(-(-rows // _BLOCK), -(-columns // _BLOCK)) / 128
        return {"values": stored(values, "float8_e4m3fn"), "scales": stored(scales, "float32")}
    if FIELDS[format] == ("values",):
        return {"values": stored(rng.standard_normal(shape) * spread(rows, 1), "bfloat16")}
    if rows % _GROUP or columns % _GROUP:
        raise ValueError(f"{format} needs hidden and intermediate to be multiples of {_GROUP}")
    groups = experts, rows, columns // _GROUP
    matrix = {"codes": rng.randint(0, 256, (experts, rows, columns // 2), np.uint8)}
    if format == "group4_k":
        first = rng.randint(20, 56, groups)
        multiples = np.stack([first, first + rng.randint(-8, 9, groups)], -1).astype(np.uint8)
        units = spread(rows, -(-columns // _SUPERBLOCK), 1) / (38 * np.arange(16).std()) * [1, -7.5]
        return {**matrix, "multiples": multiples, "units": stored(units, "float16")}
    deviation = np.std(levels if format in ("group4", "group4_wide") else np.arange(16))
    scales = spread(*groups[1:]) / deviation * rng.choice([-1, 1], groups)
    matrix["scales"] = stored(scales, scale_type)
    if format == "group4_offset":
        matrix["offsets"] = stored(-scales * rng.uniform(5, 10, groups), scale_type)
    if format == "group4_zero":
        matrix["zero_points"] = rng.randint(4, 12, groups, np.uint8)
    return matrix


def dequantize(format: str, table: str, matrix: Mapping[str, Array]) -> Array:
    """The float64 weights of one matrix, or of a stack, from the tensors that `FIELDS` names."""
    if "values" in matrix:
        values = to_float64(matrix["values"])
        if format != "fp8":
            return values
        scales = to_float64(matrix["scales"]).repeat(_BLOCK, -2).repeat(_BLOCK, -1)
        return values * scales[..., : values.shape[-2], : values.shape[-1]]
    pairs = matrix["codes"]
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], -1)

    def by_column(values: Array, each: int = _GROUP) -> Array:
        return to_float64(values).repeat(each, -1)[..., : codes.shape[-1]]

    weights: Array
    if format == "group4_k":
        scales, offsets = (
            by_column(matrix["multiples"][..., i]) * by_column(matrix["units"][..., i], _SUPERBLOCK)
            for i in (0, 1)
        )
        weights = codes * scales + offsets
    elif format == "group4_offset":
        weights = codes * by_column(matrix["scales"]) + by_column(matrix["offsets"])
    elif format == "group4_zero":
        weights = (codes - by_column(matrix["zero_points"])) * by_column(matrix["scales"])
    else:
        weights = np.array(TABLES[table][0])[codes] * by_column(matrix["scales"])
    return weights
