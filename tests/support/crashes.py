"""A replay survives its engine's crashes, which would hide a fault of ours. So a test fails unless it planted one."""

import pytest

from rolltape.replayer import driver


@pytest.fixture(autouse=True, scope="session")
def crashes():
    """Every crash that a replay in this process recovered from."""
    seen, recover = [], driver._Run._after
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver._Run, "_after", lambda run, crash: seen.append(crash.message) or recover(run, crash))
        yield seen


@pytest.fixture(autouse=True)
def no_crash_that_was_not_planted(request, crashes):
    yield
    seen, crashes[:] = crashes[:], []
    assert not seen or request.node.get_closest_marker("crashes"), seen
