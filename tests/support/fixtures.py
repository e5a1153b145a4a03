"""Models and environments that the tests of several folders share."""

from functools import cache
from importlib.metadata import version

import pytest

from rolltape.replayer.environments import prepare
from rolltape.replayer.environments.installer import uv
from tests.support.engines import NEWEST, on_path, run_unrecorded
from tests.support.interpreted import interpreted_environment
from tests.support.models import write_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Two checkpoints of one tiny model."""
    folder = tmp_path_factory.mktemp("tiny")
    return [write_model(folder / str(seed), seed) for seed in (0, 1)]


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    """A folder with FAMILY-0 and FAMILY-1, two checkpoints of each tiny model of programs/families.py."""
    folder = tmp_path_factory.mktemp("families")
    run_unrecorded(folder, NEWEST, "families")
    return folder


@pytest.fixture(scope="session")
def interpreted(tmp_path_factory):
    """From an official release, or None, to the SPEC of an engine that runs a GPU's code under Triton's interpreter."""
    return cache(lambda official: str(interpreted_environment(tmp_path_factory.mktemp("engine") / "venv", official)))


@pytest.fixture(scope="session")
def with_ray(tmp_path_factory):
    """From an engine to the variables that add Ray to it, behind its own packages."""

    @cache
    def variables(engine):
        folder = tmp_path_factory.mktemp("ray")
        packages = [f"{name}=={version(name)}" for name in ("ray", "duckdb", "uv")]
        target = ["--python", prepare(engine).python, "--target", folder / "packages"]
        uv("pip", "install", *target, *packages, doing="install Ray")
        (folder / "sitecustomize.py").write_text(f"import sys\nsys.path.append({str(folder / 'packages')!r})")
        return on_path(folder)

    return variables
