"""The names of the files and folders in a trace."""

import re

MANIFEST_FILE = "manifest.json"
# The engine name of a trainer's trace, and its folder inside the engine's trace.
TRAINER = "trainer"

WRITER_PREFIX = "writer-"
WRITER_FILE = "writer.json"
DROPPED_FILE = "dropped.json"
EVENTS_FILE = "events.arrows.zst"
JOURNAL_FILE = "journal.zst"
FORMAT_1_JOURNAL_FILE = "journal.arrows.zst"
JOURNAL_FILES = (JOURNAL_FILE, FORMAT_1_JOURNAL_FILE)

# Scratch space of an unfinished replay.
REPORTS_FOLDER = ".reports"
SEALING_FOLDER = ".sealing"
# An import that is under way, and the start of the name of anything else that is not yet, or no longer, in place.
DRAFT_FOLDER = ".draft"
DRAFT_PREFIX = ".draft-"


def segment_name(number: int) -> str:
    return f"rollouts-{number:06d}.arrows.zst"


def writer_name(number: int) -> str:
    return f"{WRITER_PREFIX}{number:04d}"


def is_segment(name: str) -> bool:
    return bool(re.fullmatch(r"rollouts-[0-9]{6,}\.arrows\.zst", name))


def is_writer(name: str) -> bool:
    return bool(re.fullmatch(rf"{WRITER_PREFIX}[0-9]{{4,}}", name))
