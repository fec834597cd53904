import dataclasses

from moekit.bench.cpu_moe import tables
from moekit.bench.shapes import Shape


def record(shape, threads, median_us):
    case = {"shape": "custom", **dataclasses.asdict(shape), "threads": threads}
    return {
        "case": {**case, "quant_mode": "int8", "routing": "uniform", "tokens": 1},
        "implementation": "moekit",
        "variant": "avx2",
        "status": "ok",
        "median_us": median_us,
    }


def test_each_custom_shape_has_its_own_row_of_scaling():
    narrow, wide = Shape(8, 2, 256, 128), Shape(8, 2, 512, 128)
    runs = [(narrow, 1, 100), (wide, 1, 300), (narrow, 2, 80), (wide, 2, 150)]
    _, first, second = tables.scaling_table([record(*run) for run in runs]).splitlines()
    assert first.startswith(str(narrow))
    assert second.startswith(str(wide))
    assert (first.split()[-1], second.split()[-1]) == ("1.25x", "2.00x")
