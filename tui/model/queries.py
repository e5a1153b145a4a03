"""SQL over the session's views, which a job's lane can interrupt."""

import re
from typing import TYPE_CHECKING

import pyarrow as pa

from rolltape.analysis.sql.settings import INCIDENTAL
from rolltape.traces.errors import RolltapeError
from rolltape.tui.model.session import Session
from rolltape.tui.model.tasks import Job

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation

_UNSET = "('null', '{}', '[]', '')"
# `differs` is NULL where only one side states the setting. What differs between any two runs is no suspect.
SETTINGS = f"""
SELECT if(suspect, '≠', '') AS mark, name, baseline, candidate, suspect, if(suspect, '', 'muted') AS role
FROM (SELECT *, differs AND NOT regexp_matches(name, '{INCIDENTAL}') AS suspect FROM settings)
ORDER BY suspect IS NOT TRUE, differs IS NULL, baseline IN {_UNSET} AND candidate IN {_UNSET}, contains(name, '.'), name
"""


def fetch(
    session: Session, query: str, job: Job | None = None, most: int | None = None, reach_files: bool = False
) -> pa.Table:
    # Not at the top: the first screen is drawn without waiting for DuckDB to load.
    import duckdb

    from rolltape.analysis.sql.views import connect
    from rolltape.analysis.sql.writes import check_writes

    job = job or Job()
    if reach_files:
        check_writes(query, False, "run it with rolltape sql --force")
    with connect(session.listing, reach_files) as connection:
        job.interrupt = connection.interrupt
        try:
            result = connection.sql(query)
            if result is None:
                return pa.table({})
            return pa.table(_plain(result if most is None else result.limit(most)))
        except (duckdb.Error, OSError) as error:
            raise RolltapeError(str(error)) from error
        finally:
            job.interrupt = lambda: None


def _plain(result: "DuckDBPyRelation") -> "DuckDBPyRelation":
    """Python's dates and times cannot hold all of DuckDB's, so a result that has any is written out as text."""
    timed = any(re.search("DATE|TIME|INTERVAL", str(kind)) for kind in result.types)
    return result.project("COLUMNS(*)::VARCHAR") if timed else result
