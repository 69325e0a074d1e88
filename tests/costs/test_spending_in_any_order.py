"""Starts, larger grants, pre-emptions, outages and read errors in any order, under a budget."""

import math

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from world import Site, World

from jobqueue_core import JobState
from jobqueue_core.costs.budget import Budget

FAULTS = ["", "limit", "down", "lost", "late", "later"]


class UnderABudget(RuleBasedStateMachine):
    @initialize(
        core_hours=st.sampled_from([1, 5, 40]),
        pools=st.lists(st.sampled_from([(1, 1), (1, 64), (4, 8), (8, 8)]), min_size=1, max_size=2),
        walltime=st.sampled_from([None, 200, 86400]),
        can_shorten=st.booleans(),
        tells=st.booleans(),
        command_time=st.sampled_from([0, 1]),
        drain_time=st.sampled_from([0, 3, 60]),
        start_up=st.sampled_from([0, 3]),
    )
    def begin(self, core_hours, pools, tells, start_up, **setup):
        self.limit, self.site = core_hours * 3600, Site()
        for number, (asked, granted) in enumerate(pools):
            world = World(name=f"p{number}", cores_per_job=asked, **setup)
            world.grant, world.start_up, world.parks = granted, start_up, True
            world.tells_times = world.tells_costs = tells
            self.site.worlds += (world,)
        self.site.budget = Budget([world.fleet for world in self.site.worlds], core_hours)

    def pool(self, pick):
        return self.site.worlds[pick % len(self.site.worlds)]

    @rule(pick=st.integers(0, 1), jobs=st.integers(0, 12))
    def scale(self, pick, jobs):
        self.pool(pick).fleet.reset()
        self.pool(pick).fleet.scale(jobs)
        self.site.run(0.5)

    @rule(seconds=st.sampled_from([0.5, 2, 11, 70]))
    def wait(self, seconds):
        self.site.run(seconds)

    @rule(pick=st.integers(0, 1), faults=st.lists(st.sampled_from(FAULTS), max_size=4))
    def spoil_requests(self, pick, faults):
        self.pool(pick).faults = faults

    @rule(pick=st.integers(0, 1), jobs=st.integers(1, 6), seconds=st.sampled_from([11, 40]))
    def submit_as_an_outage_begins(self, pick, jobs, seconds):
        world = self.pool(pick)
        world.faults, world.down = ["lost"], True
        world.fleet.scale(world.fleet.summary().target + jobs)
        self.site.run(seconds)

    @rule(trouble=st.sampled_from(["", "outage", "read errors"]), wait=st.sampled_from([0, 5, 60]))
    def change_weather(self, trouble, wait):
        for world in self.site.worlds:
            world.down, world.files_unreadable = trouble == "outage", trouble == "read errors"
            world.queue_wait = wait

    @rule(pick=st.integers(0, 99), how=st.sampled_from(["kill", "requeue", "preempt", "grace"]))
    def strike(self, pick, how):
        world = self.pool(pick)
        if not world.running or (world.down and how != "kill"):
            return
        job = world.running[pick % len(world.running)]
        if how == "kill":
            world.end(job, JobState.FAILED, reason="NODE_FAIL")
        elif how == "requeue":
            world.end(job, JobState.PENDING, code=143, signal="TERM")
        else:
            world.preempt(job, grace=40 if how == "grace" else 0)

    @invariant()
    def the_spending_is_within_the_budget(self):
        assert sum(world.billed for world in self.site.worlds) <= self.limit

    @invariant()
    def no_job_is_forgotten(self):
        for world in self.site.worlds:
            assert {job.tag for job in world.alive} <= world.ledger

    def teardown(self):
        for world in self.site.worlds:
            world.faults, world.down, world.files_unreadable = [], False, False
            world.drain_time = 0
        self.site.run(150)
        for world in self.site.worlds:
            # A job near its end has its replacement beside it.
            staying = [job for job in world.alive if (job.deadline or math.inf) > world.now + 150]
            assert len(staying) <= world.fleet.summary().target
            world.fleet.close(world.now)
        self.site.run(30)
        self.the_spending_is_within_the_budget()
        for world in self.site.worlds:
            assert (world.alive, world.ledger) == ([], set())


TestUnderABudget = UnderABudget.TestCase
TestUnderABudget.settings = settings(max_examples=120, stateful_step_count=25)
