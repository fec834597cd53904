"""The references against the definition written as loops, the case files, and --check."""

import hashlib
import math
import shutil

import numpy as np
import pytest

from moekit.golden import registry, store
from moekit.golden import sparse_kv as golden
from moekit.golden.compare import EXACT, assert_close, compare
from moekit.golden.loader import load
from tests import support

SMALL = [case.name for case in golden.CASES[2:]]
FP16, BF16 = (case.name for case in golden.CASES[:2])


def tokens_by_loops(files, sequence, query):
    """Yields (position, cache row) for each selected row, or None for a hole."""
    *_, front, near, slots, block_len, page_size = files["input_param"].tolist()
    visible = int(files["topk_tensor_shape"][sequence, query])
    for slot in range(slots):
        if slot < front:
            block, lowest = slot, 0
        elif slot >= slots - near:
            block, lowest = visible - (slots - slot), front
        else:
            block, lowest = int(files["topk_tensor"][sequence, query, slot - front]), 0
        for position in range(block * block_len, (block + 1) * block_len):
            page = -1
            if lowest <= block < visible and position < files["actual_seq_len"][sequence]:
                page = files["block_table"][sequence, position // page_size]
            yield None if page == -1 else (position, page * page_size + position % page_size)


def key(files, row, head):
    rank, rope = files["input_param"][3:5]
    latent = files["kv_nope_cache"][row, head * rank : (head + 1) * rank]
    return np.concatenate([latent, files["k_rope_cache"][row, head * rope : (head + 1) * rope]])


@pytest.mark.parametrize("case", SMALL)
def test_gather_follows_the_definition(case):
    files = load("sparse_kv", case)
    batch, queries, heads, rank, rope = files["input_param"][:5]
    hole = np.zeros(rank + rope, files["kv_nope_cache"].dtype)
    keys, positions = [], []
    for sequence, query, head in np.ndindex(batch, queries, heads):
        tokens = list(tokens_by_loops(files, sequence, query))
        assert files["kv_slc_actual_seqs"][sequence, query] == len(tokens) - tokens.count(None)
        keys += [key(files, token[1], head) if token else hole for token in tokens]
        positions += [token[0] if token else -1 for token in tokens]
    assert_close(files["k_slc_out"], np.stack(keys), EXACT)
    assert_close(files["v_slc_out"], np.stack(keys)[:, :rank], EXACT)
    tensors, options = golden.arguments(files)
    assert golden.select_kv(*tensors, **options).positions.tolist() == positions


@pytest.mark.parametrize("case", ["several_queries", "two_heads", "odd_sizes"])
def test_attention_follows_the_definition(case):
    files = load("sparse_kv", case)
    batch, queries, kv_heads, rank, rope = files["input_param"][:5]
    q = np.random.RandomState(0).standard_normal((batch, queries, 2 * kv_heads, rank + rope))
    tensors, options = golden.arguments(files)
    out = golden.selected_attention(q, *tensors, **options)
    for sequence, query, head in np.ndindex(q.shape[:3]):
        own = files["actual_seq_len"][sequence] - queries + query
        total, summed = 0.0, np.zeros(rank)
        for position, row in set(tokens_by_loops(files, sequence, query)) - {None}:
            if position <= own:
                vector = key(files, row, head // 2).astype(np.float64)
                weight = math.exp(q[sequence, query, head] @ vector / math.sqrt(rank + rope))
                total, summed = total + weight, summed + weight * vector[:rank]
        np.testing.assert_allclose(out[sequence, query, head], summed / (total or 1), atol=1e-12)


def test_the_tolerance_notices_one_missing_block():
    tensors, options = golden.arguments(load("sparse_kv", BF16))
    q = np.random.RandomState(0).standard_normal((16, 1, 2, 576))
    reference = golden.selected_attention(q, *tensors, **options)
    tensors[0][5, 0][tensors[0][5, 0] == np.sort(tensors[0][5, 0])[6]] = -1
    result = compare(
        golden.selected_attention(q, *tensors, **options),
        reference,
        golden.attention_tolerance("bfloat16", rounded_score=3.0),
    )
    assert not result.ok and result.worst_row[0] == 5


def test_the_hard_cases_are_hard():
    files = load("sparse_kv", "empty_slots")
    assert np.isnan(files["kv_nope_cache"][:32]).all() and np.isfinite(files["k_slc_out"]).all()
    assert (files["topk_tensor"] == -1).any()
    assert (files["topk_tensor"] == files["topk_tensor_shape"][..., None]).any()
    assert (files["block_table"][2, :10] == -1).any()


@pytest.mark.parametrize(
    ("case", "dtype", "batch", "length", "blocks"),
    [(FP16, "float16", 32, 8192, 128), (BF16, "bfloat16", 16, 4096, 32)],
)
def test_named_cases_have_the_contracts_files(case, dtype, batch, length, blocks):
    files = load("sparse_kv", case)
    assert {name: (array.dtype.name, array.shape) for name, array in files.tensors.items()} == {
        "input_param": ("int32", (10,)),
        "actual_seq_len": ("int32", (batch,)),
        "block_table": ("int32", (batch, length // 128)),
        "topk_tensor": ("int32", (batch, 1, 13)),
        "topk_tensor_shape": ("int32", (batch, 1)),
        "kv_nope_cache": (dtype, (batch * length, 512)),
        "k_rope_cache": (dtype, (batch * length, 64)),
        "k_slc_out": (dtype, (batch * 1024, 576)),
        "v_slc_out": (dtype, (batch * 1024, 512)),
        "kv_slc_actual_seqs": ("int32", (batch, 1)),
    }
    assert files["input_param"].tolist() == [batch, 1, 1, 512, 64, 1, 2, 16, 64, 128]
    assert (files["actual_seq_len"] == length).all() and (files["kv_slc_actual_seqs"] == 1024).all()
    assert (files["topk_tensor_shape"] == blocks).all()
    assert files["topk_tensor"].min() == 0 and files["topk_tensor"].max() == blocks - 1
    pages = files["block_table"].ravel().tolist()
    assert pages != sorted(pages) == list(range(len(pages)))
    sample = files["kv_nope_cache"][::97].astype(np.float64)
    assert (sample.min(), sample.max()) == (-1, 1)
    assert sample.std() == pytest.approx(3**-0.5, rel=0.01)


def test_released_cases_keep_their_bytes():
    digest = hashlib.sha256()
    for case in SMALL:
        for _, array in sorted(load("sparse_kv", case).tensors.items()):
            digest.update(array.tobytes())
    assert digest.hexdigest()[:16] == "5a6c762e2f0559ff"


def command(*arguments):
    return support.run_python("-m", "moekit.golden.generate", "sparse_kv", *arguments)


def test_any_parameters(tmp_path):
    settings = ["--set=batch=5", "--set=lengths=[70,3]", "--set=kv_heads=2", "--seed=4"]
    assert command("ragged", *settings, f"--output_dir={tmp_path}").returncode == 0
    files = store.read_case(tmp_path / "ragged")
    assert files["actual_seq_len"].tolist() == [70, 3, 70, 3, 70]
    assert command("ragged", *settings, f"--check={files.folder}").returncode == 0
    forgotten = command("ragged", f"--check={files.folder}")
    assert forgotten.returncode == 2 and "not this case's input" in forgotten.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slots": 2}, "at least front"),
        ({"page_size": 0}, "page_size must be"),
        ({"lengths": [4, -1]}, "lengths must be"),
        ({"lengths": [2**30]}, "more than 2"),
        ({"dtype": "float32"}, "dtype must be"),
        ({"params": 1}, "no parameter"),
    ],
)
def test_bad_parameters(change, message):
    case = registry.find_case("sparse_kv", "ragged")
    with pytest.raises(ValueError, match=message):
        case.build(np.random.RandomState(0), **(case.params | change))


@pytest.fixture
def device_folder(tmp_path):
    for name in golden.cases.OUTPUTS:
        shutil.copyfile(
            load("sparse_kv", "two_heads").folder / f"{name}.bin", tmp_path / f"{name}.bin"
        )
    return tmp_path


def test_check_names_the_first_wrong_row(device_folder):
    assert command("two_heads", f"--check={device_folder}").returncode == 0
    k = np.memmap(device_folder / "k_slc_out.bin", np.uint16, shape=(2, 2, 2, 6, 16, 576))
    k[1, 0, 1, 4, 7, 520] ^= 1
    k[1, 1] = 0
    k.flush()
    lengths = np.memmap(device_folder / "kv_slc_actual_seqs.bin", np.int32, shape=(2, 2))
    lengths[0, 1] *= 2
    lengths.flush()
    result = command("two_heads", f"--check={device_folder}")
    assert result.returncode == 1
    place = "sequence 1, query 0, head 1, slot 4, row 7, column 520 (block 3, token 55, cache row"
    assert place in result.stderr
    assert "v_slc_out.bin: equal" in result.stdout
    assert "kv_slc_actual_seqs.bin: sequence 0, query 1: got" in result.stdout


def test_check_with_a_short_or_missing_file(device_folder):
    (device_folder / "v_slc_out.bin").write_bytes(b"12")
    short = command("two_heads", f"--check={device_folder}")
    assert short.returncode == 1 and "has 2 bytes" in short.stderr
    (device_folder / "v_slc_out.bin").unlink()
    missing = command("two_heads", f"--check={device_folder}")
    assert missing.returncode == 2 and "v_slc_out.bin" in missing.stderr
    assert "exactly one case" in command(f"--check={device_folder}").stderr
