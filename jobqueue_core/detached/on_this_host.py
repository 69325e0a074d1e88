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
from jobqueue_core.detached.campaign import remains
from jobqueue_core.detached.claims import Vacancy
from jobqueue_core.detached.files import OF_ONE_RUN, ClusterFiles, Record, error_named
from jobqueue_core.errors import ConfigError, JobqueueError
from jobqueue_core.host import background

STOP_TIMEOUT = 150
"""Seconds: for a close with its default limits, and then for the job that it ran in to go."""
LONGEST_LOOK = 20

_CONNECT_TIMEOUT = 3
_OTHERS_NAMED = 5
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
        while True:
            self._let_it_settle()
            with self._vacancy() as vacancy:
                running = files.read(Record.OPTIONS) or {}
                if vacancy is None or self._carries_on(vacancy):
                    if not (comparison.differences(running, asked) and self._has_stopped()):
                        comparison.refuse_differences(self.name, running, asked)
                        return {"new": False, "news": ""}
                    files.write(Record.REST, {})  # The new options may be the cure.
                    continue
                news, packed = self._news(running, asked), order.pack(options)
                if vacancy.claim():
                    self._begin(vacancy, packed, asked)
                    return {"new": True, "news": news}

    @_naming_the_folder
    def resume(self) -> dict[str, Any] | None:
        """As `start`, with the options that it last had. None if nothing runs or is saved."""
        while self.files.has(Record.OPTIONS):
            self._let_it_settle()
            with self._vacancy() as vacancy:
                if vacancy is None or self._carries_on(vacancy):
                    return {"new": False, "news": ""}
                if not self.is_saved():
                    break
                if not (saved := self.files.read(Record.SAVED_ORDER)):
                    words = "has lost its options. Resume it with the call that started it."
                    raise JobqueueError(f"The campaign {self.name!r} {words}")
                news = self._news(saved["options"], saved["options"])
                if vacancy.claim():
                    self._begin(vacancy, saved["order"], saved["options"])
                    return {"new": True, "news": news}
        return None

    @_naming_the_folder
    def revive(self) -> None:
        """Give a scheduler_job a monitor, if it has lost its own."""
        if self._lacks_monitor():
            with self._vacancy() as vacancy:
                if vacancy:
                    self._carries_on(vacancy)

    @_naming_the_folder
    def set_budget(self, core_hours: float) -> bool:
        """A campaign that rests for want of it goes on. False if there is no such cluster."""
        files = self.files
        if not (self.is_running() or self.is_saved()):
            return False
        if files.has(Record.CONTACT) and not files.has(Record.STATUS):
            return False  # An owner of release 0.1 takes it only over its connection.
        lacks_its_job = _wants_a_job(files.read(Record.OPTIONS) or {}) and not files.has(Record.JOB)
        if lacks_its_job and self.is_saved() and self.is_running():
            files.write(Record.REST, {})
            self._let_it_settle()
        files.write(Record.LIMIT, {"max_core_hours": core_hours})
        self._wait(
            lambda: (
                not (files.has(Record.LIMIT) and files.has(Record.CONTACT) and self.is_running())
            ),
            LONGEST_LOOK,
        )
        if files.has(Record.LIMIT) and (files.read(Record.STATUS) or {}).get("has_work"):
            self.resume()
        return True

    @_naming_the_folder
    def status(self) -> dict[str, Any] | None:
        """Its owner's last figures, its ``state`` and the ``reason``. It resumes nothing."""
        files = self.files
        if not files.has(Record.OPTIONS):
            return None
        self.revive()
        is_running, figures = self.is_running(), files.read(Record.STATUS) or {}
        job = files.read(Record.JOB) or {}
        if is_running and files.has(Record.CONTACT):
            if not figures:
                words = "was started by an earlier release, which keeps no status."
                raise JobqueueError(f"The cluster {self.name!r} {words} Try `jobqueue ps`.")
            state, reason = (
                "stopped" if figures.get("stopped") else "running",
                figures.get("stopped", ""),
            )
        elif is_running:
            state, reason = "ending" if self._is_ending() else "starting", job.get("waiting", "")
        else:
            state, reason = "resting" if self.is_saved() else "ended", self._why_it_ended()
        if state not in ("running", "stopped"):  # The figures are those of an owner that has gone.
            to_do = figures.get("running", 0) + figures.get("waiting", 0)
            figures |= {"jobs": {}, "running": 0, "waiting": to_do, "seconds_left": None}
        own = is_running and "id" in job and f"{job['id']} ({job['state']})"
        return figures | {"state": state, "reason": reason, "scheduler_job": own or None}

    @_naming_the_folder
    def look(self, known: str = "") -> dict[str, Any]:
        """Its ``contact``, its ``ending``, or why it is ``waiting`` once that is not ``known``."""
        self._wait(lambda: self._state() != {"waiting": known}, LONGEST_LOOK)
        state = self._state()
        if contact := state.get("contact"):
            if not self._wait(self._answers_or_has_ended, LONGEST_LOOK + _TO_NOTICE_A_KILL):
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
        has_died = files.has(Record.CONTACT) and not files.has(Record.ENDING)
        if not (self.is_running() or self.is_saved() or has_died):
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
        with self._vacancy() as vacancy:
            if vacancy and files.has(Record.STOP):  # Its owner may be long gone.
                unfinished = remains.cancel_jobs_left(files)
                remains.discard(files)
                files.remove(Record.ENDING)
                files.record_ending("")
                if unfinished:
                    words = "but its jobs could not be cancelled. Run `jobqueue cleanup` later."
                    raise JobqueueError(f"The cluster {self.name!r} is discarded, {words}")
        return True

    def is_saved(self) -> bool:
        return remains.is_saved(self.files) and not self.files.has(Record.STOP)

    def has_process(self) -> bool:
        """An owner or a monitor that holds the name."""
        with self._vacancy() as vacancy:
            return vacancy is None

    def discard_if_dead(self) -> None:
        """An owner that was killed with no campaign has left results that nobody can read."""
        if self.files.has(Record.STORE) and not self.is_saved():
            with self._vacancy() as vacancy:
                if vacancy and not self._lacks_monitor() and not self.is_saved():
                    remains.discard(self.files)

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
        self.revive()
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
        return (
            any(map(self.files.has, (Record.ENDING, Record.STOP, Record.REST)))
            and self.is_running()
        )

    def _let_it_settle(self) -> None:
        self._wait(lambda: not self._is_silent(), _TO_NOTICE_A_KILL)
        if not self._wait(lambda: not self._is_ending(), STOP_TIMEOUT) and self.files.has(
            Record.REST
        ):
            raise JobqueueError(
                f"The cluster {self.name!r} is still ending.{self.files.end_of_log()}"
            )

    def _has_stopped(self) -> bool:
        return self.is_saved() and bool((self.files.read(Record.STATUS) or {}).get("stopped"))

    def _begin(self, vacancy: Vacancy, packed: Mapping[str, Any], asked: Mapping[str, str]) -> None:
        files, in_a_job = self.files, _wants_a_job(asked)
        if self.is_saved():
            # To look at the results of a campaign that has spent its budget must cost nothing.
            limit = (files.read(Record.OPTIONS) or {}).get("max_core_hours")
            is_raised = files.has(Record.LIMIT) or asked.get("max_core_hours") not in (
                limit,
                comparison.UNSET,
            )
            in_a_job &= is_raised or not (files.read(Record.STATUS) or {}).get("is_spent")
        else:
            remains.discard(files)
            files.remove(Record.STATUS)
            files.log.write_bytes(b"")
        files.remove(*(record for record in OF_ONE_RUN if record is not Record.OPTIONS))
        files.write(Record.OPTIONS, asked)
        files.write(Record.ORDER, packed)
        files.write(Record.SPARE, {})
        self._spawn("monitor" if in_a_job else "owner", vacancy)

    def _news(self, before: Mapping[str, str], asked: Mapping[str, str]) -> str:
        """What the caller who starts it should know."""
        if self.is_saved():
            changed = ", ".join(comparison.differences(before, asked))
            options = f" It has new options: {changed}." if changed else ""
            why = self._why_it_ended()
            why = why and f" Why it had rested: {why}"
            return f"The campaign {self.name!r} is resumed.{options}{why}"
        ending = self._how_it_ended()
        others = [each.name for each in ClusterFiles.all() if each.name != self.name]
        if others := [name for name in others if OnThisHost(name)._seems_to_last()]:
            named = ", ".join(map(repr, others[:_OTHERS_NAMED]))
            return (
                f"{ending} A new cluster {self.name!r} is started. You also have {named}.".strip()
            )
        return ending and f"{ending} A new one is started."

    def _seems_to_last(self) -> bool:
        """By its records alone, since to wait for another name's lock could be a deadlock."""
        with contextlib.suppress(OSError):
            has_begun = self.files.has(Record.CONTACT) or self.files.has(Record.JOB)
            return self.is_saved() or (has_begun and not self.files.has(Record.ENDING))
        return False

    def _why_it_ended(self) -> str:
        if ending := self.files.read(Record.ENDING):
            return str(ending["message"] and f"At {ending['at']}: {ending['message']}")
        return "Its process was killed, or its host went down."

    def _how_it_ended(self) -> str:
        """Nothing if the user knows: it was stopped, or its caller was given the error."""
        ending = self.files.read(Record.ENDING)
        if ending and ending["message"] and not ending["error"]:
            return f"The cluster {self.name!r} ended at {ending['at']}. {ending['message']}"
        if not ending and self.files.has(Record.CONTACT):
            return f"The process of the cluster {self.name!r} was killed, or its host went down."
        return ""

    def _spawn(self, process: str, vacancy: Vacancy) -> None:
        files = self.files
        # There, the variables of this job say which nodes it has.
        in_allocation = (files.read(Record.OPTIONS) or {}).get("in_allocation") == "True"
        environment = (
            None if in_allocation else order.environment_for(files.read(Record.ORDER) or {})
        )
        background.start(process, files.path, files.log, vacancy.lock.fileno(), environment)

    @staticmethod
    def _wait(condition: Callable[[], object], seconds: float) -> bool:
        began = time.monotonic()
        while not condition():
            waited = time.monotonic() - began
            if waited > seconds:
                return False
            time.sleep(min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, _PAUSE_FRACTION * waited)))
        return True


def _wants_a_job(options: Mapping[str, str]) -> bool:
    return options.get("scheduler_job", comparison.UNSET) != comparison.UNSET


def error_of(name: str, ending: Mapping[str, Any]) -> JobqueueError:
    """What to raise for a caller that waited for a cluster, which has ended instead."""
    if ending["error"] and ending["message"]:
        return error_named(ending["error"], ending["message"])
    return JobqueueError(
        f"The cluster {name!r} has ended. {ending['message'] or 'It was stopped.'}"
    )
