"""Faults, deaths and rescaling in any order, also during a command and during a drain."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from world import World

from jobqueue_core import JobState


class AnyOrder(RuleBasedStateMachine):
    @initialize(
        arrays=st.sampled_from([1, 3, 1000]),
        workers=st.sampled_from([1, 3]),
        walltime=st.sampled_from([None, 90]),
        history=st.booleans(),
        command_time=st.sampled_from([0, 1, 4]),
        drain_time=st.sampled_from([0, 3, 40]),
        tells=st.booleans(),
        nodes=st.sampled_from(["a", "abc"]),
        refuses=st.booleans(),
    )
    def begin(
        self, arrays, workers, walltime, history, command_time, drain_time, tells, nodes, refuses
    ):
        abilities = {"can_exclude": tells, "can_ask_history": tells}
        self.world = World(
            max_array_size=arrays, workers_per_job=workers, walltime=walltime, **abilities
        )
        self.world.parks, self.world.tells_times = True, tells
        self.world.nodes, self.world.refuses_hopeless_jobs = nodes, refuses
        self.world.command_time, self.world.drain_time = command_time, drain_time
        self.world.keeps_history = history

    @rule(jobs=st.integers(0, 8), capped=st.booleans())
    def scale(self, jobs, capped):
        self.world.fleet.reset()
        self.world.fleet.scale(jobs, jobs if capped else float("inf"))
        self.world.run(0.5)

    @rule(seconds=st.sampled_from([0.5, 2, 11, 70]))
    def wait(self, seconds):
        self.world.run(seconds)

    @rule(
        faults=st.lists(
            st.sampled_from(["", "refuse", "limit", "down", "lost", "late", "later", "lie"]),
            max_size=4,
        )
    )
    def spoil_requests(self, faults):
        self.world.faults = faults

    @rule(
        down=st.booleans(),
        failing=st.booleans(),
        busy=st.booleans(),
        wait=st.sampled_from([0, 5, 200]),
        bad_nodes=st.sets(st.sampled_from("ab")),
        epilog=st.sampled_from([0, 30]),
    )
    def change_weather(self, down, failing, busy, wait, bad_nodes, epilog):
        world = self.world
        world.bad_nodes, world.epilog = bad_nodes, epilog
        world.down, world.prologue_fails, world.busy, world.queue_wait = down, failing, busy, wait

    @rule(
        pick=st.integers(0, 99),
        how=st.sampled_from(
            ["cancel", "kill", "requeue", "stick", "restart", "preempt", "grace", "suspend", "warn"]
        ),
    )
    def strike(self, pick, how):
        world = self.world
        if not world.alive:
            return
        job = world.alive[pick % len(world.alive)]
        if how == "cancel":
            world.end(job, JobState.CANCELLED, code=143, signal="TERM")
        elif how == "kill":
            world.end(job, JobState.FAILED, reason="NODE_FAIL")
        elif how == "requeue":
            world.end(job, JobState.PENDING, code=143, signal="TERM")
        elif how == "stick" and job.state is JobState.PENDING:
            job.state = JobState.STUCK
        elif job.state is not JobState.RUNNING:
            return
        elif how in ("preempt", "grace"):
            world.preempt(job, grace=40 if how == "grace" else 0)
        elif how == "suspend":
            world.suspend(job)
        elif how == "warn":
            world.fleet.signalled(job.key, "USR1", world.now)
        else:
            world.fleet.workers_changed(job.key, (), world.now)
            world.fleet.workers_changed(job.key, ("0", "1", "2"), world.now)

    @invariant()
    def no_job_is_forgotten(self):
        assert {job.tag for job in self.world.alive} <= self.world.ledger

    def teardown(self):
        world, fleet = self.world, self.world.fleet
        world.faults, world.queue_wait = [], 0
        world.command_time = world.drain_time = 0
        world.down, world.prologue_fails, world.busy = False, False, True
        world.bad_nodes, world.epilog = set(), 0
        world.run(450, step=2)  # The consequences of earlier faults play out.
        if any(set(world.nodes) <= set(job.excluded) for job in world.alive):
            world.run(3600, step=20)  # Until then, that job looks like one in a busy queue.
        fleet.reset()
        counts = []
        for _ in range(12):
            world.run(7, step=1)
            counts.append((len(world.running), len(world.alive)))
        assert (fleet.summary().target, fleet.summary().target) in counts
        assert fleet.summary().stop_reason is None
        fleet.close(world.now)
        world.run(5)
        assert (world.alive, world.ledger, fleet.summary().empty) == ([], set(), True)
        assert world.jobs["stranger"].state is JobState.HELD


class LeftToFinish(AnyOrder):
    """The site stays as it is, with its long waits and bad nodes, and the user only waits."""

    def teardown(self):
        world, fleet = self.world, self.world.fleet
        world.down, world.busy, world.drain_time = False, True, min(3, world.drain_time)
        if not fleet.summary().target:
            fleet.scale(1)
        goal, end = world.saved_work + 200, world.now + 3 * 3600

        def is_over():
            done = world.saved_work + sum(job.results for job in world.running)
            return done >= goal or (fleet.summary().stopped and not world.running)

        while not is_over() and world.now < end:
            world.run(60, step=2)
        assert is_over()
        world.run(1)
        if reason := fleet.summary().stop_reason:
            assert reason.message in world.warnings


class ClosedAtAnyMoment(AnyOrder):
    """The close comes with commands and drains still under way."""

    def teardown(self):
        world = self.world
        world.faults, world.late, world.down = [], [], False
        world.fleet.close(world.now)
        world.run(120)
        assert (world.alive, world.ledger) == ([], set())
        assert world.fleet.summary().closed


TestClosedAtAnyMoment = ClosedAtAnyMoment.TestCase
TestClosedAtAnyMoment.settings = settings(max_examples=200, stateful_step_count=20)
TestLeftToFinish = LeftToFinish.TestCase
TestLeftToFinish.settings = settings(max_examples=150, stateful_step_count=20)
TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=200, stateful_step_count=30)
