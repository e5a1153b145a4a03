"""Replays a job on the vLLM in this environment."""

from rolltape.replayer.job import Job
from rolltape.replayer.reports import Reporter


def run(job: Job, reporter: Reporter) -> None:
    # Imported here because workers import this package too, for the small parts that they run.
    from rolltape.replayer.backends.vllm.decoding import Decoder
    from rolltape.replayer.backends.vllm.engine import start_engine
    from rolltape.replayer.backends.vllm.loop import Timeline
    from rolltape.replayer.backends.vllm.scoring import Scorer

    timeline = Timeline(job)
    engine = start_engine(job, timeline.versions, reporter)
    (Scorer if job.mode == "score" else Decoder)(job, timeline, engine, reporter).run()
