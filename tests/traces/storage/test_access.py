import os
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from rolltape.replayer.driver import output as replay_output
from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from rolltape.traces.format.journal import Steps
from rolltape.traces.reader import Trace
from rolltape.traces.recovery import seal
from rolltape.traces.storage import access
from rolltape.traces.storage.output import check_output, new_file, new_trace
from rolltape.traces.writer import LiveWriter
from tests.support import make_rollout, write_trace

IS_ROOT = os.geteuid() == 0
STRANGER = 54321
GROUP = STRANGER if IS_ROOT else os.getegid()


def found_in(trace):
    stats = [path.stat() for path in (trace, *trace.rglob("*"))]
    return {(found.st_uid, found.st_gid, stat.S_IMODE(found.st_mode)) for found in stats}


def add_to(trace):
    """As machines do that have none of the first one's variables."""
    LiveWriter(trace, Engine()).append(Steps([], [], []))
    write_trace(trace / "trainer", [make_rollout(0)])


def test_a_trace_is_private_in_a_folder_that_is_not(tmp_path):
    tmp_path.chmod(0o2775)
    (tmp_path / "manifest.json").write_text("{}")
    write_trace(tmp_path / "trace", [make_rollout(0)])
    add_to(tmp_path / "trace")
    assert {mode & 0o077 for *_, mode in found_in(tmp_path / "trace")} == {0}


def test_a_group_may_read_all_that_is_written_then_and_later(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("ROLLTAPE_GROUP", str(GROUP))
        with new_trace(tmp_path / "trace") as draft, new_file(tmp_path / "file", False):
            write_trace(draft, [make_rollout(0)])
        open(tmp_path / "job.json", "w", opener=access.private).close()
    add_to(tmp_path / "trace")
    shared = {(os.geteuid(), GROUP, 0o640), (os.geteuid(), GROUP, 0o750)}
    assert found_in(tmp_path / "trace") | found_in(tmp_path / "file") == shared
    seal(tmp_path / "trace")
    assert found_in(tmp_path / "trace") == shared
    assert (tmp_path / "job.json").stat().st_mode & 0o077 == 0


def test_a_shared_replay_holds_no_private_file(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLTAPE_GROUP", str(GROUP))
    with replay_output.opened(tmp_path / "out", {"signature": "s", "complete": False}, force=False):
        write_trace(tmp_path / "out", [make_rollout(0)])
    assert found_in(tmp_path / "out") == {(os.geteuid(), GROUP, 0o640), (os.geteuid(), GROUP, 0o750)}


def test_an_unknown_group_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLTAPE_GROUP", "no such team")
    with pytest.raises(RolltapeError, match="no such group"), new_trace(tmp_path / "trace"):
        pass
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("mode", "is_given"), [(0o755, True), (0o1777, False)])
def test_root_writes_for_the_user_whose_folder_it_is(tmp_path, monkeypatch, mode, is_given):
    """Run by a user, this can only show whom root would write for."""
    user = (STRANGER, STRANGER) if IS_ROOT else (os.geteuid(), os.getegid())
    os.chown(tmp_path, *user)
    tmp_path.chmod(mode)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert access.access_for_new(tmp_path) == (access.Access(*user) if is_given else access.Access())
    write_trace(tmp_path / "runs" / "trace", [make_rollout(0)])
    add_to(tmp_path / "runs" / "trace")
    owner = user if is_given else (os.getuid(), os.getgid())
    assert found_in(tmp_path / "runs" / "trace") == {(*owner, 0o600), (*owner, 0o700)}


@contextmanager
def shut_out_of(path):
    mode = path.stat().st_mode
    path.chmod(0)
    os.seteuid(STRANGER if IS_ROOT else os.geteuid())
    try:
        yield
    finally:
        os.seteuid(os.getuid())
        path.chmod(mode)


@pytest.mark.parametrize("part", [".", "manifest.json", "writer-0000", "writer-0000/rollouts-000000.arrows.zst"])
def test_a_closed_trace_is_called_closed(part):
    # Only its owner can enter pytest's own folder.
    with tempfile.TemporaryDirectory() as folder:
        write_trace(trace := Path(folder), [make_rollout(0)])
        for path in (trace, *trace.rglob("*")):
            path.chmod(0o755)
        uses = [Trace] if "writer" in part else [Trace, lambda path: check_output(path, True)]
        for use in uses:
            with shut_out_of(trace / part), pytest.raises(RolltapeError) as raised:
                use(trace)
            assert f"no permission to read {trace / part}, which belongs to" in str(raised.value)
            assert "ROLLTAPE_GROUP" in str(raised.value)
