"""Pairs two traces by rollout id, in bounded memory, and lines their tokens up."""
