"""Turns dumps into traces. Each format is one module; dumps.py lists them."""
