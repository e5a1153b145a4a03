import pytest

from rolltape.traces.reader import Trace
from tests.replayer.toy_server import serving, toy_trace
from tests.support.engines import V0, record
from tests.support.models import write_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def recording(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("recording")
    # V0 applies min_p after top-p and V1 before it, which no setting changes.
    # The CPU build of 0.18.1 dies on a grammar.
    record(folder, V0, "offline", model=tiny_model, without=["truncated", "grammar"])
    return Trace((folder / "trace").rename(folder / "baseline"))


@pytest.fixture
def server():
    with serving() as toy:
        yield toy


@pytest.fixture
def baseline(tmp_path):
    return toy_trace(tmp_path / "baseline")


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLTAPE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
