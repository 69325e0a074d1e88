"""A pool's private folder, which its jobs see too: keys, scripts, status files and logs."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import BinaryIO, ClassVar, TypeVar

from jobqueue_core.errors import JobqueueError, may_pass
from jobqueue_core.host import transport
from jobqueue_core.logs import as_text
from jobqueue_core.model import Command, Result

LOG_TAIL_BYTES = 2**17
LOGS_KEPT = timedelta(days=14)

WORKER_CONFIG = "dask.yaml"
PRELOAD = "jobqueue_preload.py"
WORKER_LAUNCHER = "jobqueue_launcher.py"

RESTRICT = Path(__file__).with_name("restrict.sh").read_text()
"""Shell code, so that it serves on a submit host too."""
_RESTRICT_TIMEOUT = 120

# Seconds between the attempts to read a file.
_PAUSES = (0.05, 0.2, 1, 2)
_Value = TypeVar("_Value")

_PROBE_BYTES = 2**14
_NAME = re.compile(r"jobqueue-[0-9a-f]{8}")
_STATUS_FILE = re.compile(
    r"([\w-]+)\.(start|warning|exit)\.(\d+)\.([\w.-]*)(?:\+(\d+)\+(\d+))?", re.A
)
_ORDER = ("start", "warning", "exit")


def state_home() -> Path:
    base = os.environ.get("XDG_STATE_HOME", "")
    return (Path(base) if os.path.isabs(base) else Path.home() / ".local/state") / "jobqueue"


def home_is_full() -> bool:
    """Or cannot be written for another reason. Only a write shows a quota."""
    try:
        state_home().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=state_home(), buffering=0) as file:
            file.write(bytes(_PROBE_BYTES))
            os.fsync(file.fileno())
    except OSError:
        return True
    return False


def write_private(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Write the whole file or nothing of it, readable by its owner alone."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def open_if_only_ours(path: Path) -> BinaryIO:
    """For a file that will be unpickled."""
    file = patiently(lambda: path.open("rb"))
    facts = os.fstat(file.fileno())
    if facts.st_uid != os.getuid() or facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        file.close()
        raise JobqueueError(
            f"{path} is not loaded, since another account could have written it. If you trust it, "
            "make it yours alone with chmod 600."
        )
    return file


def make_private_folder(path: Path, *, exist_ok: bool = False) -> None:
    """A folder that only this user can enter, or an `OSError`. New folders in it are so too."""
    path.mkdir(mode=0o700, exist_ok=exist_ok)
    argv = ["/bin/sh", "-c", f'cd "$1" || exit\n{RESTRICT}', "sh", str(path.absolute())]
    result = transport.run(Command(argv), _RESTRICT_TIMEOUT)
    if result.stdout != "private\n":
        with contextlib.suppress(OSError):
            path.rmdir()
        raise not_private(str(path), result)


def not_private(place: str, restricting: Result) -> OSError:
    return PermissionError(
        f"{place} cannot be closed to other accounts: {as_text(restricting.stderr.strip())}. "
        "Choose a place on another file system"
    )


def remove_tree(path: Path) -> bool:
    """Remove all that can be, and say whether it is known to be gone."""
    shutil.rmtree(path, ignore_errors=True)
    return is_gone(path)


def patiently(read: Callable[[], _Value]) -> _Value:
    """Ask again for a few seconds, if the error may pass."""
    for pause in _PAUSES:
        try:
            return read()
        except OSError as error:
            if not may_pass(error):
                raise
        time.sleep(pause)
    return read()


def is_gone(path: Path) -> bool:
    """Only on a definite answer. A file that cannot be looked at just now may well be there."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


@dataclass(frozen=True)
class StatusFile:
    """An empty file by which a job tells of its start, warning or end, by its name alone."""

    key: str
    kind: str
    """``start``, ``warning`` or ``exit``."""
    number: int
    """The time of a start, or the code of an exit."""
    word: str
    """The node of a start, and else the signal, if there was one."""
    cores: int = 0
    gpus: int = 0
    """What a start says that the job was granted in all. Zero is unknown."""


