import math

import numpy as np
import pytest

from rolltape.analysis.listing import list_trace
from rolltape.analysis.sql.views import stream
from rolltape.traces.errors import RolltapeError
from tests.analysis.made import compared, healthy


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    baseline, candidate = healthy(6, 20, versions=[1, 2], version_starts=[0, 5])
    candidate[2].logprobs[7] = -math.inf
    candidate[3].unknown = np.arange(20) == 4
    engines = [{"version": version, "dtype": "bfloat16"} for version in ("1", "2")]
    return compared(tmp_path_factory.mktemp("views"), baseline, candidate[1:], *engines)


def rows(listing, sql):
    return [tuple(row.values()) for batch in stream(listing, sql) for row in batch.to_pylist()]


def test_tokens_add_up_to_the_rollouts_and_the_summary(comparison):
    assert rows(comparison, "SELECT count(delta) FROM tokens") == [(comparison.summary.tokens,)]
    sql = """SELECT count(*), max(abs(mean - mean_abs_diff)) < 1e-6 FROM rollouts
        JOIN (SELECT id, avg(abs(delta)) AS mean FROM tokens WHERE isfinite(delta) GROUP BY id) USING (id)"""
    assert rows(comparison, sql) == [(5, True)]
    assert rows(comparison, "SELECT weight_version, count(*) FROM tokens GROUP BY 1 ORDER BY 1") == [(1, 25), (2, 75)]


def test_infinite_and_unknown_logprobs_stay_visible(comparison):
    assert rows(comparison, "SELECT id, position, delta FROM tokens WHERE divergent") == [("r2", 7, -math.inf)]
    assert rows(comparison, "SELECT id, position, delta FROM tokens WHERE candidate_logprob IS NULL") == [
        ("r3", 4, None)
    ]


@pytest.mark.parametrize(
    "condition",
    [
        "id = 'r2'",
        "id IN ('r0', 'r1', 'r4')",
        "id = 'r1' AND position > 3",
        "id = 'r1' OR position = 0",
        "id = 'none'",
        "id > 'r3' AND delta < 0",
        "delta > -0.01 AND weight_version = 2",
        "position IN (SELECT max(position) FROM tokens)",
    ],
)
def test_filters_give_what_a_plain_table_gives(comparison, condition):
    select = f"SELECT id, position, token_id FROM {{}} WHERE {condition} ORDER BY ALL"
    expected = rows(comparison, f"CREATE TABLE plain AS FROM tokens; {select.format('plain')}")
    assert rows(comparison, select.format("tokens")) == expected


def test_one_trace_has_the_same_views(comparison):
    listing = list_trace(comparison.baseline)
    assert rows(listing, "SELECT count(*), count(baseline_logprob), count(delta) FROM tokens") == [(120, 120, 0)]
    assert rows(listing, "SELECT sum(tokens)::INT, count(first_divergence) FROM rollouts") == [(120, 0)]
    assert listing.pair("r1").baseline.id == "r1"


def test_settings_show_what_differs(comparison):
    assert rows(comparison, "FROM settings WHERE differs") == [("version", "1", "2", True)]


def test_bad_sql_names_the_views(comparison):
    with pytest.raises(RolltapeError, match=r"(?s)nowhere.*rollouts, tokens"):
        rows(comparison, "FROM nowhere")
