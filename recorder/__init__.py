"""The vLLM plugin that records an engine into a trace."""
