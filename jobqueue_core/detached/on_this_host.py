"""Starts, awaits and stops a detached cluster whose files this host sees."""

from __future__ import annotations

import contextlib
import functools
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar
from urllib.parse import urlsplit

from jobqueue_core.batch.user_options import UserOptions
from jobqueue_core.detached import claims, comparison, order
from jobqueue_core.detached.claims import Vacancy
from jobqueue_core.detached.files import ClusterFiles, Record, error_named
from jobqueue_core.errors import ConfigError, JobqueueError
from jobqueue_core.host import background

STOP_TIMEOUT = 150
"""Seconds: for a close with its default limits, and then for the job that it ran in to go."""
LONGEST_LOOK = 20

_CONNECT_TIMEOUT = 3
# Seconds in which a monitor polls, and so learns that its job was killed outright.
_TO_NOTICE_A_KILL = 30
# The pause between two looks at the files is this fraction of the wait so far, within limits.
_PAUSE_FRACTION, _SHORTEST_PAUSE, _LONGEST_PAUSE = 1 / 20, 0.02, 1

_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")


def _naming_the_folder(
    method: Callable[Concatenate[OnThisHost, _Arguments], _Value],
) -> Callable[Concatenate[OnThisHost, _Arguments], _Value]:
    @functools.wraps(method)
    def guarded(self: OnThisHost, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Value:
        try:
            return method(self, *args, **kwargs)
        except OSError as error:
            raise JobqueueError(
                f"Cannot use the detached cluster's files in {self.files.path}: {error}. "
                "$XDG_STATE_HOME sets their place, whose file system must have locks."
            ) from error

    return guarded


class OnThisHost:
    """The place of one detached cluster. What its methods return can be sent as JSON."""

    def __init__(self, name: str) -> None:
        self.name, self.files = name, ClusterFiles.of(name)

    @_naming_the_folder
    def start(self, options: UserOptions) -> dict[str, Any]:
        """Unless it runs. Says whether it is ``new``, and any ``news`` of the one before it."""
        files, asked = self.files, comparison.as_text(options)
        in_a_job = options.scheduler_job_layer() is not None
        if in_a_job and options.core_value("in_allocation"):
            raise ConfigError("scheduler_job cannot be combined with in_allocation.")
        files.create()
        self._wait(lambda: not self._is_silent(), _TO_NOTICE_A_KILL)
        self._wait(lambda: not self._is_ending(), STOP_TIMEOUT)
        while True:
            with self._vacancy() as vacancy:
                if vacancy is None or self._carries_on(vacancy):
                    running = files.read(Record.OPTIONS) or {}
                    comparison.refuse_differences(self.name, running, asked)
                    return {"new": False, "news": ""}
                news, packed = self._how_it_ended(), order.pack(options)
                if vacancy.claim():
                    files.remove(*Record)
                    files.write(Record.OPTIONS, asked)
                    files.write(Record.ORDER, packed)
                    files.write(Record.SPARE, {})
                    files.log.write_bytes(b"")
                    self._spawn("monitor" if in_a_job else "owner", vacancy)
                    return {"new": True, "news": news}

    @_naming_the_folder
    def look(self, known: str = "") -> dict[str, Any]:
        """Its ``contact``, its ``ending``, or why it is ``waiting`` once that is not ``known``."""
        self._wait(lambda: self._state() != {"waiting": known}, LONGEST_LOOK)
        state = self._state()
        if contact := state.get("contact"):
            if not self._wait(self._answers_or_has_ended, LONGEST_LOOK):
                raise JobqueueError(
                    f"The cluster {self.name!r} runs on {contact['host']}, but does not answer at "
                    f"{contact['address']}. Try from that host, or end it with `jobqueue stop`."
                )
            if "contact" not in (state := self._state()):
                return state
            keys = state["contact"]["keys"]
            keys |= {keyword: Path(path).read_text() for keyword, path in keys.items()}
        elif "ending" in state:  # So that nothing is left by the time the caller hears of it.
            self._wait(lambda: not self._is_ending(), LONGEST_LOOK)
        return state

    @_naming_the_folder
    def stop(self) -> bool:
        """Return when it has ended, with its jobs. False if it was not running."""
        files = self.files
        if not self.is_running():
            return False
        with self._vacancy() as vacancy:
            files.ask_to_stop()
            if vacancy:
                self._carries_on(vacancy)
        # A new cluster of the same name removes the request.
        if not self._wait(lambda: not (files.has(Record.STOP) and self.is_running()), STOP_TIMEOUT):
            owner = files.read(Record.OWNER)
            where = f" It is process {owner['pid']} on {owner['host']}." if owner else ""
            raise JobqueueError(
                f"The cluster {self.name!r} was told to end, but has not after {STOP_TIMEOUT} s."
                f"{where}{files.end_of_log()}"
            )
        return True

    @_naming_the_folder
    def is_running(self) -> bool:
        """Or waiting for its job, or still closing."""
        if not self.files.has(Record.OPTIONS):
            return False
        with self._vacancy() as vacancy:
            return vacancy is None or self._lacks_monitor() or self._answers_from_another_host()

    def answers(self) -> bool:
        if contact := self.files.read(Record.CONTACT):
            parts = urlsplit(contact["address"])
            target = parts.hostname, parts.port or 0
            with contextlib.suppress(OSError), socket.create_connection(target, _CONNECT_TIMEOUT):
                return True
        return False

    def why_not_running(self) -> str:
        return self._how_it_ended() if self.files.has(Record.OPTIONS) else ""

    def _state(self) -> dict[str, Any]:
        files, running = self.files, self.is_running()
        if ending := files.read(Record.ENDING):
            return {"ending": ending}
        if not running:
            message = f"Its process has died.{files.end_of_log()}"
            error = None if files.has(Record.CONTACT) else JobqueueError.__name__
            return {"ending": {"message": message, "error": error}}
        if contact := files.read(Record.CONTACT):
            return {"contact": contact}
        with self._vacancy() as vacancy:
            if vacancy:
                self._carries_on(vacancy)
        return {"waiting": (files.read(Record.JOB) or {}).get("waiting", "")}

    def _vacancy(self) -> contextlib.AbstractContextManager[Vacancy | None]:
        return claims.vacancy(self.files.path, self._answers_from_another_host)

    def _carries_on(self, vacancy: Vacancy) -> bool:
        """Whether there is a cluster although its lock was free. A job gets a new monitor."""
        if self._lacks_monitor():
            with contextlib.suppress(OSError):  # On a full disk, it must still be able to stop.
                if not vacancy.claim():
                    return True
            self._spawn("monitor", vacancy)
            return True
        return self._answers_from_another_host()

    def _lacks_monitor(self) -> bool:
        """As after a restart of the login node."""
        return self.files.has(Record.JOB) and self.files.has(Record.ORDER)

    def _answers_from_another_host(self) -> bool:
        """On some file systems, a lock holds only among the processes of one host."""
        contact = self.files.read(Record.CONTACT)
        return contact is not None and contact["host"] != socket.gethostname() and self.answers()

    def _answers_or_has_ended(self) -> bool:
        return self.answers() or "contact" not in self._state()

    def _is_silent(self) -> bool:
        return self.files.has(Record.CONTACT) and not self._answers_or_has_ended()

    def _is_ending(self) -> bool:
        return (self.files.has(Record.ENDING) or self.files.has(Record.STOP)) and self.is_running()

    def _how_it_ended(self) -> str:
        """Nothing if the user knows: it was stopped, or its caller was given the error."""
        ending = self.files.read(Record.ENDING)
        if ending and ending["message"] and not ending["error"]:
            return f"The cluster {self.name!r} ended at {ending['at']}. {ending['message']}"
        if not ending and self.files.has(Record.CONTACT):
            return f"The process of the cluster {self.name!r} was killed, or its host went down."
        return ""

    def _spawn(self, process: str, vacancy: Vacancy) -> None:
        background.start(process, self.files.path, self.files.log, vacancy.lock.fileno())

    @staticmethod
    def _wait(condition: Callable[[], object], seconds: float) -> bool:
        began = time.monotonic()
        while not condition():
            waited = time.monotonic() - began
            if waited > seconds:
                return False
            time.sleep(min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, _PAUSE_FRACTION * waited)))
        return True


def error_of(name: str, ending: Mapping[str, Any]) -> JobqueueError:
    """What to raise for a caller that waited for a cluster, which has ended instead."""
    if ending["error"] and ending["message"]:
        return error_named(ending["error"], ending["message"])
    return JobqueueError(
        f"The cluster {name!r} has ended. {ending['message'] or 'It was stopped.'}"
    )
