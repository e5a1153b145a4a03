"""Turns dumps into traces: files -> records -> a format in formats/ -> the destination. dumps.py runs those steps."""
