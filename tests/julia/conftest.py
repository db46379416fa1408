import pytest

from bridge import cuda
from bridge.engines.julia import environment


@pytest.fixture(autouse=True)
def _julia_engine(request, monkeypatch):
    if request.node.get_closest_marker("julia"):
        if reason := environment.missing():
            pytest.skip(reason)
        monkeypatch.setenv("BRIDGE_ENGINE", "julia")


@pytest.fixture
def device():
    """In place of the built-in engine's targets, for the tests that both engines run."""
    return cuda.CPU()
