"""Asks the reference what each side does: rescore a few tokens, fit hypotheses, and explain by those not shared."""
