"""Replays a trace on another engine: the driver plans jobs, and a back end runs each in an engine's environment."""
