"""Lets only one background process run under a cluster's name, on whichever host.

That process holds a lock for life, which settles the matter on its own host. But on some file
systems a lock holds only there. So it also has a *claim*: a link ``claim.<number>`` to its host's
name, which only one caller can make. The highest number counts, and no number is used twice. While
the process runs, it keeps touching the lock's file, and so other hosts can tell that it lives.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from jobqueue_core.host.folder import is_gone, patiently

_LOCK, _NOBODY = "process.lock", "(nobody)"
# Seconds between two touches, between two looks for one, and without any until it counts as dead.
_BETWEEN_TOUCHES, _BETWEEN_LOOKS, _DEAD_AFTER = 1, 0.1, 45


@dataclass(frozen=True)
class Vacancy:
    """No process runs under the name."""

    folder: Path
    lock: IO[str]
    """For the new process's stdin."""
    last_claim: int

    def claim(self) -> bool:
        """False if a caller on another host was quicker."""
        return _claim(self.folder, self.last_claim + 1, socket.gethostname())


@contextlib.contextmanager
def vacancy(folder: Path, answers: Callable[[], bool]) -> Iterator[Vacancy | None]:
    """None if a process runs. ``answers`` tells if it does so on another host, if that is quick."""
    with (folder / "callers.lock").open("a") as turn, (folder / _LOCK).open("a+") as lock:
        fcntl.flock(turn, fcntl.LOCK_EX)  # Callers take turns, or one would see another's lock.
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            found = None
        else:
            last = _last_claim_if_dead(folder, answers)
            found = None if last is None else Vacancy(folder, lock, last)
        yield found


@contextlib.contextmanager
def held_by_this_process(folder: Path) -> Iterator[None]:
    """For the background process. Afterwards the name is free, even if the process goes on."""
    lock, done = sys.stdin.fileno(), threading.Event()
    try:
        number, _ = patiently(lambda: _latest(folder))
        is_ours = os.path.samestat(os.fstat(lock), patiently((folder / _LOCK).stat))
    except OSError:
        is_ours = False

    def keep_touching() -> None:
        nonlocal number
        while not done.wait(_BETWEEN_TOUCHES):
            with contextlib.suppress(OSError):
                os.utime(lock)
                # After a time without touches, another host may have taken this process for dead.
                if is_gone(folder / f"claim.{number}"):
                    last, host = _latest(folder)
                    if host == _NOBODY and _claim(folder, last + 1, socket.gethostname()):
                        number = last + 1

    if is_ours:  # An owner in a job has no claim. Its monitor has.
        threading.Thread(target=keep_touching, name="jobqueue claim", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        if is_ours:
            with contextlib.suppress(OSError):
                _claim(folder, number + 1, _NOBODY)
            os.dup2(os.open(os.devnull, os.O_RDONLY), lock)


def _last_claim_if_dead(folder: Path, answers: Callable[[], bool]) -> int | None:
    number, host = _latest(folder)
    if host in (_NOBODY, socket.gethostname()):
        return number
    touched, deadline = _touched_at(folder), time.monotonic() + _DEAD_AFTER
    if answers():
        return None
    while _latest(folder)[0] == number:
        if _touched_at(folder) != touched:
            return None
        if time.monotonic() > deadline:
            try:
                _claim(folder, number + 1, _NOBODY)  # So that nobody has to wait again.
            except OSError:
                return number
        time.sleep(_BETWEEN_LOOKS)
    return _last_claim_if_dead(folder, answers)


def _touched_at(folder: Path) -> int:
    with (folder / _LOCK).open() as lock:  # NFS asks the server only when a file is opened.
        return os.fstat(lock.fileno()).st_mtime_ns


def _latest(folder: Path) -> tuple[int, str]:
    while number := max(_numbers(folder), default=0):
        with contextlib.suppress(FileNotFoundError):  # A later one has just taken its place.
            return number, os.readlink(folder / f"claim.{number}")
    return 0, _NOBODY


def _claim(folder: Path, number: int, host: str) -> bool:
    try:
        os.symlink(host, folder / f"claim.{number}")
    except FileExistsError:
        return False
    *earlier, latest = sorted(_numbers(folder))
    for each in earlier:
        (folder / f"claim.{each}").unlink(missing_ok=True)
    return latest == number


def _numbers(folder: Path) -> list[int]:
    names = (name.removeprefix("claim.") for name in os.listdir(folder))
    return [int(name) for name in names if name.isdecimal()]
