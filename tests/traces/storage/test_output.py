"""Two commands with one output, and commands that are killed."""

import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from rolltape.traces.storage.output import check_output, new_file, new_trace, replacing
from tests.support import make_rollout, write_trace

WRITING = """
import pathlib, sys
from rolltape.traces.storage import output
with getattr(output, sys.argv[1])(pathlib.Path(sys.argv[2]), True):
    print(flush=True)
    sys.stdin.read()
"""


@contextmanager
def writing(kind, path):
    command = [sys.executable, "-c", WRITING, kind.__name__, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


def names(folder):
    return sorted(entry.name for entry in folder.iterdir())


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("kind", [new_trace, new_file])
def test_the_second_of_two_commands_is_refused(tmp_path, kind, force):
    with (
        kind(tmp_path / "out", force),
        pytest.raises(RolltapeError, match="another command is writing"),
        kind(tmp_path / "out", force),
    ):
        pass
    assert names(tmp_path) == ["out"]


def test_an_import_does_not_replace_a_recording_that_is_running(tmp_path):
    with replacing(tmp_path, lambda: True):
        write_trace(tmp_path, [make_rollout(0)])
        with pytest.raises(RolltapeError, match="another command is writing"), new_trace(tmp_path, force=True):
            pass
    assert Trace(tmp_path).rollout_count == 1


def test_what_appears_at_the_output_meanwhile_is_kept(tmp_path):
    with pytest.raises(RolltapeError, match="--force"), new_trace(tmp_path / "trace"):
        write_trace(tmp_path / "trace", [make_rollout(0)])
    with pytest.raises(RolltapeError, match="--force"), new_file(tmp_path / "file", False):
        (tmp_path / "file").write_text("mine")
    assert (Trace(tmp_path / "trace").rollout_count, (tmp_path / "file").read_text()) == (1, "mine")


@pytest.mark.parametrize("part", ["manifest.json", "writer-0000/writer.json", "writer-0001", "../link"])
def test_a_file_never_replaces_a_part_of_a_trace(tmp_path, part):
    write_trace(tmp_path / "trace", [make_rollout(0)])
    (tmp_path / "link").symlink_to(tmp_path / "trace" / "manifest.json")
    with pytest.raises(RolltapeError, match="a part of the trace"), new_file(tmp_path / "trace" / part, True):
        pass
    assert Trace(tmp_path / "trace").rollout_count == 1


@pytest.mark.parametrize("kind", [new_trace, new_file])
def test_a_terminated_command_leaves_nothing(tmp_path, kind):
    with writing(kind, tmp_path / "out") as process:
        process.terminate()
        assert process.wait() == -signal.SIGTERM
    assert names(tmp_path) == []


def test_the_draft_of_a_killed_import_is_named_and_goes_with_the_next(tmp_path):
    with writing(new_trace, tmp_path / "out") as process:
        process.kill()
    assert names(tmp_path) == ["out"]
    with pytest.raises(RolltapeError, match="an import into it is running, or was killed"):
        Trace(tmp_path / "out")
    with new_trace(tmp_path / "out"):
        pass
    assert names(tmp_path / "out") == ["manifest.json"]


def test_the_draft_of_a_killed_export_goes_with_the_next_but_a_live_one_stays(tmp_path):
    with writing(new_file, tmp_path / "killed") as process:
        process.kill()
    with new_file(tmp_path / "first", False), new_file(tmp_path / "second", False):
        pass
    assert names(tmp_path) == ["first", "second"]


@pytest.mark.parametrize("moves", range(7))
def test_a_kill_between_any_two_moves_leaves_the_old_trace_or_the_new(tmp_path, monkeypatch, moves):
    """A copy of the folder stands for what a kill at that moment would leave."""
    trace, left, move, done = tmp_path / "trace", tmp_path / "left", shutil.move, []

    def copy_and_move(*paths):
        if len(done) == moves:
            shutil.copytree(trace, left)
        done.append(move(*paths))

    for number in (0, 1):
        write_trace(trace, [make_rollout(number)])
    with monkeypatch.context() as patch, new_trace(trace, force=True) as draft:
        patch.setattr(shutil, "move", copy_and_move)
        for number in (2, 3, 4):
            write_trace(draft, [make_rollout(number)])
    with pytest.raises(RolltapeError, match="already holds a trace"):
        check_output(left, force=False)
    assert [rollout.id for rollout in Trace(left).rollouts()] == ["r0", "r1"]
    assert names(left) == ["manifest.json", "writer-0000", "writer-0001"]
