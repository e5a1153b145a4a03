import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def comparisons_out_of_the_users_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLTAPE_COMPARISONS", str(tmp_path_factory.mktemp("comparisons")))
        yield


pytest.register_assert_rewrite("tests.support")
