"""Runs one job inside an engine environment: python -m rolltape.replayer.worker JOB_FILE REPORT_FILE."""

import sys
from importlib import import_module
from pathlib import Path

from rolltape.replayer.job import Job, load
from rolltape.replayer.reports import Message, Reporter
from rolltape.traces.errors import RolltapeError


def main(job_file: Path, report_file: Path) -> int:
    job, reporter = load(Job, job_file), Reporter(report_file)
    try:
        import_module(f"rolltape.replayer.backends.{job.backend}").run(job, reporter)
    except RolltapeError as error:
        reporter.send(Message("fatal", str(error)))
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
