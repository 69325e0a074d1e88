"""One job that an owner runs in: its submission, its state, how it ended and what it cost."""

from __future__ import annotations

import contextlib
import logging
import math
import shlex
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

from jobqueue_core.batch.client import BatchClient
from jobqueue_core.batch.configure import configure_scheduler_job, new_pool_id
from jobqueue_core.batch.explain import with_log
from jobqueue_core.batch.user_options import UserOptions
from jobqueue_core.costs import PoolReport
from jobqueue_core.detached.files import ClusterFiles, Record
from jobqueue_core.detached.job_clock import deadline_of
from jobqueue_core.detached.job_walltimes import Walltimes
from jobqueue_core.detached.on_this_host import OnThisHost
from jobqueue_core.errors import ConfigError, JobFailedError, SubmitError
from jobqueue_core.fleet import Accepted, Cancel, Rejected, Submit, clock_offset, ids_in
from jobqueue_core.host import background
from jobqueue_core.host.folder import StatusFile
from jobqueue_core.jobscript.script import Contact
from jobqueue_core.model import Failure, Interruption, JobSpec, JobState, Status
from jobqueue_core.recovery import log_index

logger = logging.getLogger("jobqueue")

# All in seconds. Between two looks at the files:
TICK = 0.5
# Until the first poll, by which a job that need not wait has started, and between later ones:
_FIRST_POLL, _POLL_WHILE_SERVING, _POLL_WHILE_LEAVING = 3, 20, 2
# For how long a status command may fail to see a new job.
_STATUS_LAG = 300
# That the site's prologue may take. A larger gap before the script starts is one between clocks.
_LONGEST_PROLOGUE = 600
# For an owner to close its cluster, beyond close_timeout, and for a cancelled job to go.
_TO_CLOSE, _TO_LEAVE = 30, 30
# For the batch scheduler to say why a job has exited, and before the walltime that count as at it.
_TO_SAY_WHY, _ABOUT_ON_TIME = 10, 2
# For a search or a cancel to be answered. A job that is missed finds no script, and exits.
_OUTAGE_PATIENCE = 60

_Answer = TypeVar("_Answer")


class JobEndedError(JobFailedError):
    """The job has ended, or can never start."""

    is_by_user = False
    is_by_site = False
    bad_node = ""
    """Where it failed before it could serve, if that can be avoided."""


