"""A batch scheduler and its workers in simulated time, around a real Fleet."""

import logging
from dataclasses import dataclass
from datetime import datetime, timezone

from jobqueue_core import Failure, Interruption, JobState, Status
from jobqueue_core.fleet import (
    Accepted,
    AskHistory,
    Cancel,
    Confirm,
    Demand,
    Dismiss,
    Drain,
    Evict,
    Fleet,
    Forget,
    Policy,
    Poll,
    Rejected,
    Report,
    Revoke,
    Search,
    Submit,
)

OUTAGE = Rejected(Failure.OUTAGE, "no answer")
UNANSWERED = ("down", "lost", "late", "later")


def moment(seconds):
    return datetime.fromtimestamp(seconds, timezone.utc)


@dataclass
class SimJob:
    """A job as the batch scheduler knows it."""

    id: str
    key: str
    submitted: float
    state: JobState = JobState.PENDING
    started: float | None = None
    reason: str = ""
    excluded: tuple = ()
    walltime: float | None = None
    node: str = ""
    deadline: float | None = None
    ended: float | None = None
    interruption: Interruption | None = None
    frozen_at: float | None = None
    cores: int = 0
    draining: bool = False
    results: float = 0
    """Seconds of work that only this job holds."""

    @property
    def tag(self):
        return self.key.rpartition("-")[0]


