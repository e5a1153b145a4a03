import pytest
from hypothesis import settings

from rolltape.replayer import driver

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def comparisons_out_of_the_users_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLTAPE_COMPARISONS", str(tmp_path_factory.mktemp("comparisons")))
        yield


@pytest.fixture(autouse=True, scope="session")
def crashes():
    """Every crash that a replay in this process recovered from."""
    seen, recover = [], driver._Run._after
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver._Run, "_after", lambda run, crash: seen.append(crash.message) or recover(run, crash))
        yield seen


@pytest.fixture(autouse=True)
def no_crash_that_was_not_planted(request, crashes):
    """A replay survives its engine's crashes, which would hide a fault of ours."""
    yield
    seen, crashes[:] = crashes[:], []
    assert not seen or request.node.get_closest_marker("crashes"), seen


pytest.register_assert_rewrite("tests.support")
