import json

import pytest

from moekit._cli import UsageError
from moekit.tools.report import reading
from moekit.tools.report.grouping import latest
from moekit.tools.report.naming import labels
from tests.report.samples import ktransformers, lines, record, result

RECORDS = [record(1.0, commit_message="caf\u00e9 \u2028 \x85"), record(2.0)]
TEXT = lines(*RECORDS)


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / "r.jsonl"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        warnings = []
        return reading.read(path, warnings.append), warnings

    return read


def test_half_a_surrogate_pair_is_replaced(read):
    (found,), _ = read(json.dumps(record(1.0, implementation="a\ud800b")))
    assert found.implementation == "a?b"


FORMS = {
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "bom": "\ufeff" + TEXT,
    "joined files with boms": "".join("\ufeff" + lines(one) for one in RECORDS),
    "blank lines": "\n" + TEXT.replace("\n", "\n \t\n\n"),
    "no final newline": TEXT.rstrip(),
    "utf-16": TEXT.encode("utf-16"),
    "array": json.dumps(RECORDS, indent=2),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_records(read, form):
    results, warnings = read(FORMS[form])
    assert ([found.record for found in results], warnings) == (RECORDS, [])


def test_a_last_line_cut_anywhere_is_left_out_with_a_warning(read):
    last = lines(RECORDS[0]).encode().rstrip()
    for length in range(1, len(last)):
        results, (warning,) = read(TEXT.encode() + last[:length])
        assert len(results) == 2
        assert "line 3 is cut off" in warning


def test_records_after_a_cut_off_line_are_kept(read):
    results, (warning,) = read(TEXT[:40] + "\n" + TEXT)
    assert len(results) == 2
    assert "line 1" in warning


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no benchmark records"),
        ("tokens,time\n1,2\n", "line 1 is not JSON"),
        (TEXT + "7\n", "line 3.*not a JSON object"),
        (TEXT + '{"a": 1}\n', "line 3.*neither schema_version"),
        (lines(record(schema_version=2)), "schema_version is 2"),
        (lines(record("fast")), "median_us must be a number"),
        (lines(record(0)), "median_us must be a number above 0"),
        (lines(record(float("nan"))), "median_us"),
        (lines(record(case=[1])), "case must be an object"),
        (lines(record(status="fine")), "status must be one of"),
        (lines(record(benchmark=None)), "benchmark must be a name"),
        (lines(ktransformers(qlen=None)), "qlen must be a number"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_input_names_its_cause(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("qlen", "format", "experts", "bytes_per_weight"),
    [
        (2048, "int8", 256, 1),
        (1, "bf16", 8, 2),
        (2, "int4_1k", 15.75, 0.5),
        (1, "q4_k_m", 8, 0.5625),
    ],
)
def test_ktransformers_bytes_count_each_expert_once(read, qlen, format, experts, bytes_per_weight):
    (found,), _ = read(lines(ktransformers(qlen, quant_mode=format)))
    assert found.nbytes == pytest.approx(experts * 3 * 7168 * 2048 * bytes_per_weight)
    assert found.operations == 6 * qlen * 8 * 7168 * 2048
    assert (found.seconds, found.error, found.case["shape"]) == (0.5, None, "deepseek-v3")


def test_a_format_of_unknown_width_gets_no_bandwidth(read):
    (found,), _ = read(lines(ktransformers(quant_mode="mystery")))
    assert (found.nbytes, found.seconds) == (None, 0.5)


def test_the_newest_measurement_on_each_machine_is_shown():
    new, old = result(unix_time=2), result(unix_time=1)
    skip, elsewhere = result(unix_time=3, status="skipped"), result(cpu_model="Xeon")
    assert latest([new, old, skip, elsewhere]) == [new, elsewhere]


def test_labels_name_only_the_settings_that_tell_rivals_apart():
    results = [result(settings={"isa": isa, "max_len": 64}) for isa in ("avx2", "amx")]
    results.append(result(implementation="ggml", settings={"variant": "Q8_0"}))
    assert list(labels(results).values()) == ["moekit avx2", "moekit amx", "ggml"]


def test_a_graph_replay_and_a_plain_call_are_never_one_line():
    results = [result(tokens=n, settings={"cuda_graph": n == 1}) for n in (1, 64)]
    assert list(labels(results).values()) == ["moekit cuda_graph", "moekit"]


def test_the_share_of_the_limit_uses_whichever_ceiling_binds():
    assert result(100.0, tokens=1).share_of_limit == pytest.approx(0.5)
    assert result(1000.0, tokens=200).share_of_limit == pytest.approx(0.8)
    assert result(ceilings={}).share_of_limit is None
