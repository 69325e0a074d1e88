"""Follows the job that a cluster runs in, submits the next, and cleans up after each.

It is a small process on the submitting host. A batch scheduler may kill all of a job at once, the
owner's watchdogs too, so something outside has to cancel the workers' jobs then. If it dies, the
owner or the next caller starts another, which takes the same jobs over.

The next job is submitted early enough to cover the queue. Its owner waits until the monitor has
seen the present job end and has moved the record, so there are never two.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import os
import time
from pathlib import Path
from typing import Any

from jobqueue_core.batch.user_options import UserOptions
from jobqueue_core.costs import PoolReport, amend
from jobqueue_core.detached import order
from jobqueue_core.detached.campaign import remains
from jobqueue_core.detached.claims import held_by_this_process
from jobqueue_core.detached.files import ClusterFiles, Record
from jobqueue_core.detached.on_this_host import OnThisHost
from jobqueue_core.detached.scheduler_job.clock import deadline_of, leaving
from jobqueue_core.detached.scheduler_job.followed_job import TICK, FollowedJob, JobEndedError
from jobqueue_core.detached.scheduler_job.walltimes import Walltimes, finished_in, walltimes_after
from jobqueue_core.errors import JobFailedError, JobqueueError, SubmitError
from jobqueue_core.options.sources import Config
from jobqueue_core.recovery.orphans import OrphanCleanup

logger = logging.getLogger("jobqueue")

# The campaign rests once the jobs in a row that brought it no further weigh this much. One that had
# no worker and was not yet lengthened, or that the site took away, may only have been unlucky.
_TOO_MANY, _FAILED, _UNLUCKY = 12, 4, 1
# The first job is tried this often if it fails before its script starts, each time on another node.
_FIRST_TRIES, _MOST_EXCLUDED = 3, 20
# The next wait in the queue may be this much longer than the last. Both jobs may be billed for at
# most this fraction of a walltime.
_SAFETY_FACTOR, _MOST_OVERLAP = 1.25, 0.5
# A submission that is refused is tried again after pauses that double, for this many seconds.
_REFUSED_FOR, _LONGEST_PAUSE = 3600, 300
# Seconds for which a hand-over waits for the cluster's files.
_UNREADABLE_FOR = 600


class Monitor:
    """Runs until the campaign rests or is stopped."""

    def __init__(self, files: ClusterFiles, options: UserOptions) -> None:
        self._files, self._options = files, options
        self._job = FollowedJob(files, options, Record.JOB)
        self._next = FollowedJob(files, options, Record.NEXT) if files.has(Record.NEXT) else None
        if self._next and self._next.known["pool_id"] == self._job.known["pool_id"]:
            self._next = None  # An earlier monitor died as it moved the record.
            files.remove(Record.NEXT)
        if finished := finished_in(files.read(Record.STATUS) or {}):  # Before it was resumed.
            self._job.known.setdefault("done", finished)
        self._excluded: list[str] = self._job.known.get("excluded", [])
        self._too_long = math.inf
        """A walltime with which a job could not start."""
        self._spent = PoolReport(**files.read(Record.SPENT) or {})
        self.unfinished: list[OrphanCleanup] = []

    def run(self) -> None:
        try:
            while ended := self._follow():
                self._replace_patiently(ended)
        except JobqueueError as error:
            is_first = not (self._job.known.get("has_served") or self._job.known.get("follows"))
            kind = JobFailedError if isinstance(error, JobEndedError) else type(error)
            self._files.record_ending(str(error), kind if is_first else None)
        except OSError as error:
            self._files.record_ending(f"Cannot run the scheduler_job: {error}.")
        finally:
            self._drop_next()
            self._end_job()
            self._files.record_ending("")

    def _follow(self) -> JobEndedError | None:
        """Until the job has ended. None if the cluster has, or is to."""
        files = self._files
        if "id" not in self._job.known:
            self._submit()
        while True:
            with contextlib.suppress(OSError):  # What could not be read is asked for again.
                if self._is_over():
                    return None
                try:
                    self._job.look()
                except JobEndedError as ended:
                    return None if self._is_over() else ended
                self._follow_next(files.read(Record.STATUS) or {})
            time.sleep(TICK)

    def _is_over(self) -> bool:
        return self._files.lacks(Record.ORDER) or self._files.has(Record.STOP)

    def _submit(self) -> None:
        """Nobody may be there to hear of a refusal of a later job, so that is tried again."""
        began, pause = time.monotonic(), 2
        while True:
            try:
                return self._job.submit()
            except SubmitError as error:
                if not self._job.known.get("follows") or time.monotonic() - began > _REFUSED_FOR:
                    raise
                self._job.note(waiting=f"{error} It is tried again.")
            until, pause = time.monotonic() + pause, min(2 * pause, _LONGEST_PAUSE)
            while time.monotonic() < until:
                if self._is_over():
                    return None
                time.sleep(TICK)
            facts = {n: self._job.known[n] for n in ("follows", "weight", "done", "waiting")}
            self._promote(self._new_job(self._job.walltimes), facts)

    def _follow_next(self, status: dict[str, Any]) -> None:
        job, known = self._job, self._job.known
        if (
            not self._next
            and known.get("has_served")
            and not known.get("has_tried_next")
            and _goes_on(status)
        ):
            walltime = deadline_of(known, 0) - known.get("started_at", 0)
            times = leaving(
                walltime, walltime, status.get("longest_task", 0), status.get("parking_seconds", 0)
            )
            lead = min(_SAFETY_FACTOR * known.get("queue_seconds", 0), _MOST_OVERLAP * walltime)
            has_left = (self._files.read(Record.LEFT) or {}).get("is_planned")
            if (
                has_left
                or "notice_at" in known
                or job.seconds_left <= walltime - times.drain + lead
            ):
                job.note(has_tried_next=True)
                self._next = self._new_job(walltimes_after(known, status, runs_to_its_end=True))
        if self._next:
            try:
                if "id" not in self._next.known:
                    self._next.submit()
                self._next.look()
                job.note(next_started_at=self._next.known.get("started_at"))
            except (JobEndedError, SubmitError) as error:  # The site may allow only one at a time.
                logger.warning("%s", error)
                job.note(
                    is_last=isinstance(error, JobEndedError) and error.is_by_user,
                    next_started_at=None,
                )
                if isinstance(error, JobEndedError) and self._learn_from(self._next, error):
                    job.note(has_tried_next=False)
                self._drop_next()

    def _new_job(self, walltimes: Walltimes) -> FollowedJob:
        job = FollowedJob(self._files, self._options, Record.NEXT, walltimes.below(self._too_long))
        job.known["excluded"] = self._excluded
        return job

    def _learn_from(self, job: FollowedJob, ended: JobEndedError) -> bool:
        """Whether the next job will be asked for in another way."""
        has_run = "started_at" in job.known
        if job.walltimes.untried and not (has_run or ended.bad_node or ended.is_by_user):
            self._too_long = job.walltimes.untried[0]
            return True
        return self._avoid(ended.bad_node)

    def _avoid(self, node: str) -> bool:
        """A node that fails every job is always free, and so would get each of ours."""
        is_new = bool(node) and node not in self._excluded
        if is_new:
            logger.info("Later scheduler_jobs avoid %s.", node)
            self._excluded = [*self._excluded, node][-_MOST_EXCLUDED:]
        return is_new

    def _replace_patiently(self, ended: JobEndedError) -> None:
        until = time.monotonic() + _UNREADABLE_FOR
        while time.monotonic() < until:
            with contextlib.suppress(OSError):
                return self._replace(ended)
            time.sleep(TICK)
        return self._replace(ended)

    def _replace(self, ended: JobEndedError) -> None:
        """Raises why the campaign rests instead."""
        files, known = self._files, self._job.known
        has_learned = self._learn_from(self._job, ended)
        status, left = files.read(Record.STATUS) or {}, files.read(Record.LEFT)
        message = (
            f"The scheduler_job, {known['id']}, was cancelled." if ended.is_by_user else str(ended)
        )
        message = left["message"] if left and not ended.is_by_user else message
        if not (known.get("has_served") or known.get("follows")):
            tries = known.get("tries", 1)
            if not ended.bad_node or tries >= _FIRST_TRIES:
                raise ended
            self._end_job()
            return self._promote(self._new_job(Walltimes()), {"tries": tries + 1})
        if known.get("is_last"):
            raise JobFailedError(f"{message} The job that was to follow it was cancelled.")
        if ended.is_by_user or not (_goes_on(status) and remains.is_saved(files)):
            raise JobFailedError(message)
        is_unlucky = (
            not (status.get("had_workers") or self._job.walltimes.first)
            if left
            else ended.is_by_site or has_learned or bool(ended.bad_node)
        )
        weight = known.get("weight", 0) + (_UNLUCKY if is_unlucky else _FAILED)
        if finished_in(status) > known.get("done", -1):
            weight = 0
        if weight >= _TOO_MANY:
            advice = "Each was too short for the queue or the tasks: try another queue. " * bool(
                left
            )
            raise JobFailedError(
                f"Several scheduler_jobs in a row have got the work no further. "
                f"{advice}The last: {message}"
            )
        if weight and left:  # What could not start may only have met a busy queue.
            self._too_long = math.inf
        logger.info("%s Another takes its place.", message)
        files.remove(Record.CONTACT)
        self._end_job()
        done = max(known.get("done", 0), finished_in(status))
        walltimes = walltimes_after(
            known, status, runs_to_its_end=bool(left and left.get("is_planned"))
        )
        facts = {"follows": known["id"], "weight": weight, "done": done}
        return self._promote(self._next or self._new_job(walltimes), facts)

    def _promote(self, job: FollowedJob, facts: dict[str, Any]) -> None:
        files = self._files
        job.known |= facts | {"excluded": self._excluded}
        files.remove(Record.OWNER, Record.LEFT)
        job.promote()
        self._job, self._next = job, None

    def _drop_next(self) -> None:
        if job := self._next:
            self._next = None
            job.end()
            self._count(job, 0)
            with contextlib.suppress(OSError):
                self._files.remove(Record.NEXT)

    def _end_job(self) -> None:
        self._job.end()
        with contextlib.suppress(OSError):
            self.unfinished += remains.cancel_jobs_left(self._files)
            self._count(self._job, (self._files.read(Record.STATUS) or {}).get("as_of", 0))

    def _count(self, job: FollowedJob, last_sign: float) -> None:
        with contextlib.suppress(OSError):
            if not job.known.get("is_counted"):
                job.note(is_counted=True)
                self._spent = job.cost(last_sign).after(self._spent)
                self._files.write(Record.SPENT, dataclasses.asdict(self._spent))
            if report := (self._files.read(Record.STATUS) or {}).get("report"):
                amend(report, self._spent)


def _goes_on(status: dict[str, Any]) -> bool:
    return bool(status.get("has_work") and not status.get("stopped"))


def run_monitor(folder: str) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    with held_by_this_process(Path(folder)):
        unfinished = _follow_and_clean_up(ClusterFiles(Path(folder)))
    for cleanup in unfinished:  # This may take hours, and need not hold up a new cluster.
        cleanup.until_done()


def _follow_and_clean_up(files: ClusterFiles) -> list[OrphanCleanup]:
    try:
        scheduler, keywords = order.unpack(files.read(Record.ORDER) or {})
        os.environ["XDG_STATE_HOME"] = str(files.path.parents[2])
        (monitor := Monitor(files, UserOptions(scheduler, keywords, Config()))).run()
        unfinished = monitor.unfinished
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
        unfinished = remains.cancel_jobs_left(files)
    with contextlib.suppress(OSError):  # On a disk that is read-only, the next caller does so.
        if files.has(Record.STOP) or not remains.is_saved(files):
            remains.discard(files)
    files.remove(Record.JOB)
    return unfinished
