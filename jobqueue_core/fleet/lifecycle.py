"""Follows each job by its marks, its workers and the scheduler's polls."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping

from jobqueue_core.errors import JobFailedError
from jobqueue_core.fleet.actions import Dismiss, Trouble
from jobqueue_core.fleet.health import Health
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.fleet.roster import LIVE, STAFFED, WANTED, Job, Phase, Roster
from jobqueue_core.fleet.timetable import Timetable
from jobqueue_core.fleet.verdicts import Verdict, judge
from jobqueue_core.model import JobState, Status

# One poll can catch a job between two states, or be wrong. Two in a row are believed.
_BELIEVED = 2
_LOST_WITHOUT_STATUS = 30
_EARLY = 60


class Lifecycle:
    def __init__(
        self,
        policy: Policy,
        roster: Roster,
        health: Health,
        timetable: Timetable,
        on_loss: Callable[[Verdict, float], None],
    ) -> None:
        self._policy, self._roster, self._health = policy, roster, health
        self._timetable, self._on_loss = timetable, on_loss

    def started(self, job: Job, at: float, now: float) -> None:
        if job.start_marked and job.phase in (*WANTED, Phase.DYING):
            self._conclude(job, Verdict.FAILED, "was requeued by the scheduler", now, gone=False)
        else:
            job.start_marked = True
            self._runs_since(job, max(job.submission.at, min(at, now)), now)

    def exited(self, job: Job, code: int, signal: str, now: float) -> None:
        job.exit_code, job.signal = code, signal
        if job.phase in (Phase.DRAINING, Phase.LEAVING):
            outcome = JobState.FAILED if code else JobState.COMPLETED
            self._roster.close_out(job, outcome, job.reason, now, gone=not signal)
        elif job.phase in WANTED:
            self._roster.move(job, Phase.DYING, now)
            if not (self._policy.can_poll and (signal or code > 128)):
                self._judge(job, now, gone=not signal)

    def staffed(self, job: Job, workers: tuple[str, ...], retired: bool, now: float) -> None:
        job.workers, job.retired = workers, retired
        if workers and job.phase in (Phase.QUEUED, Phase.STARTING):
            self._runs_since(job, now, now)
            job.connected_at = now
            job.stagger = self._timetable.arrived(now - job.submission.at)
            self._roster.move(job, Phase.WORKING, now)
            self._health.connected(now)
        elif workers and job.phase in (Phase.LEAVING, Phase.CANCELLING):
            self._roster.outbox.append(Dismiss(job.key))
        if len(workers) >= self._policy.workers_per_job:
            job.short_since = None
        elif job.connected_at is not None and (job.short_since is None or not workers):
            job.short_since = now

    def polled(self, statuses: Mapping[str, Status], now: float) -> bool:
        """Take in a poll, and say whether anything changed."""
        changed = False
        for job in self._roster.having(*LIVE):
            status = statuses.get(job.id) or statuses.get(job.submission.array_id or "")
            same = (status and status.state) == (job.status and job.status.state)
            job.sightings = job.sightings + 1 if same else 1
            job.status = status
            phase = job.phase
            if same and phase is Phase.QUEUED and status and status.state is JobState.PENDING:
                continue  # Most of a long queue, and the event loop is waiting.
            self._follow(job, status, now)
            changed |= not same or job.phase is not phase
        self._note_held(self._roster.having(Phase.QUEUED))
        return changed

    def review(self, now: float) -> bool:
        """Apply the time limits, and say whether a poll could clear something up."""
        policy, roster = self._policy, self._roster
        for job in roster.having(Phase.STARTING):
            if now - job.since >= policy.startup_timeout:
                words = (
                    f"has run for {policy.startup_timeout:g} s (startup_timeout), but no worker "
                    "has connected. Unless its log shows it still starting, the node cannot reach "
                    "this host: check interface= and the firewall"
                )
                self._conclude(job, Verdict.FAILED, words, now, gone=False, telling=True)
        for job in roster.having(Phase.DYING):
            if now - job.since >= 30 + 2 * policy.poll_interval:
                self._judge(job, now, gone=False)
        for job in roster.having(Phase.LEAVING):
            if now - job.since >= policy.close_timeout:
                roster.close_out(job, JobState.CANCELLED, "did not exit in time", now, gone=False)
        self._note_held(self._health.held_jobs)  # Some may have started or gone since the poll.
        deserted = False
        for job in roster.having(*STAFFED):
            if job.short_since is not None:
                deserted |= not job.workers
                self._miss_workers(job, now - job.short_since, now)
        return deserted or bool(roster.count(Phase.DYING, Phase.LEAVING, Phase.CANCELLING))

    def _runs_since(self, job: Job, at: float, now: float) -> None:
        job.started_at = at if job.started_at is None else min(at, job.started_at)
        if job.phase is Phase.QUEUED:
            self._roster.move(job, Phase.STARTING, now)

    def _follow(self, job: Job, status: Status | None, now: float) -> None:
        ended = status is not None and status.state.ended
        silent = job.started_at is not None and not job.workers and job.phase is not Phase.STARTING
        absent = status is None and not job.workers and (silent or job.sightings >= _BELIEVED)
        if job.phase is Phase.CANCELLING:
            if ended or absent:
                self._roster.move(job, Phase.ENDED, now)
        elif job.phase in (Phase.DRAINING, Phase.LEAVING):
            if ended or absent:
                outcome = status.state if status else JobState.COMPLETED
                self._roster.close_out(job, outcome, job.reason, now, gone=True)
        elif ended or absent:
            # A cancel costs little, and keeps a poll that lied from leaking the job.
            self._judge(job, now, gone=ended or job.exit_code is not None)
        elif status is None:
            pass
        elif status.state is JobState.RUNNING:
            self._runs_since(job, now, now)
        elif self._believed(job, JobState.STUCK):
            verb = "can never start" if job.connected_at is None else "cannot go on"
            words = f"{verb}: {status.reason.rstrip('.')}"
            self._conclude(job, Verdict.FAILED, words, now, gone=False, telling=True)
        elif silent and status.state is not JobState.STUCK:
            self._judge(job, now, gone=False)

    @staticmethod
    def _believed(job: Job, state: JobState) -> bool:
        return job.status is not None and job.status.state is state and job.sightings >= _BELIEVED

    def _note_held(self, jobs: list[Job]) -> None:
        held = [j for j in jobs if j.phase is Phase.QUEUED and self._believed(j, JobState.HELD)]
        self._health.held_jobs, self._health.held = held, None
        if held and held[0].status:
            others = f", like {len(held) - 1} more," if held[1:] else ""
            message = (
                f"Job {held[0].id}{others} is held, and will not start until somebody "
                f"releases it: {held[0].status.reason or 'the scheduler gives no reason'}"
            )
            self._health.held = Trouble(JobFailedError, message)
            self._roster.warn_once("held", message)
        else:
            self._roster.all_clear("held")

    def _miss_workers(self, job: Job, missed_for: float, now: float) -> None:
        # A restart looks the same as a death, so only the scheduler or time can tell.
        limit = self._policy.startup_timeout
        if not job.workers and not self._policy.can_poll:
            limit = min(limit, _LOST_WITHOUT_STATUS)
        if missed_for < limit:
            return
        expected = self._policy.workers_per_job
        words = f"has had {len(job.workers)} of its {expected} workers for {limit:g} s"
        if not job.workers:
            self._conclude(job, Verdict.FAILED, words, now, gone=False)
        elif job.phase is Phase.WORKING:  # The rest work on until they can hand over.
            self._roster.report(logging.WARNING, f"Job {job.id} {words}.", job.key)
            self._on_loss(Verdict.FAILED, now)
            job.reason = words
            self._roster.move(job, Phase.EXPIRING, now)

    def _judge(self, job: Job, now: float, *, gone: bool) -> None:
        walltime, struck = self._policy.walltime, self._struck_at(job, now)
        late = walltime and job.started_at is not None and struck - job.started_at >= walltime - 1
        verdict, words = judge(job, past_deadline=bool(late))
        self._conclude(job, verdict, words, now, gone=gone)

    @staticmethod
    def _struck_at(job: Job, now: float) -> float:
        if job.phase is Phase.DYING:
            return job.since
        return now if job.workers or job.short_since is None else job.short_since

    def _conclude(
        self,
        job: Job,
        verdict: Verdict,
        words: str,
        now: float,
        *,
        gone: bool,
        telling: bool = False,
    ) -> None:
        message, struck = f"Job {job.id} {words}.", self._struck_at(job, now)
        if job.workers:
            self._roster.outbox.append(Dismiss(job.key))
        if verdict is Verdict.CANCELLED:
            self._roster.report(logging.WARNING, message)
            self._health.cancelled_from_outside(job, message, struck)
        elif job.connected_at is None:
            if not telling:
                message = f"Job {job.id} {words} before any worker connected."
            self._health.failed_to_start(job, message, telling=telling)
            verdict = Verdict.FAILED
        else:
            level = logging.INFO if verdict is Verdict.FINISHED else logging.WARNING
            self._roster.report(level, message, job.key if verdict is Verdict.FAILED else None)
            if verdict is Verdict.FAILED and struck - job.connected_at < _EARLY:
                self._health.crashed_early(job, message, struck)
        if job.phase is not Phase.EXPIRING:
            self._on_loss(verdict, now)
        self._roster.close_out(job, verdict.value, words, now, gone=gone)
