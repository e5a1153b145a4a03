import pytest

from tests.tiny import write_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Two checkpoints of one tiny model."""
    folder = tmp_path_factory.mktemp("tiny")
    return [write_model(folder / str(seed), seed) for seed in (0, 1)]
