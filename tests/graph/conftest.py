import pytest
import torch

from tests.graph import harness


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def counts(device, monkeypatch):
    return harness.simulate(monkeypatch, device)


@pytest.fixture(autouse=True)
def one_thread():
    """More threads only slow these tiny models down."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
