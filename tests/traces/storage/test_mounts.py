"""File systems that lack something. None can be mounted in a test, so the calls are made to fail as they do there."""

import errno
import fcntl
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rolltape.replayer.driver import output as replay_output
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace, _Folder
from rolltape.traces.storage import locks, manifest
from rolltape.traces.storage.locks import exclusively, locked
from rolltape.traces.storage.output import new_file, new_trace
from tests.support import make_rollout, write_trace


class TakenError(Exception):
    pass


def refuse():
    raise TakenError


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def flock_only_for_beacons(descriptor, kind, flock=fcntl.flock):
    inode = os.fstat(descriptor if isinstance(descriptor, int) else descriptor.fileno()).st_ino
    with os.scandir(tempfile.gettempdir()) as local:
        is_local = any(entry.inode() == inode for entry in local)
    return flock(descriptor, kind) if is_local else failing(errno.ENOSYS)()


@pytest.fixture
def lustre(tmp_path, monkeypatch):
    """A folder without flock, beside a temporary folder that has it."""
    for name in ("lustre", "local"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "local"))
    monkeypatch.setattr(fcntl, "flock", flock_only_for_beacons)
    return tmp_path / "lustre"


@pytest.fixture(params=["disk", "lustre"])
def folder(request, tmp_path):
    return request.getfixturevalue("lustre") if request.param == "lustre" else tmp_path


def test_one_holds_a_lock_at_a_time_and_nothing_is_left(folder):
    total = [0]

    def add(_):
        with exclusively(folder / "lock"):
            before = total[0]
            time.sleep(0.001)
            total[0] = before + 1

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add, range(30)))
    assert (total, list(folder.iterdir())) == ([30], [])


def test_a_shared_lock_keeps_out_only_an_exclusive_one(folder):
    lock = folder / "lock"
    with locked(lock, shared=True), locked(lock, refuse, shared=True), pytest.raises(TakenError), locked(lock, refuse):
        pass
    with locked(lock, refuse), pytest.raises(TakenError), locked(lock, refuse, shared=True):
        pass


def test_a_lease_ends_with_the_last_process_that_inherited_it(lustre, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr(locks, "_remove", lambda lease: None)
        with locked(lustre / "lock") as descriptor:
            child = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, pass_fds=[descriptor])
    with child, pytest.raises(TakenError):
        try:
            locked(lustre / "lock", refuse).__enter__()
        finally:
            child.kill()
    with exclusively(lustre / "lock", refuse):
        pass
    assert [path.name for path in lustre.parent.glob("*/*")] == []


def test_a_lease_from_another_machine_holds_until_it_is_no_longer_renewed(lustre):
    (lease := lustre / "lock~exclusive~elsewhere").touch()
    with pytest.raises(TakenError), locked(lustre / "lock", refuse):
        pass
    os.utime(lease, (0, time.time() - locks.LEASE_SECONDS - 1))
    with locked(lustre / "lock", refuse):
        assert not lease.exists()


def test_a_held_lease_is_renewed(lustre, monkeypatch):
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.01)
    with locked(lustre / "lock"):
        [lease] = lustre.glob("lock~*")
        os.utime(lease, (0, 0))
        deadline = time.monotonic() + 60
        while not lease.stat().st_mtime:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_a_replay_is_written_without_flock_or_hard_links(lustre, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    with replay_output.opened(lustre / "out", {"signature": "s", "complete": False}, force=False):
        with locked(lustre / "out" / replay_output.WRITING_LOCK, shared=True):
            write_trace(lustre / "out", [make_rollout(0)])
        assert replay_output.settle(lustre / "out") == {"r0"}
    assert Trace(lustre / "out").rollout_count == 1


@pytest.mark.parametrize("kind", [new_trace, new_file])
def test_a_mount_without_rename_is_refused_at_the_start(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(os, "replace", failing(errno.ENOSYS))
    with pytest.raises(RolltapeError, match=r"cannot rename a file.*copy the result"), kind(tmp_path / "out", False):
        raise AssertionError("the work began")
    assert list(tmp_path.iterdir()) == []


def test_a_manifest_that_another_machine_replaces_is_read_again(tmp_path, monkeypatch):
    def stale_at_first(read):
        def flaky(*arguments):
            calls.append(arguments)
            return failing(errno.ESTALE)() if len(calls) == 1 else read(*arguments)

        calls = []
        return flaky

    write_trace(tmp_path, [make_rollout(0)])
    monkeypatch.setattr(_Folder, "open", stale_at_first(_Folder.open))
    monkeypatch.setattr(Path, "read_bytes", stale_at_first(Path.read_bytes))
    assert write_trace(tmp_path, [make_rollout(1)]).rollout_count == 2


def test_only_the_first_rank_replaces_the_manifest(tmp_path, monkeypatch):
    manifest.create_trace(tmp_path)
    manifest.update_manifest(tmp_path, replay={"mode": "trainer"})
    monkeypatch.setattr(os, "replace", failing(errno.EIO))
    manifest.update_manifest(tmp_path, replay={"mode": "trainer"})
    assert Trace(tmp_path).replay == {"mode": "trainer"}
