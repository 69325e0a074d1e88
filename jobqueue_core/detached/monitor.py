"""Submits the job that a cluster runs in, follows it, and cleans up after it.

It is a small process on the submitting host. A batch scheduler may kill all of a job at once, the
owner's watchdogs too, so something outside has to cancel the workers' jobs then. The cluster does
not depend on it: if it dies, the next caller starts another, which takes the same job over.
"""

from __future__ import annotations

import contextlib
import logging
import math
import shlex
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from jobqueue_core.batch.client import BatchClient
from jobqueue_core.batch.configure import configure_scheduler_job, new_pool_id
from jobqueue_core.batch.explain import with_log
from jobqueue_core.batch.user_options import UserOptions
from jobqueue_core.costs import settle_scheduler_job
from jobqueue_core.detached import order
from jobqueue_core.detached.claims import held_by_this_process
from jobqueue_core.detached.files import ClusterFiles, Record
from jobqueue_core.detached.on_this_host import OnThisHost
from jobqueue_core.errors import JobFailedError, JobqueueError, SubmitError
from jobqueue_core.fleet import Accepted, Cancel, Rejected, clock_offset, ids_in
from jobqueue_core.host import background
from jobqueue_core.jobscript.script import Contact
from jobqueue_core.model import Failure, JobSpec, JobState, Status
from jobqueue_core.options.sources import Config
from jobqueue_core.recovery import log_index
from jobqueue_core.recovery.ledger import Ledger
from jobqueue_core.recovery.orphans import OrphanCleanup

logger = logging.getLogger("jobqueue")

# All in seconds. Between two looks at the files:
_TICK = 0.5
# Until the first poll, by which a job that need not wait has started, and between later ones:
_FIRST_POLL, _POLL_WHILE_SERVING, _POLL_WHILE_LEAVING = 3, 20, 2
# For how long a status command may fail to see a new job.
_STATUS_LAG = 300
# That the site's prologue may take. A larger gap before the script starts is one between clocks.
_LONGEST_PROLOGUE = 600
# For an owner to close its cluster, beyond close_timeout, and for a cancelled job to go.
_TO_CLOSE, _TO_LEAVE = 30, 30
# For a search or a cancel to be answered. A job that is missed finds no script, and exits.
_OUTAGE_PATIENCE = 60

_Answer = TypeVar("_Answer")


