import base64
import html.parser

import pytest

from moekit._cli import UsageError
from moekit.tools.report import page, panels, tables
from tests import support
from tests.report.samples import ktransformers, lines, record, result

SWEEP = [
    result(factor * (90 + tokens), tokens, implementation=name)
    for name, factor in (("moekit", 1), ("ggml", 3), ("torch", 5))
    for tokens in (512, 1, 32)
]


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_only_a_report_is_replaced(tmp_path):
    page.write(tmp_path, SWEEP[:1], None, [])
    path = page.write(tmp_path, SWEEP[:1], None, [])
    path.write_text("my site")
    with pytest.raises(UsageError, match="not a moekit report"):
        page.write(tmp_path, SWEEP[:1], None, [])
    assert path.read_text() == "my site"


def test_the_page_holds_its_own_plots(tmp_path):
    tags = Page(page.write(tmp_path, SWEEP, None, [])).tags
    files = [tmp_path / f"cpu_moe-{kind}.png" for kind in ("time", "roofline", "error")]
    links = [value for _, found in tags for key, value in found.items() if key in ("src", "href")]
    embedded = [link.removeprefix("data:image/png;base64,") for link in links if link[0] != "#"]
    assert list(map(base64.b64decode, embedded)) == [file.read_bytes() for file in files]
    assert all(file.read_bytes().startswith(b"\x89PNG") for file in files)


def test_text_from_records_stays_text(tmp_path):
    text = '../"><script>alert(1)</script> {{ 7*7 }} $\\frac$ \u6f22'
    keys = ("benchmark", "implementation", "commit", "commit_message", "cpu_model", "reason")
    changes = {**dict.fromkeys(keys, text), "case": {text: text}, "ceilings": {text + "_TOPS": 1}}
    results = [result(**changes), result(**changes, status="skipped", settings={text: text})]
    folder = tmp_path / "out"
    folder.mkdir()
    found = Page(page.write(folder, results, None, [text]))
    assert "script" not in [tag for tag, _ in found.tags]
    assert found.text.count(text) >= 6
    assert list(tmp_path.iterdir()) == [folder]


def test_each_peer_is_a_line_against_tokens():
    (panel,) = panels.time_against_size(SWEEP)
    assert (panel.x_label, list(panel.series)) == ("tokens", ["moekit", "ggml", "torch"])
    assert [point.x for point in panel.series["ggml"]] == [1, 32, 512]
    assert panel.series["ggml"][0].y == pytest.approx(273e-6)


def test_the_roofline_uses_the_measured_ceilings():
    (panel,) = panels.roofline(SWEEP)
    assert (panel.bandwidth, panel.peaks) == (20e9, {"peak_avx2_TOPS": 0.5e12})
    point = panel.series["moekit"][0]
    assert (point.x, point.y) == pytest.approx((2, 2e6 / 91e-6))


def test_error_panels_put_formats_side_by_side():
    int4 = result(50, case={"quant_mode": "int4", "tokens": 1}, error=0.2)
    decode, prefill = panels.error_against_speed([*SWEEP, int4])
    assert (decode.title, prefill.title) == ("tokens=1", "tokens=512, int8")
    assert [(p.tag, p.y) for p in decode.series["moekit"]] == [("int4", 0.2), ("int8", 0.02)]


def test_the_table_has_the_ratio_to_the_best_peer_and_no_time_for_a_wrong_result():
    table = tables.results_table([*SWEEP, result(implementation="x", status="wrong", reason="NaN")])
    assert dict(zip(table.header, table.rows[0].cells, strict=True))["vs best peer"] == "3.00x"
    assert ["", "x", "wrong: NaN"] in [row.cells for row in table.rows]


def test_no_ratio_is_taken_across_runs():
    results = [result(run_id="a"), result(implementation="ggml", run_id="b")]
    assert "vs best peer" not in tables.results_table(results).header


def test_at_a_single_size_all_formats_share_a_panel():
    stock = result(implementation="transformers", case={"quant_mode": "float32", "tokens": 1})
    (panel,) = panels.time_against_size([result(), stock])
    assert list(panel.series) == ["moekit int8", "transformers float32"]


@pytest.mark.parametrize(
    ("new", "status", "said"),
    [
        (lines(record(100), ktransformers()) + '{"cut', 0, "line 3 is cut off"),
        (lines(record(150)), 1, "+50.0%"),
        (lines(record(status="wrong", reason="row 3")), 1, "moekit was wrong at"),
        (lines(record(100, tokens=2)), 2, "no timed case in common"),
        ("not records", 2, "line 1 is not JSON"),
    ],
    ids=["same", "slower", "wrong", "unrelated", "bad"],
)
def test_exit_status(tmp_path, new, status, said):
    (tmp_path / "old.jsonl").write_text(lines(record(100)))
    (tmp_path / "new.jsonl").write_text(new)
    command = ["-m", "moekit.tools._command", "report", "new.jsonl", "--baseline=old.jsonl"]
    done = support.run_python(*command, cwd=tmp_path)
    assert done.returncode == status, done.stderr
    assert said in done.stdout + done.stderr
    assert (tmp_path / "report" / "index.html").exists() == new.startswith("{")


def test_the_gpu_layers_formats_share_a_panel_and_tile_sizes_stay_out_of_labels():
    def gpu(name, variant, **case):
        return result(case={**case, "tokens": 1}, implementation=name, variant=variant)

    results = [
        gpu("moekit", None, quant_mode="bf16"),
        gpu("moekit", None, quant_mode="fp8", dtype="bf16"),
        gpu("vllm", {"num_warps": 4}, quant_mode="fp8", dtype="bf16"),
    ]
    (panel,) = panels.error_against_speed(results)
    tags = {name: [point.tag for point in points] for name, points in panel.series.items()}
    assert tags == {"moekit": ["bf16", "fp8"], "vllm": ["fp8"]}
    row = tables.results_table(results).rows[-1]
    assert row.cells[1] == "vllm" and row.detail.endswith("num_warps=4")
