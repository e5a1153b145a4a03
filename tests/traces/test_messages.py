"""What the commands print, and how they end."""

import os
import subprocess
import sys

import pytest

from rolltape.traces.engine import Engine
from rolltape.traces.reader import Trace
from rolltape.traces.storage.manifest import update_manifest
from rolltape.traces.writer import TraceWriter
from tests.support import cli, cli_json, make_rollout, write_trace

MANY_LINES = ["sql", "trace", "-q", "FROM range(100000)"]


@pytest.fixture
def folder(tmp_path):
    write_trace(tmp_path / "trace", [make_rollout(0)])
    return tmp_path


def ended(arguments, folder, **streams):
    command = [sys.executable, "-m", "rolltape", *arguments]
    return subprocess.run(command, cwd=folder, text=True, **{"stderr": subprocess.PIPE} | streams)


@pytest.mark.parametrize("arguments", [["diff", "trace", "trace", "--json"], MANY_LINES, ["--help"]], ids=" ".join)
def test_a_closed_pipe_ends_a_command_quietly_and_never_as_diverged(folder, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    done = ended(arguments, folder, stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")


def test_output_that_cannot_be_written_is_an_error(folder):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        done = ended(["info", "trace"], folder, stdout=full)
        assert (done.returncode, "No space left" in done.stderr) == (2, True)
        assert ended(["info", "nothing"], folder, stderr=full).returncode == 2


def test_a_line_break_from_a_trace_starts_no_line(tmp_path):
    forged = "x\nparity\u2028parity"
    with TraceWriter(tmp_path, Engine(name=forged, model=forged, config={"recorder.effects": [forged]})) as writer:
        writer.add(make_rollout(0, finish_reason=forged, unreplayable=forged))
        writer.write_dropped({forged: 1})
    update_manifest(tmp_path, replay={"source": forged, "conditions": [forged], "not_reproduced": {forged: 1}})
    done = cli("info", tmp_path)
    assert "x␊parity" in done.stdout
    assert not [line for line in (done.stdout + done.stderr).splitlines() if line.strip().startswith("parity")]
    assert "\nparity" not in cli("info", forged, code=2).stderr


def test_info_alone_tells_how_a_trace_was_recorded_and_replayed(tmp_path):
    for number, effects in enumerate([["Speculation was off.", 3], ["Speculation was off.", "It was slower."], "no"]):
        write_trace(tmp_path, [make_rollout(number)], config={"recorder.effects": effects})
    update_manifest(tmp_path, replay={"mode": "forced", "conditions": ["In float32.", {}, "On checkpoint 2."]})
    lines = [" ".join(line.split()) for line in cli("info", tmp_path).stdout.splitlines()]
    assert [line for line in lines if line.startswith(("recording", "replayed with"))] == [
        "recording Speculation was off.",
        "recording It was slower.",
        "replayed with In float32.",
        "replayed with On checkpoint 2.",
    ]
    summary = cli_json("info", tmp_path)
    assert summary["recording"] == ["Speculation was off.", "It was slower."]
    assert summary["replayed_with"] == ["In float32.", "On checkpoint 2."]
    assert Trace(tmp_path).warnings() == []


def test_each_warning_appears_once_and_says_what_to_do(folder):
    update_manifest(folder / "trace", replay={"complete": False})
    [warning] = cli("diff", "trace", "trace", cwd=folder).stderr.splitlines()
    assert "repeat its command to resume it" in warning


def test_a_trainers_log_is_not_called_a_replay(folder):
    write_trace(folder / "trace", [make_rollout(1)])
    write_trace(folder / "trace" / "trainer", [make_rollout(1)], name="trainer")
    update_manifest(folder / "trace" / "trainer", replay={"mode": "trainer", "source": "trace", "subset": True})
    said = cli("diff", "trace", "trace/trainer", cwd=folder).stdout
    assert "subset" in said
    assert "replay" not in said + cli("info", "trace/trainer", cwd=folder).stdout
