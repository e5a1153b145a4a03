"""Lines that are read together give what they give one by one."""

import json
import random

import pytest

from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers.formats.plain import Plain
from tests.traces.fuzz import with_odd_value
from tests.traces.importers.dumps import PLAIN, import_lines

BARE = {name: value for name, value in PLAIN.items() if name != "id"}
ORDINARY = BARE | {
    "top_logprobs": [[[3, -0.5], [8, -0.25]], [[4, -1], [9, -2e0]]],
    "ranks": [2, 1],
    "entropies": [0.5, 1],
    "versions": [0, 1],
    "version_starts": [0, 1],
    "weight_version": 0,
    "sampling": {"temperature": 1, "seed": 1, "stop": ["x"], "api_key": "hunter2hunter2"},
    "id": "a",
    "group": 7,
    "request_id": "http://me:hunter2@host/",
    "reward": 1,
    "time": 1.5,
    "cached_tokens": 1,
    "finish_reason": "stop",
    "model": None,
}


def outcome(folder, lines):
    said = []
    try:
        trace = import_lines(folder, *lines, sampling={"temperature": 0.5, "seed": 9}, say=said.append)
    except RolltapeError as error:
        return str(error)
    return repr([trace.table().to_pylist(), [source.engine for source in trace.sources], sorted(said)])


def test_ordinary_lines_are_read_together():
    lines = [json.dumps(line).encode() + b"\r\n" for line in (ORDINARY, BARE | {"weight_version": 3})]
    assert Plain().read_together(lines).batch["versions"].to_pylist() == [[0, 1], [3]]


@pytest.mark.parametrize("seed", range(3))
def test_together_or_one_by_one(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    chance = random.Random(seed)
    for line in [ORDINARY, *(with_odd_value(chance, ORDINARY) for _ in range(40))]:
        lines = [BARE, line, BARE | {"weight_version": 3}]
        together = outcome(tmp_path, lines)
        with monkeypatch.context() as patched:
            patched.setattr(Plain, "read_together", lambda *_: None)
            assert together == outcome(tmp_path, lines), line
