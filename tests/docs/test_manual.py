"""The manual's examples run, its commands exist, and its links lead somewhere."""

import re

import pytest
import torch

from moekit.tools._command import COMMANDS
from tests import support

README = support.ROOT / "README.md"
PAGES = [README, *sorted((support.ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def example(page, containing):
    (code,) = (code for code in blocks(page, "python") if containing in code)
    return code


def run(code):
    names = {}
    exec(code, names)
    return names


def test_every_example_of_the_readme_has_a_test_below():
    assert len(blocks(README, "python")) == 3


@pytest.mark.parametrize("page", [README, support.ROOT / "docs/cpu_moe.md"], ids=lambda p: p.name)
def test_the_cpu_layer_example(page):
    names = run(example(page, "CpuExperts"))
    assert names["y"].shape == names["x"].shape
    assert names["y"].isfinite().all() and names["y"].count_nonzero()


def test_the_gpu_layer_example():
    names = run(example(support.ROOT / "docs/gpu_experts.md", "from_weights"))
    assert names["y"].shape == names["x"].shape
    assert names["y"].isfinite().all() and names["y"].count_nonzero()


def test_the_training_example():
    layer = run(example(README, "MoE("))["layer"]
    assert all(torch.count_nonzero(parameter.grad) for parameter in layer.parameters())


@pytest.mark.real_model
def test_the_text_generation_example(capsys):
    run(example(README, "load_model"))
    assert "scatter" in capsys.readouterr().out.lower()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(support.ROOT)))
def test_links_and_commands_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs
    for code in blocks(page, "sh"):
        for command in re.findall(r"^moekit (bench \w+|\w+)", code, re.MULTILINE):
            assert command in COMMANDS


def test_every_page_is_in_a_table_of_contents():
    for index, folder in (README, "docs"), (support.ROOT / "docs/performance.md", "performance"):
        rows = "".join(re.findall(r"^\|.*", index.read_text(), re.MULTILINE))
        pages = {f"{folder}/{page.name}" for page in (index.parent / folder).glob("*.md")}
        assert pages and not pages - set(re.findall(r"\]\(([^)#]*)", rows))
