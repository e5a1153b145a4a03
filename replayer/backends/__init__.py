"""What runs in an engine's environment, which has neither uv nor the driver's other dependencies.

A back end is a package with a function `run(job, reporter)`. It checks its settings before it starts an engine, replays
`job.rollouts()` under their own ids, and writes them to `job.output` as one more writer.
"""
