"""What tests can rely on, and the count that CI prints."""

import json
import shutil

import pytest

from tests import support

MARKED = """
import pytest
@pytest.mark.slow
def test_slow(): pass
@pytest.mark.real_model
def test_real_model(): pass
def test_plain(): pass
"""


def test_children_see_the_helpers_but_no_bare_kernels():
    code = """
import importlib.util, tests.support
found = importlib.util.find_spec("kernels")
print(list(found.submodule_search_locations) if found else "")
"""
    done = support.run_python("-c", code, cwd=support.ROOT)
    assert done.returncode == 0, done.stderr
    assert str(support.ROOT) not in done.stdout


@pytest.mark.parametrize(
    ("arguments", "slow", "summary"),
    [
        ([], "", "1 passed, 2 skipped"),
        ([], "1", "2 passed, 1 skipped"),
        (["-m", "real_model"], "", "1 passed, 2 deselected"),
    ],
)
def test_opt_in_markers(tmp_path, arguments, slow, summary):
    (tmp_path / "tests").mkdir()
    for name in ("pyproject.toml", "tests/conftest.py"):
        shutil.copyfile(support.ROOT / name, tmp_path / name)
    (tmp_path / "tests/test_marked.py").write_text(MARKED)
    env = {
        "MOEKIT_TEST_SLOW": slow,
        "MOEKIT_TEST_REAL_MODEL": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    assert summary in support.run_python("-m", "pytest", *arguments, cwd=tmp_path, env=env).stdout


@pytest.mark.parametrize(
    ("status", "extra_case", "failed_steps", "line"),
    [
        ("PASSED", "", [], "1 passed, 0 failed, 1 skipped"),
        (
            "FAILED",
            "<testcase><failure/></testcase>" * 2,
            ["unit"],
            "1 passed, 2 failed, 1 skipped",
        ),
        ("TIMEOUT", "", [], "1 passed, 1 failed, 1 skipped"),
        ("PASSED", "", ["lint"], "1 passed, 1 failed, 1 skipped"),
    ],
)
def test_ci_count(tmp_path, status, extra_case, failed_steps, line):
    report = tmp_path / "test.xml"
    cases = f"<testcase/><testcase><skipped/></testcase>{extra_case}"
    report.write_text(f"<testsuite>{cases}</testsuite>")
    result = {"status": status, "testActionOutput": [{"name": "test.xml", "uri": report.as_uri()}]}
    (tmp_path / "unit.events").write_text(json.dumps({"testResult": result}))
    done = support.run_python(support.ROOT / ".ci/count_tests.py", tmp_path, *failed_steps)
    assert done.stdout == line + "\n"
    assert done.returncode == (0 if " 0 failed" in line else 1)
