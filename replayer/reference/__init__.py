"""The trainer's view: transformers, and a full-vocabulary log-softmax after temperature."""

from rolltape.replayer.job import Job, Reporter
from rolltape.replayer.reference.settings import settings_of


def run(job: Job, reporter: Reporter) -> None:
    settings = settings_of(job, reporter)
    # Only now: torch takes seconds to import, and the rest of this package is also used where there is none.
    from rolltape.replayer.reference.replay import replay

    replay(job, settings, reporter)
