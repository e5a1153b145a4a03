"""Plants each cause in real model output, and counts how often diagnose names it."""