class Monitor:
    """Follows one job. All that it learns goes in `Record.JOB`."""

    def __init__(self, files: ClusterFiles, options: UserOptions) -> None:
        self._files, self._place = files, OnThisHost(files.name)
        self._known: dict[str, Any] = files.read(Record.JOB) or {"pool_id": new_pool_id()}
        self._template = template = configure_scheduler_job(options, self._known["pool_id"])
        self._job, self._client = template.job(), BatchClient(template, self._script_of)
        self._exit_code: int | None = None
        self._was_in_doubt = False
        self._running_since = time.monotonic() if "started_at" in self._known else math.inf

    def run(self) -> None:
        try:
            if "id" not in self._known:
                self._submit()
            self._follow()
        except JobqueueError as error:
            self._files.record_ending(str(error), type(error))
        except OSError as error:
            self._files.record_ending(f"Cannot run the scheduler_job: {error}.")
        finally:
            self._end_job()

    def _submit(self) -> None:
        template, job = self._template, self._job
        if self._files.has(Record.JOB):  # An earlier monitor died as it submitted.
            answer = self._client.search(job.tag, 1)
        else:
            policy = template.policy
            asked = [policy.cores_per_job, policy.gpus_per_job]
            self._note(scheduler=template.plugins.name, walltime=policy.walltime, asked=asked)
            template.folder.create(job.log_directory)
            template.folder.write(template.folder.script(job.tag), self._script_of(job), 0o700)
            answer = self._client.submit(job.tag, 1)
        if isinstance(answer, Rejected) and answer.failure is Failure.OUTAGE:
            found = _through_outage(lambda: self._client.search(job.tag, 1))  # It may be queued.
            answer = found if isinstance(found, Accepted) else answer
        if not isinstance(answer, Accepted):
            if strays := ids_in(answer):
                self._client.cancel(Cancel(strays))
            words = answer.message if answer else "Its submission was interrupted."
            raise SubmitError(f"The scheduler_job was not accepted. {words}")
        self._note(id=answer.element_ids[0], submitted_at=time.time(), state="pending")
        with contextlib.suppress(OSError):
            log_index.note(job, answer.element_ids, None)

    def _script_of(self, job: JobSpec) -> str:
        words = f"-u -m {background.ENTRY_POINT} owner {shlex.quote(str(self._files.path))}"
        return self._template.script(job, Contact(), instead_of_workers=words)

    def _follow(self) -> None:
        """Until the cluster ends or is to. Raises if the job ends first."""
        files, policy = self._files, self._template.policy
        next_poll = time.monotonic() + _FIRST_POLL
        while True:
            with contextlib.suppress(OSError):  # What could not be read is asked for again.
                if files.lacks(Record.ORDER) or files.has(Record.STOP):
                    return
                self._read_status_files()
                if contact := files.read(Record.CONTACT):
                    self._note(report=contact.get("report"))
                if self._exit_code is not None:
                    raise self._failure(f"exited with code {self._exit_code}")
                if time.monotonic() >= next_poll:
                    self._judge(self._status(), serves=bool(contact))
                    is_calm = contact and not self._was_in_doubt
                    pause = max(policy.poll_interval, _POLL_WHILE_SERVING if is_calm else 0)
                    next_poll = time.monotonic() + pause
                running_for = time.monotonic() - self._running_since
                if running_for > policy.startup_timeout and files.lacks(Record.OWNER):
                    raise self._failure("did not start the cluster within startup_timeout")
            time.sleep(_TICK)

    def _read_status_files(self) -> None:
        try:
            files = self._template.folder.take_status_files()
        except OSError:  # They are asked for again.
            return
        for file in files:
            if file.kind == "start":
                self._running_since = min(self._running_since, time.monotonic())
                self._note(started_at=file.number, state="running")
                self._note(queue_seconds=time.time() - self._known.get("submitted_at", time.time()))
            elif file.kind == "exit":
                self._exit_code = file.number

    def _status(self) -> Status | Rejected | None:
        """None if the batch scheduler does not know the job."""
        job_id = self._known["id"]
        if not self._template.policy.can_poll:
            return Status(JobState.RUNNING if "started_at" in self._known else JobState.PENDING)
        answer = self._client.poll([job_id])
        if isinstance(answer, Rejected):
            return answer
        if status := answer.get(job_id):
            self._note_costs(status)
        return status

    def _note_costs(self, status: Status) -> None:
        """For the owner's bill while it runs, and for its stored report once it has ended."""
        if status.started_at and status.cores:
            self._note(cores=status.cores, gpus=status.gpus or 0)
            if status.ended_at and (report := self._known.get("report")):
                seconds = (status.ended_at - status.started_at).total_seconds()
                settle_scheduler_job(report, seconds, status.cores, status.gpus or 0)

    def _judge(self, status: Status | Rejected | None, *, serves: bool) -> None:
        known = self._known
        job = f"The scheduler_job, {known['id']},"
        if isinstance(status, Rejected):
            self._note(waiting=f"{job} cannot be seen just now. {status.message}")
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
            if (was_seen or is_overdue) and not self._place.answers():
                raise self._failure(self._fate())
        elif status.state.ended:
            raise self._failure(f"has ended: {_in_words(status)}")
        elif status.state is JobState.STUCK:
            request = self._template.policy.request
            raise JobFailedError(f"{job} can never start: {status.reason}. It asks for {request}.")
        elif serves and status.state is not JobState.RUNNING and not self._place.answers():
            raise self._failure("was requeued")
        else:
            waiting = f"{job} is {_in_words(status)}"
            if status.state is JobState.RUNNING:
                waiting = ""
                self._running_since = min(self._running_since, time.monotonic())
            elif status.expected_start and status.expected_start.timestamp() > time.time() + 60:
                waiting += f", expected to start at {status.expected_start.astimezone():%a %H:%M}"
            self._note(was_seen=True, state=str(status.state), reason=status.reason)
            self._note(
                waiting=waiting and f"{waiting}.", deadline=self._on_node(status, status.deadline)
            )
            self._note(held_from=self._on_node(status, status.started_at))

    def _on_node(self, status: Status, at: datetime | None) -> float | None:
        """A time of this status for the owner, and so by its node's clock, as ``started_at`` is."""
        known = self._known
        if not at or "started_at" not in known:
            return None
        if "clock_offset" not in known:
            start = known["started_at"]
            earliest = start - min(time.time() - known["submitted_at"], _LONGEST_PROLOGUE)
            self._note(clock_offset=clock_offset(status, known["walltime"], earliest, start))
        return at.timestamp() + float(known["clock_offset"])

    def _fate(self) -> str:
        if self._template.policy.can_ask_history:
            history = self._client.history([self._known["id"]])
            if not isinstance(history, Rejected) and self._known["id"] in history:
                return f"has ended: {_in_words(history[self._known['id']])}"
        return "has left the queue"

    def _failure(self, what: str) -> JobFailedError:
        message = f"The scheduler_job, {self._known['id']}, {what}."
        if self._running_since < math.inf and not self._files.has(Record.CONTACT):
            if not self._files.has(Record.OWNER):
                message += f" Its Python needs jobqueue-core, and to write in {self._files.path}."
            message = with_log(message, self._template, f"{self._job.tag}-1")
        return JobFailedError(message)

    def _end_job(self) -> None:
        """Let an owner that runs close its cluster. Cancel the job if it does not exit then."""
        files, folder = self._files, self._template.folder
        folder.revoke(self._job.tag)
        if "id" in self._known:
            has_owner = not files.lacks(Record.OWNER)
            if not (
                has_owner and self._leaves_within(self._template.policy.close_timeout + _TO_CLOSE)
            ):
                self._cancel()
        files.record_ending("")
        folder.revoke_all()
        folder.remove_if_empty()

    def _cancel(self) -> None:
        # A monitor that took over may have an id that has since gone to another job.
        if self._template.policy.can_search and self._client.search(self._job.tag, 1) is None:
            return
        job_id = self._known["id"]
        if problem := _through_outage(lambda: self._client.cancel(Cancel((job_id,)))):
            logger.warning("Cannot cancel the job, which exits as it starts. %s", problem.message)
        elif self._template.policy.can_poll:
            self._leaves_within(_TO_LEAVE)

    def _leaves_within(self, seconds: float) -> bool:
        deadline, next_poll = time.monotonic() + seconds, 0.0
        while time.monotonic() < deadline:
            had_exited = self._exit_code is not None
            self._read_status_files()
            if self._exit_code is not None and not self._template.policy.can_poll:
                return True
            if time.monotonic() >= next_poll or (self._exit_code is not None and not had_exited):
                status = self._status()
                if status is None or (isinstance(status, Status) and status.state.ended):
                    return True
                if isinstance(status, Status) and status.state is not JobState.RUNNING:
                    return False
                next_poll = time.monotonic() + _POLL_WHILE_LEAVING
            time.sleep(_TICK)
        return False

    def _note(self, **facts: Any) -> None:
        if not facts.items() <= self._known.items():
            self._known |= facts
            try:
                self._files.write(Record.JOB, self._known)
            except OSError as error:
                if "id" not in self._known:  # Nothing is submitted that is not written down.
                    raise
                logger.warning("Cannot write down the job's state: %s", error)


