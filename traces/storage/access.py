"""Who may read what rolltape writes: its owner, and the group that ROLLTAPE_GROUP names.

That is settled when a trace is begun. Whatever is added later takes after the manifest, so writers on other
machines, which may not have the variable, agree with it.
"""

import grp
import os
import pwd
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rolltape.traces.errors import RolltapeError
from rolltape.traces.storage.layout import MANIFEST_FILE, REPORTS_FOLDER, SEALING_FOLDER, is_writer

_AS_IT_IS = -1
_PRIVATE = 0o600


@dataclass(frozen=True)
class Access:
    owner: int = _AS_IT_IS
    group: int = _AS_IT_IS
    mode: int = _PRIVATE  # of a file; whoever may read those may enter the folders

    def open(self, path: str | Path, flags: int) -> int:
        """As `os.open`. A file that is already there stays as it is."""
        if self != Access() and flags & os.O_CREAT:
            with suppress(FileExistsError):
                descriptor = os.open(path, flags | os.O_EXCL, _PRIVATE)
                self._grant(descriptor, self.mode)
                return descriptor
        return os.open(path, flags, _PRIVATE)

    def grant_folder(self, folder: Path) -> None:
        if self != Access():
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            self._grant(descriptor, stat.S_IMODE(os.fstat(descriptor).st_mode) | self.mode | (self.mode & 0o444) >> 2)
            os.close(descriptor)

    def _grant(self, descriptor: int, mode: int) -> None:
        # Some mounts fix owners and modes themselves. If the group cannot be set, no other group is let in.
        with suppress(OSError):
            os.fchown(descriptor, self.owner, self.group)
            os.fchmod(descriptor, mode)


def access_for_new(folder: Path) -> Access:
    """For a trace or a file that is begun in `folder`."""
    owner, group = _user_behind_root(folder)
    if name := os.environ.get("ROLLTAPE_GROUP"):
        return Access(owner, _group_id(name), _PRIVATE | stat.S_IRGRP)
    return Access(owner, group)


def access_within(folder: Path) -> Access:
    """For what is added to a trace, or to one of its folders. Anywhere else it is private."""
    is_ours = is_writer(folder.name) or folder.name in (REPORTS_FOLDER, SEALING_FOLDER)
    try:
        model = (folder if is_ours else folder / MANIFEST_FILE).stat()
    except OSError:
        return Access()
    mode = _PRIVATE | model.st_mode & 0o066
    if os.geteuid() == 0 and model.st_uid != 0:
        return Access(model.st_uid, model.st_gid, mode)
    return Access(group=model.st_gid if mode & stat.S_IRWXG else _AS_IT_IS, mode=mode)


def private(path: str, flags: int) -> int:
    """An `opener` for files that only their owner may read, unless they are part of a trace that is shared."""
    return access_within(Path(path).parent).open(path, flags)


def make_folder(folder: Path) -> None:
    """Inside a trace. Raises FileExistsError as `mkdir` does."""
    folder.mkdir(mode=0o700)
    access_within(folder.parent).grant_folder(folder)


def closed_to_us(path: Path) -> RolltapeError:
    """Names the file or folder that keeps this user from reading `path`, and who can open it."""
    path = path.absolute()
    barrier = next(place for place in (path, *path.parents) if os.path.lexists(place))
    found = barrier.lstat()
    owner = str(found.st_uid)
    with suppress(KeyError):
        owner = pwd.getpwuid(found.st_uid).pw_name
    return RolltapeError(
        f"no permission to read {barrier}, which belongs to {owner} and has mode {stat.S_IMODE(found.st_mode):04o}. "
        "Its owner can share a trace with `chgrp -R GROUP TRACE && chmod -R g+rX TRACE`, "
        "or by setting ROLLTAPE_GROUP=GROUP before writing it."
    )


def _user_behind_root(folder: Path) -> tuple[int, int]:
    """Root that writes into a user's folder, as a container does on a mounted one, writes for that user."""
    if os.geteuid() == 0:
        for place in (folder := folder.resolve(), *folder.parents):
            found = place.stat()
            if found.st_mode & stat.S_IWOTH:
                break
            if found.st_uid != 0:
                return found.st_uid, found.st_gid
    return _AS_IT_IS, _AS_IT_IS


def _group_id(name: str) -> int:
    try:
        group = int(name) if name.isdecimal() and len(name) < 10 else grp.getgrnam(name).gr_gid
    except KeyError:
        raise RolltapeError(
            f"ROLLTAPE_GROUP is {name!r}, and this machine has no such group. Give its name or its number."
        ) from None
    if os.geteuid() != 0 and group not in (os.getegid(), *os.getgroups()):
        raise RolltapeError(f"ROLLTAPE_GROUP is {name!r}, and you are not in that group. `id` lists yours.")
    return group