@dataclass(frozen=True)
class Folder:
    """The folder on this host. Only its owner can enter it."""

    path: Path

    least_pause: ClassVar[float] = 0
    """Seconds between two looks at the status files."""

    @classmethod
    def of(cls, pool_id: str, shared_temp_directory: Path | None) -> Folder:
        return cls((shared_temp_directory or state_home() / "clusters") / f"jobqueue-{pool_id}")

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def run(self) -> Path:
        """Holds all that lasts only as long as the cluster."""
        return self.path / "run"

    @property
    def status_files(self) -> Path:
        return self.run / "status"

    @property
    def inputs(self) -> Path:
        """Holds what jobs read, so that a scheduler can carry it to them."""
        return self.run / "inputs"

    def script(self, tag: str) -> Path:
        """A job that finds its script file gone exits at once."""
        return self.run / f"{tag}.sh"

    @property
    def local(self) -> Folder:
        """Where this host prepares the inputs."""
        return self

    def create(self, log_directory: Path) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        make_private_folder(self.path)
        for folder in (self.logs, self.run, self.status_files, self.inputs):
            folder.mkdir(mode=0o700)
        log_directory.mkdir(parents=True, exist_ok=True)

    def move_to(self, new: Folder) -> None:
        """Leave a link in its place. If the copy fails, nothing has changed."""
        make_private_folder(new.path)
        link = self.path.with_suffix(".link")
        try:
            shutil.copytree(self.path, new.path, dirs_exist_ok=True)
            write_private(new.run / ".gitignore", b"*\n")  # The keys may now be in a repository.
            link.symlink_to(new.path)  # Now, since a full disk may have no room for it.
        except OSError:
            shutil.rmtree(new.path, ignore_errors=True)
            raise
        aside = self.path.rename(self.path.with_suffix(".moved"))
        link.rename(self.path)
        shutil.rmtree(aside, ignore_errors=True)

    def publish_inputs(self) -> None:
        """Bring them from `local` to where the jobs look."""

    def write(self, path: Path, text: str, mode: int = 0o600) -> None:
        write_private(path, text.encode(), mode)

    def take_status_files(self) -> list[StatusFile]:
        """The status files left since the last call, each job's start before its exit.

        Raises `OSError` if they cannot be listed, which is not the same as there being none.
        """
        matches = filter(None, map(_STATUS_FILE.fullmatch, self._take_status_names()))
        files = (
            StatusFile(m[1], m[2], int(m[3]), m[4], int(m[5] or 0), int(m[6] or 0)) for m in matches
        )
        return sorted(files, key=lambda file: _ORDER.index(file.kind))

    def tail_of(self, log: Path) -> tuple[Path, str] | None:
        """The end of a job's log, or else of the scheduler's own output for it."""
        found = None
        for path in (log, log.with_suffix(".out")):
            with contextlib.suppress(OSError):
                text = self._end_of(path).decode(errors="replace").strip()
                found = path, as_text(text)
                if text:
                    break
        return found

    def revoke(self, *tags: str) -> None:
        for tag in tags:
            with contextlib.suppress(OSError):
                self.script(tag).unlink()

    def revoke_all(self) -> bool:
        """Remove the keys and every script file. Logs stay. False if it must be tried again."""
        return remove_tree(self.run)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self.logs.rmdir()
            self.path.resolve().rmdir()
            self.path.unlink()  # The link to a folder that was moved.

    def prune_neighbours(self) -> None:
        """Remove the logs of this user's clusters that closed long ago."""
        too_old = time.time() - LOGS_KEPT.total_seconds()
        with contextlib.suppress(OSError):
            for other in map(Folder, self.path.parent.iterdir()):
                if _NAME.fullmatch(other.path.name):
                    facts = other.path.lstat()
                    is_stale = facts.st_uid == os.getuid() and facts.st_mtime < too_old
                    # A link may lead to a file system that is not mounted just now.
                    is_in_sight = os.path.isdir(os.path.dirname(os.path.realpath(other.path)))
                    if is_stale and is_in_sight and is_gone(other.run):
                        if stat.S_ISLNK(facts.st_mode):
                            other.path.unlink()  # Logs in a working directory are the user's.
                        else:
                            shutil.rmtree(other.path, ignore_errors=True)

    def _take_status_names(self) -> list[str]:
        names = []
        for name in os.listdir(self.status_files):
            with contextlib.suppress(OSError):  # It is then taken the next time.
                (self.status_files / name).unlink()
                names.append(name)
        return names

    def _end_of(self, path: Path) -> bytes:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
            return file.read(LOG_TAIL_BYTES)
