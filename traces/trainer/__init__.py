"""The trainer's side of a recording: its logprobs for the tokens that the engine sampled."""

# The engine name of a trainer's trace, and its directory inside the engine's trace.
TRAINER = "trainer"
