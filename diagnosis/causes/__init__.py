"""One file for each cause. A file defines `CHECK`, and is found by being here."""
