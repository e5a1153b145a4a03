"""A real migration, from vLLM 0.8.5 to 0.18.1, that goes wrong and is put right."""
