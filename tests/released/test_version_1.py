"""Files that 0.1.0 wrote, which every release must open. They are never made again.

Packed layers and models are in tests/models/version_1.
"""

import json
import shutil

import pytest
import torch

from moekit.bench.peers import torch_loop
from moekit.golden import registry, store
from moekit.golden.case import Case
from moekit.golden.compare import EXACT, assert_close
from moekit.kernels import CpuExperts, CpuPool
from moekit.kernels.cpu_moe import Tiling, tuning
from tests import support

FOLDER = support.ROOT / "tests/released/version_1"
RECORDS = FOLDER / "records.jsonl"
# The flags that records.jsonl was made with.
BENCHMARK = (
    "bench cpu_moe --expert_num=4 --num_experts_per_tok=2 --hidden_size=128 --intermediate_size=96"
    " --qlen=1 --quant_mode=int8 --peers=torch,kt_kernel --threads=1 --test_iter=3 --rounds=1"
)


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def moekit(*arguments):
    done = support.run_python("-m", "moekit.tools._command", *arguments)
    assert done.returncode == 0, done.stderr
    return done


def by_implementation(path):
    records = map(json.loads, path.read_text().splitlines())
    return {record["implementation"]: record for record in records}


def test_records_are_reported(tmp_path):
    done = moekit("report", RECORDS, f"--output={tmp_path}", f"--baseline={RECORDS}")
    assert "warning" not in done.stderr
    page = (tmp_path / "index.html").read_text()
    for text in ("27.0 us", "466.5 us", "no module kt_kernel", "AMD EPYC"):
        assert text in page


def test_new_records_have_the_released_keys_and_name_the_same_case(tmp_path):
    moekit(*BENCHMARK.split(), "--peers=torch", f"--output={tmp_path / 'new.jsonl'}")
    old_records, new_records = map(by_implementation, (RECORDS, tmp_path / "new.jsonl"))
    for implementation in ("moekit", "torch"):
        old, new = old_records[implementation], new_records[implementation]
        if implementation == "torch" and len(torch_loop.variants(None)) == 1:
            del old["tried"]  # A CPU with bf16 leaves it nothing to try, as in the release.
        assert not old.keys() - new.keys()
        assert not old["test_parameters"].keys() - new["test_parameters"].keys()
        # A baseline is matched by these. The ISA in `settings` depends on the machine.
        assert (new["benchmark"], new["case"]) == (old["benchmark"], old["case"])
        assert new["settings"].keys() == old["settings"].keys()


@pytest.mark.parametrize(
    ("format", "tiling"),
    [
        ("bf16", Tiling(m_block=8)),
        ("int8", Tiling(16, 64, 32, 64, 96, 128, 5)),
        ("int4", Tiling(k_block=128)),
    ],
)
def test_a_tuning_table_sets_the_tiling(format, tiling):
    tuning.table_path().parent.mkdir(parents=True)
    shutil.copyfile(FOLDER / "tuning.json", tuning.table_path())
    gate, down = torch.ones(2, 96, 128), torch.ones(2, 128, 96)
    layer = CpuExperts.from_weights(gate, gate, down, format, pool=CpuPool(1), isa="scalar")
    assert layer.tiling == tiling


@pytest.mark.parametrize(
    ("family", "name"), [("expert_layer", "decode"), ("quant_all_reduce", "mx_e4m3_max_2")]
)
def test_a_golden_opens_and_its_manifest_makes_it_again(family, name):
    golden = store.read_case(FOLDER / family / name)
    again = Case(name, golden.seed, registry.find_case(family, name).build, golden.params).tensors()
    assert golden.tensors.keys() == again.keys()
    for stem, tensor in again.items():
        assert_close(golden[stem], tensor, EXACT, name=stem)
