"""Reads weights and kernels inside the workers of an engine. `rpc` sends the other modules there as code."""
