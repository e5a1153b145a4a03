"""Tells rounding from faults: the noise model, first divergences, the tests, and the verdict."""
