import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.crashes", "tests.support.fixtures", "tests.support.time_limits"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# The tests start Python about a thousand times, and each would compile rolltape anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Ray gives up on its own start sooner than a busy machine needs.
os.environ.setdefault("RAY_raylet_start_wait_time_s", "120")


def pytest_collection_modifyitems(items):
    """Workers take one file at a time. The slow files go first, so that no worker is left alone with one."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        slow = {item.path for item in items if item.get_closest_marker("engine")}
        items.sort(key=lambda item: item.path not in slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Not a fixture, since those of a module or a session start engines before a test's own are set up."""
    from tests.support.engines import variables_for_engines

    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("engine"):
            is_stock = item.get_closest_marker("stock_engine") is not None
            for name, value in variables_for_engines(is_stock).items():
                patch.setenv(name, value)
        return (yield)


@pytest.fixture(autouse=True, scope="session")
def comparisons_out_of_the_users_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLTAPE_COMPARISONS", str(tmp_path_factory.mktemp("comparisons")))
        yield
