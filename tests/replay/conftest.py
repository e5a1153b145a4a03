import pytest

from tests.replay.toy_server import serving, toy_trace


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
