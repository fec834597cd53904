"""The reference, its cases and the twelve-argument command line."""

import hashlib
import itertools
import os

import ml_dtypes
import numpy as np
import pytest
from absl.testing import flagsaver

from moekit import _cli
from moekit.golden import collectives as golden
from moekit.golden import generate, store
from moekit.golden.collectives.cases import TYPES, build
from moekit.golden.collectives.reference import round_to
from moekit.golden.loader import load

ARGUMENTS = {
    "case_name": "demo",
    "bs": "3",
    "hidden_size": "256",
    "x_range": "-100 100",
    "x_type": "int8_t",
    "scale_range": "-0.5 0.5",
    "scale_type": "float32_t",
    "output_type": "bfloat16_t",
    "ranksize": "2",
    "reduce_op": "Sum",
    "mxfp": "0",
    "seed": "7",
}
FOLDER = "golden/quantallreduce_demo_3_256"


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(**changes):
        words = ["golden", "quant_all_reduce", *(ARGUMENTS | changes).values()]
        with flagsaver.flagsaver(), pytest.raises(SystemExit) as stop:
            _cli.run(generate.main, words)
        return stop.value.code

    return run


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_sum_runs_in_rank_order_in_float32():
    ones = [np.ones(128, np.int8)] * 3

    def total(*scales):
        return golden.quant_all_reduce(ones, np.float32(scales)[:, None], "sum", "float32")[0]

    assert (total(2**24, 1, 1), total(1, 1, 2**24)) == (2**24, 2**24 + 2)


def test_each_product_is_rounded_before_it_is_added():
    scale = np.float32([1 + 2**-23])
    xs = [np.full(128, 1, np.int8), np.full(128, 3, np.int8)]
    # A fused multiply-add would leave the product's rounding error.
    assert not golden.quant_all_reduce(xs, [-(scale * 3), scale], "sum", "float32").any()


def test_mx_scales_round_down_and_elements_saturate():
    x = np.zeros(64, np.float32)
    x[:4], x[32] = [470, -511, 17, 19], 0.75
    codes, scales = golden.quantize(x, "mxfp8")
    assert scales.astype(float).tolist() == [1, 2**-9]
    assert codes[[0, 1, 2, 3, 32]].astype(float).tolist() == [448, -448, 16, 20, 384]
    assert golden.quantize(x, "mxfp8_e5m2")[1].astype(float).tolist() == [2**-7, 2**-16]


def test_e8m0_rounds_in_log2():
    rounded = round_to(np.array([1.41, 1.42, 0, 1e300]), ml_dtypes.float8_e8m0fnu)
    assert rounded.astype(float).tolist() == [1, 2, 2.0**-127, 2.0**127]


def test_the_cases_cover_the_contract():
    def pairs(key):
        return {(c.params["x_type"], c.params["mxfp"], c.params[key]) for c in golden.CASES}

    assert len(pairs("reduce_op")) == len(pairs("ranksize")) == len(pairs("output_type")) == 5 * 3


def test_the_cases_are_finite_and_never_change():
    digest = hashlib.sha256()
    for case in golden.CASES:
        tensors = load("quant_all_reduce", case.name).tensors
        assert np.isfinite(tensors["output_cpu_0"].astype(np.float32)).all()
        for name in sorted(tensors):
            digest.update(tensors[name].tobytes())
    assert digest.hexdigest()[:16] == "5be86bef6bb873ee"


def test_every_type_serves_in_every_place():
    params = dict(golden.CASES[2].params, x_range=[-1e40, 1e40], scale_range=[1, 2], ranksize=2)
    for place, name in itertools.product(("x_type", "scale_type", "output_type"), TYPES):
        tensors = build(np.random.RandomState(0), **params | {place: name})
        stem = {"x_type": "input_x", "scale_type": "input_scale", "output_type": "output_cpu"}[
            place
        ]
        assert tensors[f"{stem}_1"].dtype.name == TYPES[name]
        assert np.isfinite(tensors["input_x_1"].astype(np.float64)).all()


def test_twelve_arguments_write_canns_files(command, tmp_path):
    assert command() == 0

    def read(stem, dtype):
        return [np.fromfile(tmp_path / FOLDER / f"{stem}_{rank}.bin", dtype) for rank in (0, 1)]

    xs, scales = read("input_x", np.int8), read("input_scale", np.float32)
    assert not np.array_equal(*xs) and (np.min(xs), np.max(xs)) == (-100, 100)
    total = sum(x * scale.repeat(128) for x, scale in zip(xs, scales, strict=True))
    for output in read("output_cpu", np.uint16):
        assert output.tobytes() == total.astype(ml_dtypes.bfloat16).tobytes()


def test_mx_arguments(command, tmp_path):
    mx = {"x_type": "fp8_e4m3_t", "scale_type": "fp8_e8m0_t", "mxfp": "1", "reduce_op": "MAX"}
    assert command(x_range="-inf inf", scale_range="0.5 4", **mx) == 0
    case = store.read_case(tmp_path / FOLDER)
    assert case["input_scale_0"].shape == (3, 4, 2)
    assert set(case["input_scale_0"].astype(float).flat) <= {0.5, 1, 2, 4}
    assert np.abs(case["input_x_0"].astype(float)).max() == 448


def test_only_its_own_files_are_replaced(command, tmp_path):
    assert command() == 0
    (tmp_path / FOLDER / "output_npu_0.bin").write_bytes(b"the user's")
    first = snapshot(tmp_path / FOLDER)
    assert command(ranksize="4", seed="8") == 0
    assert snapshot(tmp_path / FOLDER)["input_x_0.bin"] != first["input_x_0.bin"]
    assert command(reduce_op="prod") == 2
    assert command() == 0
    assert snapshot(tmp_path / FOLDER) == first


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"x_range": "5 1"}, "the lower first"),
        ({"x_range": "nan 1"}, "the lower first"),
        ({"x_range": "0.2 0.8"}, "holds no integer"),
        ({"scale_range": "1"}, "two numbers"),
        ({"x_type": "int4_t"}, "x_type must be one of"),
        ({"output_type": "double"}, "output_type must be one of"),
        ({"reduce_op": "prod"}, "reduce_op must be one of"),
        ({"bs": "-1"}, "bs must be positive"),
        ({"bs": "many"}, "bs must be an integer"),
        ({"bs": "99999999999999"}, "GB of memory"),
        ({"hidden_size": "96"}, "multiple of 128"),
        ({"ranksize": "0"}, "ranksize must be from 1"),
        ({"mxfp": "2"}, "mxfp must be 0 or 1"),
        ({"seed": "-1"}, "seed must be from 0"),
        ({"case_name": "../up"}, "not a valid name"),
        ({"thirteenth": "1"}, "got 13 arguments"),
        ({"flag": "--seed=3"}, "only to named cases"),
    ],
)
def test_bad_arguments_get_one_line_and_write_nothing(command, capsys, changes, words):
    assert command(**changes) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line and not os.listdir()
