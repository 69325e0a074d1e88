"""Follows each job by its status files, its workers and the batch scheduler's answers."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping

from jobqueue_core.fleet.actions import Dismiss, Rejected, status_of
from jobqueue_core.fleet.clocks import clock_offset, on_our_clock
from jobqueue_core.fleet.deadlines import DrainSchedule
from jobqueue_core.fleet.endings import JobEnder
from jobqueue_core.fleet.failures import FailureTracker
from jobqueue_core.fleet.history import HistoryAsker
from jobqueue_core.fleet.interruptions import InterruptionTracker
from jobqueue_core.fleet.job import Job
from jobqueue_core.fleet.nodes import NodeTracker
from jobqueue_core.fleet.outbox import Outbox
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.fleet.scaling import Scaler
from jobqueue_core.fleet.states import HAS_WORKERS, LIVE, RETIRING, UNEXPLAINED, Event, Phase
from jobqueue_core.fleet.table import JobTable
from jobqueue_core.fleet.usage import UsageTracker
from jobqueue_core.fleet.verdicts import Verdict, requeued, unexplained_silence
from jobqueue_core.model import JobState, Status

# One poll can catch a job between two states, or be wrong. Two in a row are believed.
_POLLS_TO_BELIEVE = 2
# Seconds that a status command may take to show a new job. LSF's can lag by 300.
_TO_BE_LISTED = 360
# Seconds that a job may lack all of its workers where there is no status to ask for.
_LOST_WITHOUT_STATUS = 30
# Seconds, beyond two polls, that a dying job waits for the batch scheduler to say why.
_WAIT_FOR_CAUSE = 30
# Seconds for which a network file system may not show a new status file.
_FILE_LAG = 60
# Seconds for which a job may still show as waiting, by a slow status command or in a prologue.
_SHOWN_AS_WAITING = 300
_NOT_STARTED = (JobState.PENDING, JobState.HELD, JobState.STUCK)


class JobTracker:
    """Turns news of a job, and the lack of it, into changes of phase."""

    def __init__(
        self,
        policy: Policy,
        table: JobTable,
        outbox: Outbox,
        failures: FailureTracker,
        nodes: NodeTracker,
        schedule: DrainSchedule,
        scaler: Scaler,
        usage: UsageTracker,
    ) -> None:
        self._policy, self._table, self._outbox = policy, table, outbox
        self._failures, self._nodes = failures, nodes
        self._schedule, self._scaler, self._usage = schedule, scaler, usage
        self._asked_at = -math.inf
        """When the latest poll was sent that has been answered."""
        self.ender = JobEnder(policy, table, outbox, failures, nodes, scaler)
        self.interruptions = InterruptionTracker(
            policy, table, outbox, schedule, scaler, self.ender
        )
        self.history = HistoryAsker(policy)

    def started(self, job: Job, at: float, node: str, looked_at: float, now: float) -> None:
        if job.script_started and job.phase in UNEXPLAINED:
            self.ender.conclude(job, requeued(job), now, gone=False)
        else:
            job.script_started = True
            self._nodes.seen(job, job.node or node)  # A poll's name for it is the better one.
            earliest = max(job.submission.at, looked_at - _FILE_LAG)
            self._runs_since(job, on_our_clock(at, earliest, now), now)

    def workers_changed(
        self, job: Job, workers: tuple[str, ...], retired: bool, now: float
    ) -> None:
        if job.workers or workers:
            job.alive_at = now
        job.workers, job.retired = workers, retired
        if workers and job.phase in (Phase.QUEUED, Phase.STARTING):
            self.ender.excused_stalls.clear()
            self._runs_since(job, now, now)
            job.connected_at = now
            self._schedule.arrived(job, now)
            self._table.apply(job, Event.WORKER_CONNECTED, now)
            self._failures.connected()
            self._nodes.worked(job)
        elif workers and job.phase in (Phase.LEAVING, Phase.CANCELLING):
            self._outbox.put(Dismiss(job.key))
        if len(workers) >= self._policy.workers_per_job:
            job.short_since = None
        elif job.connected_at is not None and (job.short_since is None or not workers):
            job.short_since = now

    def exited(self, job: Job, code: int, signal: str, now: float) -> None:
        job.stopped_at = self._usage.held_until(job, now)
        self.ender.exited(job, code, signal, now)

    def drained(self, job: Job, now: float) -> None:
        if job.phase is Phase.DRAINING:  # It may have ended during its drain.
            self._table.apply(job, Event.DRAIN_ENDED, now)

    def polled(self, statuses: Mapping[str, Status], asked_at: float, now: float) -> bool:
        """Take in a poll, and say whether anything changed."""
        changed, self._asked_at = False, asked_at
        held = []
        for job in (*self._table.lingering, *self._table.cancelled_unseen):
            self._usage.correct(job, status_of(statuses, job.id, job.submission.array_id))
        self._table.cancelled_unseen.clear()
        for job in self._table.in_phase(*LIVE):
            status = status_of(statuses, job.id, job.submission.array_id)
            state = status.state if status else None
            started_meanwhile = job.start_heard_at is not None and job.start_heard_at >= asked_at
            if started_meanwhile and (state is None or state in _NOT_STARTED):
                changed = True
                continue
            same = state is (job.status.state if job.status else None)
            job.sightings = job.sightings + 1 if same else 1
            job.status = status
            job.submission.listed |= status is not None
            phase = job.phase
            if phase is Phase.QUEUED and state in _NOT_STARTED:
                job.waited_at = asked_at
            if phase is Phase.QUEUED and state is JobState.PENDING:
                changed |= not same
                continue  # Most of a long queue, and the event loop is waiting.
            self._follow(job, status, now)
            if state is JobState.HELD:
                held.append(job)
            changed |= not same or job.phase is not phase
        self._note_held(held)
        return changed

    def history_told(self, answer: Mapping[str, Status] | Rejected, now: float) -> None:
        for job in self.history.answered(now, failed=isinstance(answer, Rejected)):
            status = None if isinstance(answer, Rejected) else answer.get(job.id)
            job.status = status if status and status.state.ended else None
            self._follow(job, job.status, now)

    def review(self, now: float) -> bool:
        """Apply the time limits, and say whether a poll could clear something up."""
        policy, table = self._policy, self._table
        for job in table.in_phase(Phase.STARTING):
            if now - job.since - job.seconds_unheard >= policy.startup_timeout:
                words = (
                    f"has run for {policy.startup_timeout:g} s (startup_timeout), but no worker "
                    "has connected. Unless its log shows it still starting, the node cannot reach "
                    "this host: check interface= and the firewall"
                )
                verdict = Verdict(JobState.FAILED, words, conclusive=True)
                if "outage" in self._outbox.standing:  # Its node may as well have failed.
                    verdict = unexplained_silence()
                self.ender.conclude(job, verdict, now, gone=False)
        for job in table.in_phase(Phase.DYING):
            if now - job.since >= _WAIT_FOR_CAUSE + _POLLS_TO_BELIEVE * policy.poll_interval:
                self.ender.judge(job, now, gone=False, was_polled=self._asked_at >= job.since)
        for job in table.in_phase(Phase.LEAVING):
            if now - job.since >= policy.close_timeout:
                table.give_up(job, JobState.CANCELLED, "did not exit in time", now)
        self._note_held(self._failures.held_jobs)  # Some may have started or gone since the poll.
        lost_all_workers = False
        for job in table.in_phase(*HAS_WORKERS):
            if job.short_since is not None:
                lost_all_workers |= not job.workers
                self._miss_workers(job, now - job.short_since, now)
        frozen = self.interruptions.review(now)
        return lost_all_workers or frozen or bool(table.count(Phase.DYING, Phase.CANCELLING))

    def _runs_since(self, job: Job, at: float, now: float) -> None:
        job.started_at = at if job.started_at is None else min(at, job.started_at)
        job.alive_at = max(job.alive_at, at)
        if job.phase is Phase.QUEUED:
            job.start_heard_at = now
            if job.status and job.status.state in _NOT_STARTED:
                job.status, job.sightings = None, 0  # It is out of date now.
            self._table.apply(job, Event.STARTED, now)

    def _follow(self, job: Job, status: Status | None, now: float) -> None:
        """Act on what a poll said of one job. None means that it left the job out."""
        if status:
            self._take_in(job, status, now)
        ended = status is not None and status.state.ended
        silent = job.started_at is not None and not job.workers and job.phase is not Phase.STARTING
        believed = silent or job.sightings >= _POLLS_TO_BELIEVE
        absent = status is None and not job.workers and believed
        if job.phase is Phase.CANCELLING:
            if ended or (absent and not _may_be_too_new(job, now)):
                self._table.apply(job, Event.GONE, now)
        elif job.phase in RETIRING:
            if ended or absent:
                outcome = status.state if status else JobState.COMPLETED
                self.ender.retired(job, outcome, now, gone=True)
        elif status and status.unsatisfiable and job.phase is Phase.QUEUED:
            self._give_up_stuck(job, status, now)
        elif ended:
            self.ender.judge(job, now, gone=True)
        elif absent:
            if not self.history.look_up(job, now) and (silent or not _may_be_too_new(job, now)):
                # A cancel costs little, and keeps a poll that lied from leaking the job.
                self.ender.judge(job, now, gone=False)
        elif status is None or status.state is JobState.RUNNING:
            return
        elif _believed(job, JobState.STUCK):
            self._give_up_stuck(job, status, now)
        elif silent and status.state is not JobState.STUCK:
            self.ender.judge(job, now, gone=False)

    def _take_in(self, job: Job, status: Status, now: float) -> None:
        if status.state is JobState.RUNNING:
            self._runs_since(job, now, now)
        if job.started_at is not None or status.state.ended:
            self._compare_clocks(job, status)
            self._usage.polled(job, status, self._asked_at)
            self._nodes.seen(job, status.node)
            self.interruptions.take_in(job, status, now)

    def _compare_clocks(self, job: Job, status: Status) -> None:
        has_times = status.started_at or status.deadline
        if has_times and job.clock_offset is None and job.started_at is not None:
            walltime = job.submission.walltime or self._policy.walltime
            earliest = max(job.submission.at, job.waited_at - _SHOWN_AS_WAITING)
            job.clock_offset = clock_offset(status, walltime, earliest, job.started_at)

    def _give_up_stuck(self, job: Job, status: Status, now: float) -> None:
        if job.submission.excluded_nodes and job.phase is Phase.QUEUED:
            self._nodes.stop_excluding(now)
            self._table.give_up(job, JobState.CANCELLED, "found no other node", now)
            return
        words = f"cannot go on: {status.reason.rstrip('.')}"
        if job.connected_at is None:
            words = f"can never start: {status.reason.rstrip('.')}"
            if self._policy.request:
                words += f". It asks for {self._policy.request}"
        verdict = Verdict(JobState.FAILED, words, conclusive=True, has_log=job.script_started)
        self.ender.conclude(job, verdict, now, gone=False)

    def _note_held(self, jobs: list[Job]) -> None:
        queued = (job for job in jobs if job.phase is Phase.QUEUED)
        self._failures.held([job for job in queued if _believed(job, JobState.HELD)])

    def _miss_workers(self, job: Job, missed_for: float, now: float) -> None:
        # A restart looks the same as a death, so only the batch scheduler or time can tell.
        limit = self._policy.startup_timeout
        if not job.workers and not self._policy.can_poll:
            limit = min(limit, _LOST_WITHOUT_STATUS)
        if missed_for < limit:
            return
        expected = self._policy.workers_per_job
        words = f"has had {len(job.workers)} of its {expected} workers for {limit:g} s"
        if not job.workers:
            self.ender.conclude(job, Verdict(JobState.FAILED, words), now, gone=False)
        elif job.phase is Phase.WORKING:  # The rest work on until they can hand over.
            self._outbox.report(logging.WARNING, f"Job {job.id} {words}.", job.key)
            self._scaler.expire(job, words, JobState.FAILED, now)


def _believed(job: Job, state: JobState) -> bool:
    said = job.status is not None and job.status.state is state
    return said and job.sightings >= _POLLS_TO_BELIEVE


def _may_be_too_new(job: Job, now: float) -> bool:
    """Whether the status command may only be slow to show it."""
    return not job.submission.listed and now - job.submission.at < _TO_BE_LISTED