class World:
    """Set its attributes to change the site, and `run` to let time pass.

    A command acts when it is sent, and its answer comes ``command_time`` later, by when it may
    be out of date. A drain takes ``drain_time``, unless the fleet allows less.
    """

    def __init__(
        self, queue_wait=0.0, command_time=0, drain_time=0, name="c", nodes=None, **policy
    ):
        self.policy = Policy(**{"max_array_size": 1000, **policy})
        self.fleet = Fleet(name, self.policy, nodes)
        self.now = 0.0
        self.queue_wait, self.command_time, self.drain_time = queue_wait, command_time, drain_time
        self.jobs = {"stranger": SimJob("stranger", "x-1-1", 0, JobState.HELD)}
        self.ledger, self.scripts = set(), set()
        self.requests, self.reports, self.drains, self.late = [], [], [], []
        self.confirmations = []
        """The checks at close, which are not among the requests."""
        self.faults = []
        """What befalls the next requests, one each."""
        self.down = False
        self.busy, self.shuffling = True, False
        self.keeps_history = True
        self.job_limit = self.array_limit = 10**9
        self.capacity = None
        """How many jobs can run at once, if that is limited."""
        self.prologue_fails = self.unreachable = False
        self.nodes, self.bad_nodes = [""], set()
        """A job gets the first node that it does not exclude."""
        self.refuses_hopeless_jobs = True
        self.refusal = None
        """The answer to every submission, while it is set."""
        self.tells_times, self.tells_starts = False, True
        self.scheduler_clock = self.node_clock = 0
        """Seconds by which each is ahead of ours."""
        self.granted = self.policy.walltime
        self.grant = self.policy.cores_per_job
        """The cores that the next jobs get."""
        self.tells_costs = False
        """Whether statuses have the cores, and the times of jobs that have ended."""
        self.files_unreadable, self._unread, self._looked_at = False, [], 0
        self.core_seconds = 0
        """By the batch scheduler's own accounting, for the runs that have ended."""
        self.start_up = 0
        """Seconds from a job's start to its workers."""
        self.listed_after = self.epilog = 0
        self.accounting_lag = 0
        self.parks = False
        """Whether results can be parked, or the seconds that it takes."""
        self.unparkable = ""
        self.evictions = []
        self.saved_work = self.lost_work = 0
        self.most_alive = self.most_listed = 0
        self._timers = []
        self._request_out = False

    @property
    def alive(self):
        return [j for j in self.jobs.values() if not j.state.ended and j.id != "stranger"]

    @property
    def running(self):
        return [job for job in self.alive if job.state is JobState.RUNNING]

    @property
    def warnings(self):
        return [report.message for report in self.reports if report.level >= logging.WARNING]

    @property
    def seen(self):
        """The live jobs as the fleet sees them, by key."""
        return {job.key: job for job in self.fleet.jobs() if job.ended_at is None}

    def asked(self, kind):
        return [(at, request) for at, request in self.requests if isinstance(request, kind)]

    def run(self, seconds, step=0.5):
        end = self.now + seconds
        while self.now < end:
            parking = float(self.parks) or None
            needs = {"unparkable": self.unparkable, "shuffling": self.shuffling}
            demand = Demand(busy=self.busy, parking_seconds=parking, **needs)
            self.fleet.demand(demand, self.now)
            self._read_status_files()
            silent = {j.key: j.frozen_at for j in self.running if j.frozen_at is not None}
            self.fleet.unresponsive({k: at for k, at in silent.items() if self.now - at >= 25})
            while decided := self.fleet.decide(self.now):
                for action in decided:
                    self._carry_out(action)
            self.most_alive = max(self.most_alive, len(self.alive))
            self.most_listed = max(self.most_listed, len(self.alive) + len(self._in_epilog()))
            for job in self.running:
                if not job.draining and job.frozen_at is None and not self.unreachable:
                    job.results += step
            self.now += step
            self._advance()

    def end(self, job, state, *, code=None, signal="", reason=""):
        """Without a code, the script had no chance to leave a status file."""
        was_running, job.state, job.reason = job.state is JobState.RUNNING, state, reason
        job.ended, job.draining, job.frozen_at = self.now, False, None
        self.lost_work, job.results = self.lost_work + job.results, 0
        if was_running:
            self.core_seconds += job.cores * (self.now - job.started)
            self.fleet.workers_changed(job.key, (), self.now)
            if code is not None:
                self._write_status_file(lambda: self.fleet.exited(job.key, code, signal, self.now))

    @property
    def billed(self):
        """In core-seconds, by the batch scheduler's own accounting."""
        return self.core_seconds + sum(j.cores * (self.now - j.started) for j in self.running)

    def preempt(self, job, grace=0):
        job.interruption, job.deadline = Interruption.PREEMPTED, self.now + grace

    def suspend(self, job):
        job.interruption, job.frozen_at = Interruption.SUSPENDED, self.now

    def statuses(self):
        shown = [j for j in self.jobs.values() if self.keeps_history or not j.state.ended]
        found = {
            j.id: self._status(j) for j in shown if self.now - j.submitted >= self.listed_after
        }
        return found | {job.id: Status(JobState.RUNNING, "completing") for job in self._in_epilog()}

    def _status(self, job):
        more = {"unsatisfiable": job.reason.startswith("unsatisfiable")}
        if self.tells_times and job.state is JobState.PENDING and self._node_for(job) is not None:
            more["expected_start"] = moment(job.submitted + self.queue_wait)
        elif self.tells_times and job.state is JobState.RUNNING and job.deadline:
            more["deadline"] = moment(job.deadline + self.scheduler_clock)
            if self.tells_starts:
                more["started_at"] = moment(job.started + self.scheduler_clock)
        if self.tells_costs and job.started is not None and job.state is not JobState.PENDING:
            more |= {"cores": job.cores, "started_at": moment(job.started + self.scheduler_clock)}
            if job.state.ended:
                more["ended_at"] = moment(job.ended + self.scheduler_clock)
        return Status(job.state, job.reason, node=job.node, interruption=job.interruption, **more)

    def _in_epilog(self):
        ran = (j for j in self.jobs.values() if j.state.ended and j.started is not None)
        return [job for job in ran if self.now - job.ended < self.epilog] if self.epilog else []

    def _node_for(self, job):
        return next((node for node in self.nodes if node not in job.excluded), None)

    def _write_status_file(self, tell):
        self._unread.append(tell)
        self._read_status_files()

    def _read_status_files(self):
        while self._unread and not self.files_unreadable:
            self._unread.pop(0)()
        if not self.files_unreadable:
            self._looked_at = self.now

    def _after(self, seconds, happen):
        if seconds > 0:
            self._timers.append((self.now + seconds, happen))
        else:
            happen()

    def _advance(self):
        for job in self.alive:
            if job.state is JobState.PENDING and self.now - job.submitted >= self.queue_wait:
                self._start(job)
            elif job.state is JobState.RUNNING and job.deadline and self.now >= job.deadline:
                self.end(job, JobState.CANCELLED if job.interruption else JobState.TIMEOUT)
        due = [happen for at, happen in self._timers if at <= self.now]
        self._timers = [(at, happen) for at, happen in self._timers if at > self.now]
        for happen in due:
            happen()

    def _start(self, job):
        is_full = self.capacity is not None and len(self.running) >= self.capacity
        if is_full or self._node_for(job) is None:
            return
        job.state, job.started, job.node = JobState.RUNNING, self.now, self._node_for(job)
        granted = job.walltime or self.granted
        job.deadline, job.interruption = granted and self.now + granted, None
        job.cores, at = self.grant, self.now + self.node_clock

        def tell():
            self.fleet.granted(job.key, job.cores, 0)
            self.fleet.started(job.key, at, self.now, job.node, self._looked_at)

        self._write_status_file(tell)
        fails = self.prologue_fails or job.node in self.bad_nodes
        if job.tag not in self.scripts or fails:
            self.end(job, JobState.COMPLETED, code=int(fails))
        elif not self.unreachable:
            self._after(self.start_up, lambda started=job.started: self._connect(job, started))

    def _connect(self, job, started):
        if job.state is JobState.RUNNING and job.started == started:
            workers = tuple(map(str, range(self.policy.workers_per_job)))
            self.fleet.workers_changed(job.key, workers, self.now)
            self.fleet.granted(job.key, job.cores, 0)

    def _carry_out(self, action):
        match action:
            case Report():
                self.reports.append(action)
            case Revoke(tag):
                self.scripts.discard(tag)
            case Forget(tag):
                self.scripts.discard(tag)
                self.ledger.remove(tag)
            case Drain():
                self.drains.append((self.now, action))
                for job in self.running:
                    job.draining |= job.key == action.key
                seconds = min(self.drain_time, action.leave_by - self.now)
                self._after(seconds, lambda: self._drained(action.key))
            case Evict(key):
                self.evictions.append(action)
                self._dismiss(key)
            case Dismiss(key):
                self._dismiss(key)
            case _:
                self._send(action)

    def _drained(self, key):
        others = [job for job in self.running if not job.draining and job.frozen_at is None]
        for job in self.running:
            if job.key == key and job.frozen_at is None and (self.parks or others):
                self.saved_work, job.results = self.saved_work + job.results, 0
        self.fleet.drained(key, self.now)
        self._dismiss(key)

    def _dismiss(self, key):
        for job in self.running:
            if job.key == key and job.frozen_at is None:
                self.end(job, JobState.COMPLETED, code=0)

    def _send(self, request):
        assert not self._request_out, "Only one request may be out at a time."
        self._request_out = True
        log = self.confirmations if isinstance(request, Confirm) else self.requests
        log.append((self.now, request))
        fault = self.faults.pop(0) if self.faults else ""
        if self.down and not fault:
            fault = "down"
        tell, *answer = self._act_on(request, fault)

        def deliver():
            self._request_out = False
            tell(*answer, self.now)

        self._after(self.command_time, deliver)

    def _act_on(self, request, fault):
        """The fleet's method that takes the answer, and its arguments."""
        fleet, failed = self.fleet, fault in UNANSWERED
        match request:
            case Submit(tag, size, excluded, walltime):
                answer = self._submit(tag, size, excluded, fault)
                for job in self.alive if walltime else ():
                    if job.tag == tag:
                        job.walltime = walltime
                return fleet.submitted, answer
            case AskHistory(job_ids):
                jobs = [self.jobs[job_id] for job_id in job_ids if self.jobs[job_id].state.ended]
                known = [job for job in jobs if self.now - job.ended >= self.accounting_lag]
                return fleet.history_told, OUTAGE if failed else {
                    j.id: self._status(j) for j in known
                }
            case Search(tag, size):
                answer = OUTAGE if failed else self._find(tag, size)
                if self.late and not failed and (arrival := self.late.pop(0)):
                    self._create(*arrival)
                return fleet.searched, tag, answer
            case Poll() | Confirm():
                tell = fleet.polled if isinstance(request, Poll) else fleet.confirmed
                return tell, OUTAGE if failed else {} if fault == "lie" else self.statuses()
            case Cancel(job_ids, ranges):
                ids = [*job_ids, *(f"{a}_{i}" for a, lo, hi in ranges for i in range(lo, hi + 1))]
                for job_id in ids:
                    self._cancel(job_id, fault)
                return fleet.cancelled, OUTAGE if failed else None

    def _submit(self, tag, size, excluded, fault):
        assert tag not in self.ledger
        self.ledger.add(tag)
        self.scripts.add(tag)
        if self.refusal:
            return self.refusal
        if fault == "refuse" or (self.refuses_hopeless_jobs and set(self.nodes) <= set(excluded)):
            return Rejected(Failure.REFUSED, "no such queue")
        if fault == "limit" or size > self.array_limit or len(self.alive) + size > self.job_limit:
            return Rejected(Failure.LIMIT, "too many")
        if fault == "late":
            self.late = [(tag, size)]
        elif fault == "later":
            self.late = [None, (tag, size)]
        elif fault != "down":
            self._create(tag, size, excluded)
        return OUTAGE if fault in UNANSWERED else self._find(tag, size)

    def _cancel(self, job_id, fault):
        named = [j for j in self.jobs.values() if job_id in (j.id, j.id.split("_")[0])]
        assert named
        for job in named:
            # At close, a job that is still listed after its cancel is cancelled again.
            assert job.tag in self.ledger or self.confirmations, f"{job.id} is not ours to cancel"
            if fault not in ("down", "ignore") and not job.state.ended:
                self.end(job, JobState.CANCELLED, code=143, signal="TERM")

    def _create(self, tag, size, excluded=()):
        number = len(self.jobs)
        for index in range(1, size + 1):
            job_id = f"{number}_{index}" if size > 1 else str(number)
            self.jobs[job_id] = SimJob(job_id, f"{tag}-{index}", self.now, excluded=excluded)

    def _find(self, tag, size):
        jobs = [job for job in self.jobs.values() if job.tag == tag]
        if all(job.state.ended for job in jobs):
            return None
        ids = tuple(job.id for job in jobs)
        return Accepted(ids, ids[0].split("_")[0] if size > 1 else None)


class Site:
    """The worlds of one cluster's pools, on one clock."""

    def __init__(self, *worlds):
        self.worlds = worlds
        self.target = self.budget = None
        self.reports = []
        self.most_running = 0

    def run(self, seconds, step=0.5):
        for _ in range(round(seconds / step)):
            now = self.worlds[0].now
            if self.target:
                self.target.review(now)
            for world in self.worlds:
                if self.budget:
                    self.reports += self.budget.review(now)
                world.run(step, step)
            self.most_running = max(self.most_running, sum(len(w.running) for w in self.worlds))
