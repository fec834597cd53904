import pytest

from moekit import _cli
from moekit.kernels.cpu_moe import available_isas, isa_report
from moekit.tools import info


def rows(capsys):
    lines = capsys.readouterr().out.splitlines()
    return {line.split()[0]: " ".join(line.split()[1:]) for line in lines if line.startswith(" ")}


def test_info_says_which_path_is_chosen_and_why(capsys, monkeypatch):
    info.main(["info"])
    shown = rows(capsys)
    assert shown[available_isas()[0]] == "chosen the best that runs here"
    for name, available, reason in isa_report():
        assert available or shown[name] == f"no {reason}"

    monkeypatch.setenv("MOEKIT_ISA", "scalar")
    info.main(["info"])
    assert rows(capsys)["scalar"] == "chosen MOEKIT_ISA names it"

    monkeypatch.setenv("MOEKIT_ISA", "avx9")
    with pytest.raises(_cli.UsageError, match="avx9"):
        info.main(["info"])
