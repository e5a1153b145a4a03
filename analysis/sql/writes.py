"""Keeps a query's COPY or EXPORT from replacing a file unasked, which DuckDB would do."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import duckdb

from rolltape.traces.errors import RolltapeError
from rolltape.traces.storage.output import trace_holding

# What may stand before the word that says what a statement does.
_WRITES = re.compile(r"(explain (analy[sz]e |\( .*? \) )?|prepare \S+ as )*(?P<verb>copy|export) ")
_TARGET = re.compile(r"'(?:[^']|'')*'|\"(?:[^\"]|\"\")*\"")


def check_writes(sql: str, force: bool, remedy: str) -> None:
    """Not a sandbox: it guards against a slip by the user, whose query it is."""
    for target in _targets(sql):
        if target is None:
            if not force:
                raise RolltapeError(f"cannot tell which file this query writes. Give its name in quotes, or {remedy}.")
        elif trace := trace_holding(target):
            raise RolltapeError(f"this query would overwrite a part of the trace {trace}. Choose another path.")
        elif not force and (target.is_file() or (target.is_dir() and any(target.iterdir()))):
            raise RolltapeError(f"{target} exists. Choose another path, or {remedy}.")


def _targets(sql: str) -> Iterator[Path | None]:
    """None where the name is not plain to see."""
    for tokens in _statements(sql):
        words = [re.split(r"\s|--|/\*", token, maxsplit=1)[0].lower() for token in tokens]
        if not (writing := _WRITES.match(" ".join([*words, ""]))):
            continue
        depth, after = 0, None
        for place, word in enumerate(words):
            depth += (word == "(") - (word == ")")
            if depth == 0 and (word == "to" or (writing["verb"], word) == ("export", "database")):
                after = place + 1
        # COPY ... FROM writes no file.
        if after is not None and after < len(tokens) and words[:2] != ["copy", "from"]:
            named = _TARGET.match(tokens[after])
            quote = tokens[after][0]
            yield Path(named[0][1:-1].replace(quote * 2, quote)).expanduser() if named else None


def _statements(sql: str) -> Iterator[list[str]]:
    """Each as DuckDB's tokens. A token's text runs on to the next, with any space and comment."""
    # In ASCII, so that it does not matter whether DuckDB counts bytes or characters.
    plain = re.sub(r"[^\0-\x7f]", lambda other: " " if other[0].isspace() else "x", sql)
    starts = [start for start, kind in duckdb.tokenize(plain) if kind != duckdb.token_type.comment]
    tokens: list[str] = []
    for start, stop in pairwise([*starts, len(sql)]):
        if (token := sql[start:stop]).startswith(";"):
            yield tokens
            tokens = []
        else:
            tokens.append(token)
    yield tokens
