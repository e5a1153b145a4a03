import pytest

from tests.tui import stage


@pytest.fixture(autouse=True)
def colour(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)


@pytest.fixture(autouse=True)
def read_ahead_at_once(monkeypatch):
    monkeypatch.setattr("rolltape.tui.panes.rollouts._PAINT_SECONDS", 0)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("browser")


@pytest.fixture(scope="session")
def vocabulary(folder):
    return stage.write_tokenizer(folder)


@pytest.fixture(scope="session")
def pair(folder):
    return stage.write_pair(folder)