class FollowedJob:
    """All that is learned of it goes in its record."""

    def __init__(
        self,
        files: ClusterFiles,
        options: UserOptions,
        record: Record,
        walltimes: Walltimes | None = None,
    ) -> None:
        """``walltimes`` are for a job that has no record yet."""
        self._files, self._place, self._record = files, OnThisHost(files.name), record
        fresh = {"pool_id": new_pool_id(), "walltimes": (walltimes or Walltimes())._asdict()}
        self.known: dict[str, Any] = files.read(record) or fresh
        self._is_new = "scheduler" not in self.known
        self._options = options
        self._configure()
        self._exit: StatusFile | None = None
        self._was_in_doubt, self._was_looking = False, self._is_new
        self._last_status: Status | None = None
        self._next_poll = time.monotonic() + _FIRST_POLL
        self._running_since = time.monotonic() if "started_at" in self.known else math.inf

    @property
    def walltimes(self) -> Walltimes:
        return Walltimes.of(self.known)

    def _configure(self) -> None:
        try:
            self._template = configure_scheduler_job(
                self._options, self.known["pool_id"], self.walltimes.first
            )
        except ConfigError:  # A site's plugin may have a limit.
            if not self.walltimes.untried:
                raise
            return self._try_shorter()
        self._job, self._client = self._template.job(), BatchClient(self._template, self._script_of)

    def _try_shorter(self) -> None:
        self.note(walltimes=self.walltimes.below(self.walltimes.untried[0])._asdict())
        self._configure()

    @property
    def seconds_left(self) -> float:
        """Until its walltime, by our own clock."""
        known = self.known
        if "started_at" not in known:
            return math.inf
        walltime = deadline_of(known, 0) - known["started_at"]
        return float(known.get("heard_at", known["started_at"]) + walltime - time.time())

    def promote(self) -> None:
        """From the next job to the present one."""
        self._files.write(Record.JOB, self.known)
        self._files.remove(Record.NEXT)
        self._record = Record.JOB
        if self._running_since < math.inf:
            self._running_since = time.monotonic()

    def look(self) -> None:
        """Raises `JobEndedError`, or `OSError` if the files cannot be read just now."""
        files, policy, is_present = self._files, self._template.policy, self._record is Record.JOB
        had_exited = self._exit
        self._read_status_files()
        contact = files.read(Record.CONTACT) if is_present else None
        if contact:
            self.note(report=contact.get("report"), has_served=True)
        if self._exit and not had_exited:
            self._leaves_within(_TO_SAY_WHY)
        if self._exit:
            raise self._ended(f"exited with code {self._exit.number}")
        if time.monotonic() >= self._next_poll:
            self._judge(self._status(), serves=is_present and bool(self.known.get("has_served")))
            is_calm = contact and not self._was_in_doubt
            pause = max(policy.poll_interval, _POLL_WHILE_SERVING if is_calm else 0)
            self._next_poll = time.monotonic() + pause
        running_for = time.monotonic() - self._running_since
        if is_present and running_for > policy.startup_timeout and files.lacks(Record.OWNER):
            raise self._ended("did not start the cluster within startup_timeout")

    def cost(self, last_sign: float) -> PoolReport:
        """Once it has ended. ``last_sign`` of its owner serves if nothing tells when that was."""
        known = self.known
        if "started_at" not in known:
            return PoolReport(jobs_submitted=int("id" in known))
        heard_at = known.get("heard_at", known["started_at"])
        seconds = (
            known.get("seconds") or max(known.get("alive_at", 0), last_sign, heard_at) - heard_at
        )
        cores, gpus = known.get("asked", (1, 0))
        return PoolReport(
            jobs_submitted=1,
            jobs_started=1,
            core_hours=(known.get("cores") or cores) * seconds / 3600,
            gpu_hours=(known.get("gpus") or gpus) * seconds / 3600,
            queue_seconds=known.get("queue_seconds", 0),
            longest_queue_seconds=known.get("queue_seconds", 0),
        )

    def submit(self) -> None:
        template, job = self._template, self._job
        if not self._is_new:  # An earlier monitor died as it submitted.
            answer = self._client.search(job.tag, 1)
        else:
            self._note_request()
            template.folder.create(job.log_directory)
            excluded = tuple(self.known.get("excluded", ()))
            while _is_refusal(answer := self._send(excluded)) and self.walltimes.untried:
                self._try_shorter()
                self._note_request()
        if isinstance(answer, Rejected) and answer.failure is Failure.OUTAGE:
            found = _through_outage(lambda: self._client.search(job.tag, 1))  # It may be queued.
            answer = found if isinstance(found, Accepted) else answer
        if not isinstance(answer, Accepted):
            if strays := ids_in(answer):
                self._client.cancel(Cancel(strays))
            words = answer.message if answer else "Its submission was interrupted."
            raise SubmitError(f"The scheduler_job was not accepted. {words}")
        self.note(id=answer.element_ids[0], submitted_at=time.time(), state="pending")
        with contextlib.suppress(OSError):
            log_index.note(job, answer.element_ids, None)

    def _note_request(self) -> None:
        policy = self._template.policy
        asked = [policy.cores_per_job, policy.gpus_per_job]
        self.note(scheduler=self._template.plugins.name, walltime=policy.walltime, asked=asked)

    def _send(self, excluded: tuple[str, ...]) -> Accepted | Rejected:
        """If no other node can run it, it takes its chance on those that have failed."""
        folder, order = self._template.folder, Submit(self._job.tag, 1, excluded)
        if excluded and self._client.leaves_no_node(order):
            return self._send(())
        folder.write(
            folder.script(order.tag), self._script_of(self._template.job_for(order)), 0o700
        )
        answer = self._client.send(order)
        return self._send(()) if excluded and _is_refusal(answer) else answer

    def _script_of(self, job: JobSpec) -> str:
        words = f"-u -m {background.ENTRY_POINT} owner {shlex.quote(str(self._files.path))}"
        words += f" {self.known['pool_id']}"
        return self._template.script(job, Contact(), instead_of_workers=words)

    def _read_status_files(self) -> None:
        try:
            files = self._template.folder.take_status_files()
        except OSError:  # They are asked for again.
            return
        for file in files:
            if file.kind == "start":
                self._running_since = min(self._running_since, time.monotonic())
                # A monitor that took over hears late. The node's clock is then the better guess.
                heard_at = time.time() if self._was_looking else file.number
                self.note(started_at=file.number, heard_at=heard_at, state="running")
                self.note(queue_seconds=max(0, heard_at - self.known.get("submitted_at", heard_at)))
            elif file.kind == "warning":
                self._given_notice()
            elif file.kind == "exit":
                self._exit = file
                if self._was_looking:
                    self.note(alive_at=time.time())
        self._was_looking = True

    def _status(self) -> Status | Rejected | None:
        """None if the batch scheduler does not know the job."""
        job_id = self.known["id"]
        if not self._template.policy.can_poll:
            return Status(JobState.RUNNING if "started_at" in self.known else JobState.PENDING)
        answer = self._client.poll([job_id])
        if isinstance(answer, Rejected):
            return answer
        if status := answer.get(job_id):
            self._take_in(status)
        return status

    def _take_in(self, status: Status) -> None:
        self._last_status = status
        if status.started_at and status.cores:
            self.note(cores=status.cores, gpus=status.gpus or 0)
        if status.started_at and status.ended_at and status.state.ended:
            self.note(seconds=(status.ended_at - status.started_at).total_seconds())
        if status.interruption not in (None, Interruption.SUSPENDED):
            self._given_notice()

    def _given_notice(self) -> None:
        """The owner reads the time by its node's clock."""
        known = self.known
        if "notice_at" not in known:
            offset = known.get("started_at", 0) - known.get("heard_at", known.get("started_at", 0))
            self.note(notice_at=time.time() + offset)

    def _judge(self, status: Status | Rejected | None, *, serves: bool) -> None:
        known = self.known
        job = f"The scheduler_job, {known['id']},"
        if isinstance(status, Rejected):
            self.note(waiting=f"{job} cannot be seen just now. {status.message}")
            return
        # It takes two polls in a row to give up a job that has not been seen to end.
        was_in_doubt = self._was_in_doubt
        self._was_in_doubt = status is None or (
            not status.state.ended
            and (
                status.state is JobState.STUCK or (serves and status.state is not JobState.RUNNING)
            )
        )
        if self._was_in_doubt and not was_in_doubt:
            return
        if status is None:
            was_seen = known.get("was_seen") or "started_at" in known
            is_overdue = time.time() - known["submitted_at"] > _STATUS_LAG
            if (was_seen or is_overdue) and not (serves and self._place.answers()):
                raise self._ended(self._fate())
        elif status.state.ended:
            raise self._ended(f"has ended: {_in_words(status)}")
        elif status.state is JobState.STUCK:
            request = self._template.policy.request
            raise JobEndedError(f"{job} can never start: {status.reason}. It asks for {request}.")
        elif status.state is JobState.PENDING and self._waits_in_vain():
            raise JobEndedError(f"{job} has not started with a longer walltime.")
        elif serves and status.state is not JobState.RUNNING and not self._place.answers():
            raise self._ended("was requeued", is_by_site=True)
        else:
            waiting = f"{job} is {_in_words(status)}"
            if status.state is JobState.RUNNING:
                waiting = ""
                self._running_since = min(self._running_since, time.monotonic())
            elif status.expected_start and status.expected_start.timestamp() > time.time() + 60:
                waiting += f", expected to start at {status.expected_start.astimezone():%a %H:%M}"
            self.note(was_seen=True, state=str(status.state), reason=status.reason)
            self.note(
                waiting=waiting and f"{waiting}.", deadline=self._on_node(status, status.deadline)
            )
            self.note(held_from=self._on_node(status, status.started_at))

    def _waits_in_vain(self) -> bool:
        walltimes, waited = self.walltimes, time.time() - self.known["submitted_at"]
        return (
            "started_at" not in self.known
            and bool(walltimes.untried)
            and waited > walltimes.patience
        )

    def _on_node(self, status: Status, at: datetime | None) -> float | None:
        """A time of this status for the owner, and so by its node's clock, as ``started_at`` is."""
        known = self.known
        if not at or "started_at" not in known:
            return None
        if "clock_offset" not in known:
            start = known["started_at"]
            earliest = start - min(time.time() - known["submitted_at"], _LONGEST_PROLOGUE)
            self.note(clock_offset=clock_offset(status, known["walltime"], earliest, start))
        return at.timestamp() + float(known["clock_offset"])

    def _fate(self) -> str:
        if self._template.policy.can_ask_history:
            history = self._client.history([self.known["id"]])
            if not isinstance(history, Rejected) and self.known["id"] in history:
                self._take_in(history[self.known["id"]])
                return f"has ended: {_in_words(history[self.known['id']])}"
        return "has left the queue"

    def _ended(self, what: str, *, is_by_site: bool = False) -> JobEndedError:
        known, status, signal = self.known, self._last_status, self._exit and self._exit.word
        state = status.state if status and status.state.ended else None
        message = f"The scheduler_job, {known['id']}, {what}."
        has_left = self._record is Record.JOB and self._files.has(Record.LEFT)
        if self._running_since < math.inf and not (has_left or signal):
            if not (known.get("has_served") or self._files.has(Record.OWNER)):
                message += f" Its Python needs jobqueue-core, and to write in {self._files.path}."
            message = with_log(message, self._template, f"{self._job.tag}-1")
        error = JobEndedError(message)
        is_requeued = "started_at" in known and status and status.state is JobState.PENDING
        is_out_of_time = state is JobState.TIMEOUT or self.seconds_left < _ABOUT_ON_TIME
        error.is_by_site = bool(is_by_site or is_requeued or is_out_of_time or "notice_at" in known)
        # Without a history, a cancel shows only as a signal, or as a job that is gone.
        is_unexplained = not (state and status and status.reason) and (
            signal or not (self._exit or state)
        )
        error.is_by_user = not error.is_by_site and bool(
            state is JobState.CANCELLED or (is_unexplained and not (has_left and not signal))
        )
        is_early = (
            not known.get("has_served") if known.get("follows") else "started_at" not in known
        )
        if is_early and status and state is JobState.FAILED and self._template.policy.can_exclude:
            error.bad_node = status.node
        return error

    def end(self) -> None:
        """Let an owner that runs close its cluster. Cancel the job if it does not exit then."""
        folder = self._template.folder
        folder.revoke(self._job.tag)
        if "id" in self.known:
            has_owner = self._record is Record.JOB and not self._files.lacks(Record.OWNER)
            if not (has_owner and self._leaves_by_itself()):
                self._cancel()
        folder.revoke_all()
        folder.remove_if_empty()

    def _leaves_by_itself(self) -> bool:
        """An owner that still writes its status is parking results, which may take long."""
        while True:
            before = self._last_sign()
            if self._leaves_within(self._template.policy.close_timeout + _TO_CLOSE):
                return True
            if self._last_sign() == before:
                return False

    def _last_sign(self) -> object:
        with contextlib.suppress(OSError):
            if self._files.has(Record.ENDING):
                return (self._files.read(Record.STATUS) or {}).get("as_of")
        return None

    def _cancel(self) -> None:
        # A monitor that took over may have an id that has since gone to another job.
        if self._template.policy.can_search and self._client.search(self._job.tag, 1) is None:
            return
        job_id = self.known["id"]
        if problem := _through_outage(lambda: self._client.cancel(Cancel((job_id,)))):
            logger.warning("Cannot cancel the job, which exits as it starts. %s", problem.message)
        elif self._template.policy.can_poll:
            self._leaves_within(_TO_LEAVE)

    def _leaves_within(self, seconds: float) -> bool:
        deadline, next_poll = time.monotonic() + seconds, 0.0
        while time.monotonic() < deadline:
            had_exited = self._exit is not None
            self._read_status_files()
            if self._exit is not None and not self._template.policy.can_poll:
                return True
            if time.monotonic() >= next_poll or (self._exit is not None and not had_exited):
                status = self._status()
                if status is None or (isinstance(status, Status) and status.state.ended):
                    return True
                if isinstance(status, Status) and status.state is not JobState.RUNNING:
                    return False
                next_poll = time.monotonic() + _POLL_WHILE_LEAVING
            time.sleep(TICK)
        return False

    def note(self, **facts: Any) -> None:
        if not facts.items() <= self.known.items():
            self.known |= facts
            try:
                self._files.write(self._record, self.known)
            except OSError as error:
                if "id" not in self.known:  # Nothing is submitted that is not written down.
                    raise
                logger.warning("Cannot write down the job's state: %s", error)


def _is_refusal(answer: Accepted | Rejected | None) -> bool:
    return isinstance(answer, Rejected) and answer.failure is Failure.REFUSED and not ids_in(answer)


def _through_outage(ask: Callable[[], _Answer]) -> _Answer:
    deadline = time.monotonic() + _OUTAGE_PATIENCE
    while isinstance(answer := ask(), Rejected) and answer.failure is Failure.OUTAGE:
        if time.monotonic() > deadline:
            break
        time.sleep(_POLL_WHILE_LEAVING)
    return answer


def _in_words(status: Status) -> str:
    return f"{status.state} ({status.reason})" if status.reason else str(status.state)
