import pytest


@pytest.fixture(scope="session")
def ranks():
    # Imported here, so that the tests of the goldens need no torch.
    from tests.collectives.ranks import Ranks

    with Ranks(8) as started:
        yield started
