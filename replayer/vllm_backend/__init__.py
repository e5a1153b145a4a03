"""Replays a job on the vLLM in this environment."""

from rolltape.replayer.job import Job, Reporter


def run(job: Job, reporter: Reporter) -> None:
    # Imported here because workers import this package too, for the small parts that they run.
    from rolltape.replayer.vllm_backend.decoding import Decoder
    from rolltape.replayer.vllm_backend.engine import start_engine
    from rolltape.replayer.vllm_backend.scoring import Scorer
    from rolltape.replayer.vllm_backend.timeline import Timeline

    timeline = Timeline(job)
    engine = start_engine(job, timeline, reporter)
    (Scorer if job.mode == "score" else Decoder)(job, timeline, engine, reporter).run()
