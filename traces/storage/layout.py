"""The trainer's side of a recording: its logprobs for the tokens that the engine sampled."""

# The engine name of a trainer's trace, and its directory inside the engine's trace.
TRAINER = "trainer"


WRITER_PREFIX = "writer-"


# Scratch space of an unfinished replay.
REPORTS_FOLDER = ".reports"
