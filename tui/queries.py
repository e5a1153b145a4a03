"""SQL over the session's views, which a job's lane can interrupt."""

import pyarrow as pa

from rolltape.traces.errors import RolltapeError
from rolltape.tui.lane import Job
from rolltape.tui.session import Session

# `differs` is NULL where only one side states the setting.
SETTINGS = """
SELECT if(differs, '≠', '') AS mark, name, baseline, candidate, differs, if(differs, 'lower', '') AS role
FROM settings ORDER BY differs IS NOT TRUE, differs IS NULL, contains(name, '.'), name
"""


def fetch(session: Session, query: str, job: Job | None = None, most: int | None = None) -> pa.Table:
    # Not at the top: the first screen is drawn without waiting for DuckDB to load.
    import duckdb

    from rolltape.analysis.views import connect

    job = job or Job()
    with connect(session.listing) as connection:
        job.interrupt = connection.interrupt
        try:
            result = connection.sql(query)
            return pa.table({} if result is None else result if most is None else result.limit(most))
        except (duckdb.Error, OSError) as error:
            raise RolltapeError(str(error)) from error
        finally:
            job.interrupt = lambda: None
