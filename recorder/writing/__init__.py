"""Takes steps from the engine to the disk: a queue, its thread, and a writer in a process of its own."""
