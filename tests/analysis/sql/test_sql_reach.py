"""Which files SQL may read and write."""

import pytest

from rolltape.analysis.listing import list_trace
from rolltape.analysis.sql.views import stream
from rolltape.replayer.driver.selection import select
from rolltape.replayer.options import Options
from rolltape.traces.errors import RolltapeError
from tests.support import make_rollout, write_trace


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "it's é.csv").write_text("id\nr1\n")
    return write_trace(tmp_path / "trace", map(make_rollout, range(3)))


def test_where_reaches_the_trace_alone(trace):
    assert list(select(trace, Options(engine="transformers", where="id IN (SELECT max(id) FROM tokens)"))) == ["r2"]
    for source in ("'it''s é.csv'", "glob('*')", "read_text('trace/manifest.json')"):
        with pytest.raises(RolltapeError, match="reaches the trace alone"):
            select(trace, Options(engine="transformers", where=f"EXISTS (FROM {source})"))


@pytest.mark.parametrize(
    "sql",
    [
        "COPY rollouts TO 'it''s é.csv'",
        'SELECT \'é;\'; /* to */ copy(SELECT 1 AS "to")to"it\'s é.csv"(HEADER);',
        "EXPLAIN ANALYZE COPY (SELECT 1) TO 'it''s é.csv'",
        "PREPARE p AS COPY (SELECT 1) TO 'it''s é.csv'; EXECUTE p",
        "COPY (SELECT 1) TO $$it's é.csv$$",
        "EXPORT DATABASE '.'",
    ],
)
def test_a_query_replaces_no_file_unasked(trace, tmp_path, sql):
    with pytest.raises(RolltapeError, match="--force"):
        list(stream(list_trace(trace), sql))
    assert (tmp_path / "it's é.csv").read_text() == "id\nr1\n"


def test_a_query_reads_files_writes_new_ones_and_replaces_with_force_all_but_a_trace(trace, tmp_path):
    listing = list_trace(trace)
    list(stream(listing, "CREATE TABLE t (id TEXT); COPY t FROM 'it''s é.csv' (HEADER); COPY t TO 'new.csv'"))
    assert (tmp_path / "new.csv").read_text() == "id\nr1\n"
    list(stream(listing, "COPY (SELECT 1 AS copy) TO 'new.csv'", force=True))
    assert (tmp_path / "new.csv").read_text() == "copy\n1\n"
    with pytest.raises(RolltapeError, match="a part of the trace"):
        list(stream(listing, "COPY (SELECT 1) TO 'trace/manifest.json'", force=True))
