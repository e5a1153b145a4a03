"""The part of quick_start.py that must come before the imports, and that serves the reference too."""

import gc

# Importing torch and vLLM makes a million objects that stay, and by default they are walked again and again.
gc.set_threshold(50_000, 20, 100)