def _through_outage(ask: Callable[[], _Answer]) -> _Answer:
    deadline = time.monotonic() + _OUTAGE_PATIENCE
    while isinstance(answer := ask(), Rejected) and answer.failure is Failure.OUTAGE:
        if time.monotonic() > deadline:
            break
        time.sleep(_POLL_WHILE_LEAVING)
    return answer


def _in_words(status: Status) -> str:
    return f"{status.state} ({status.reason})" if status.reason else str(status.state)


def _left_by_owner(files: ClusterFiles) -> list[OrphanCleanup]:
    owner, found = files.read(Record.OWNER) or {}, []
    identity = files.name, owner.get("host"), owner.get("pid")
    for ledger in Ledger.all():
        with contextlib.suppress(JobqueueError):  # Its own watchdog may be removing it.
            facts = ledger.facts()
            if (facts["name"], facts["host"], facts["pid"]) == identity:
                found.append(OrphanCleanup(ledger))
    return found


def run_monitor(folder: str) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    with held_by_this_process(Path(folder)):
        unfinished = _follow_and_clean_up(ClusterFiles(Path(folder)))
    for cleanup in unfinished:  # This may take hours, and need not hold up a new cluster.
        cleanup.until_done()


def _follow_and_clean_up(files: ClusterFiles) -> list[OrphanCleanup]:
    try:
        scheduler, keywords = order.unpack(files.read(Record.ORDER) or {})
        Monitor(files, UserOptions(scheduler, keywords, Config())).run()
    except Exception as error:
        logger.exception("The monitor failed")
        if isinstance(error, OSError) and not files.lacks(Record.JOB):
            return []  # The job may be sound, and the next caller starts another monitor.
        if OnThisHost(files.name).answers():  # It was to take over, and the cluster needs no help.
            return []
        if job_id := (files.read(Record.JOB) or {}).get("id"):
            files.record_ending(f"Cannot follow the scheduler_job. Cancel job {job_id}. {error}")
        elif isinstance(error, JobqueueError):
            files.record_ending(str(error), type(error))
        else:
            files.record_ending(f"Cannot run the scheduler_job: {error!r}. See {files.log}.")
    unfinished = [cleanup for cleanup in _left_by_owner(files) if not cleanup.once(verify=True)]
    files.remove(Record.JOB)
    return unfinished
