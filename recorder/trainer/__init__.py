"""The trainer's side of a recording: its logprobs for the tokens that the engine sampled."""
