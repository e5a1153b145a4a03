"""Runs a command with recording on, and follows it to wherever it starts an engine."""
