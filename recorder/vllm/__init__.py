"""Hooks the scheduler of a vLLM engine, and turns what it does into rollouts, steps and events."""
