"""Engine environments, and replay of a trace on another engine."""
