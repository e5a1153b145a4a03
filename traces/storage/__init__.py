"""A trace as a folder: its names, its manifest, who may read it, locks, and putting an output in place."""
