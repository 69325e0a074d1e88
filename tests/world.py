"""A batch scheduler and its workers in simulated time, around a real Fleet."""

import logging
from dataclasses import dataclass

from jobqueue_core import Failure, JobState, Status
from jobqueue_core.fleet import actions
from jobqueue_core.fleet.fleet import Fleet
from jobqueue_core.fleet.policy import Policy


@dataclass
class SimJob:
    id: str
    key: str
    submitted: float
    state: JobState = JobState.PENDING
    started: float | None = None
    reason: str = ""

    @property
    def tag(self):
        return self.key.rpartition("-")[0]


class World:
    def __init__(self, queue_wait=0.0, **policy):
        self.fleet = Fleet("c", Policy(**{"max_array_size": 1000, **policy}))
        self.now = 0.0
        self.queue_wait = queue_wait
        self.jobs = {"stranger": SimJob("stranger", "x-1-1", 0, JobState.HELD)}
        self.ledger, self.tickets = set(), set()
        self.requests, self.reports, self.drains, self.late = [], [], [], []
        self.faults = []
        """What befalls the next requests, one each."""
        self.down = False
        self.busy = True
        self.keeps_history = True
        self.job_limit = self.array_limit = 10**9
        self.prologue_fails = self.unreachable = False
        self.most_alive = 0

    @property
    def alive(self):
        return [j for j in self.jobs.values() if not j.state.ended and j.id != "stranger"]

    @property
    def running(self):
        return [job for job in self.alive if job.state is JobState.RUNNING]

    @property
    def warnings(self):
        return [report.message for report in self.reports if report.level >= logging.WARNING]

    def asked(self, kind):
        return [(at, request) for at, request in self.requests if isinstance(request, kind)]

    def run(self, seconds, step=0.5):
        end = self.now + seconds
        while self.now < end:
            self.fleet.demand(self.now, busy=self.busy)
            while decided := self.fleet.decide(self.now):
                for action in decided:
                    self._carry_out(action)
            self.most_alive = max(self.most_alive, len(self.alive))
            self.now += step
            self._advance()

    def end(self, job, state, *, code=None, signal="", reason=""):
        """Without a code, the script had no chance to leave a mark."""
        was_running, job.state, job.reason = job.state is JobState.RUNNING, state, reason
        if was_running:
            self.fleet.staffed(job.key, (), self.now)
            if code is not None:
                self.fleet.exited(job.key, code, signal, self.now)

    def _advance(self):
        walltime = self.fleet.policy.walltime
        for job in self.alive:
            if job.state is JobState.PENDING and self.now - job.submitted >= self.queue_wait:
                job.state, job.started = JobState.RUNNING, self.now
                self.fleet.started(job.key, self.now, self.now)
                if job.tag not in self.tickets or self.prologue_fails:
                    self.end(job, JobState.COMPLETED, code=int(self.prologue_fails))
                elif not self.unreachable:
                    count = self.fleet.policy.workers_per_job
                    self.fleet.staffed(job.key, tuple(map(str, range(count))), self.now)
            elif job.state is JobState.RUNNING and walltime and self.now - job.started >= walltime:
                self.end(job, JobState.TIMEOUT)

    def _carry_out(self, action):
        match action:
            case actions.Report():
                self.reports.append(action)
            case actions.Revoke(tag):
                self.tickets.discard(tag)
            case actions.Forget(tag):
                self.tickets.discard(tag)
                self.ledger.remove(tag)
            case actions.Drain(key) | actions.Dismiss(key):
                if isinstance(action, actions.Drain):
                    self.drains.append((self.now, action))
                    self.fleet.drained(key, self.now)
                for job in self.running:
                    if job.key == key:
                        self.end(job, JobState.COMPLETED, code=0)
            case _:
                self.requests.append((self.now, action))
                self._answer(action, self.faults.pop(0) if self.faults else "down" * self.down)

    def _answer(self, request, fault):
        fleet, outage = self.fleet, actions.Rejected(Failure.OUTAGE, "no answer")
        failed = fault in ("down", "lost", "late", "later")
        match request:
            case actions.Submit(tag, size):
                assert tag not in self.ledger
                self.ledger.add(tag)
                self.tickets.add(tag)
                if fault == "refuse":
                    answer = actions.Rejected(Failure.REFUSED, "no such queue")
                elif (
                    fault == "limit"
                    or size > self.array_limit
                    or len(self.alive) + size > self.job_limit
                ):
                    answer = actions.Rejected(Failure.LIMIT, "too many")
                else:
                    if fault in ("late", "later"):
                        self.late = [None] * (fault == "later") + [(tag, size)]
                    elif fault != "down":
                        self._create(tag, size)
                    answer = outage if failed else self._find(tag, size)
                fleet.submitted(answer, self.now)
            case actions.Search(tag, size):
                fleet.searched(tag, outage if failed else self._find(tag, size), self.now)
                if self.late and not failed and (arrival := self.late.pop(0)):
                    self._create(*arrival)
            case actions.Poll():
                shown = [j for j in self.jobs.values() if self.keeps_history or not j.state.ended]
                statuses = {job.id: Status(job.state, job.reason) for job in shown}
                fleet.polled(outage if failed else {} if fault == "lie" else statuses, self.now)
            case actions.Cancel(job_ids, ranges):
                ids = [*job_ids, *(f"{a}_{i}" for a, lo, hi in ranges for i in range(lo, hi + 1))]
                for job_id in ids:
                    doomed = [j for j in self.jobs.values() if job_id in (j.id, j.id.split("_")[0])]
                    assert doomed
                    for job in doomed:
                        assert job.tag in self.ledger, f"{job.id} is not ours to cancel"
                        if fault != "down" and not job.state.ended:
                            self.end(job, JobState.CANCELLED, code=143, signal="TERM")
                fleet.cancelled(outage if failed else None, self.now)

    def _create(self, tag, size):
        number = len(self.jobs)
        for index in range(1, size + 1):
            job_id = f"{number}_{index}" if size > 1 else str(number)
            self.jobs[job_id] = SimJob(job_id, f"{tag}-{index}", self.now)

    def _find(self, tag, size):
        jobs = [job for job in self.jobs.values() if job.tag == tag]
        if all(job.state.ended for job in jobs):
            return None
        ids = tuple(job.id for job in jobs)
        return actions.Accepted(ids, ids[0].split("_")[0] if size > 1 else None)
