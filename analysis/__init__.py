"""Compares two traces: pairing, noise floor, first divergence, metrics and DuckDB views."""
