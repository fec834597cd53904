import pytest

from moekit.kernels.cpu_moe import available_isas


@pytest.fixture(autouse=True)
def _no_forced_isa_or_saved_tuning(monkeypatch, tmp_path):
    monkeypatch.delenv("MOEKIT_ISA", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(params=available_isas())
def isa(request):
    return request.param


@pytest.fixture(params=["bf16", "int8", "int4"])
def format(request):
    return request.param
