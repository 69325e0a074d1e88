import pytest
from world import World

from jobqueue_core import JobFailedError, JobState
from jobqueue_core.fleet import Submit


@pytest.fixture
def world():
    world = World(workers_per_job=8)
    world.fleet.scale(2)
    return world


@pytest.mark.parametrize(
    ("state", "ending", "words"),
    [
        (JobState.CANCELLED, {"code": 143, "signal": "TERM"}, "was cancelled from outside"),
        (JobState.FAILED, {"reason": "PREEMPTED"}, "ended (PREEMPTED)"),
        (JobState.FAILED, {"code": 137, "reason": "OUT_OF_MEMORY"}, "OUT_OF_MEMORY, exit code 137"),
        (JobState.PENDING, {"code": 143, "signal": "TERM"}, "was requeued"),
        (JobState.FAILED, {"code": 1}, "failed (exit code 1)"),
        (JobState.COMPLETED, {"code": 0}, "quit unasked"),
    ],
)
@pytest.mark.parametrize("wait", [0, 30])
def test_a_death_is_explained_and_replaced(world, state, ending, words, wait):
    world.run(5)
    world.queue_wait = wait
    victim = world.running[0]
    victim.submitted = world.now
    world.end(victim, state, **ending)
    world.run(60)
    assert len(world.alive) == len(world.running) == 2
    assert victim not in world.alive
    (warning,) = world.warnings
    assert words in warning


def test_without_a_status_hook_a_silent_death_is_noticed_too():
    world = World(can_poll=False)
    world.fleet.scale(1)
    world.run(5)
    world.end(world.running[0], JobState.FAILED)
    world.run(32)
    assert [job.key for job in world.running] == ["c-2-1"]


def test_replacing_can_be_turned_off():
    world = World(replace=False)
    world.fleet.scale(2)
    world.run(5)
    world.end(world.running[0], JobState.FAILED, code=1)
    world.run(60)
    assert (len(world.jobs) - 1, world.fleet.summary().viable_jobs) == (2, 1)
    assert "replace=False" in world.fleet.summary().stop_reason.message


def test_a_restart_is_no_death(world):
    world.run(5)
    world.fleet.workers_changed("c-1-1", (), world.now)
    world.run(120)
    world.fleet.workers_changed("c-1-1", tuple("01234567"), world.now)
    world.run(1200)
    assert (len(world.asked(Submit)), world.warnings) == (1, [])


def test_a_job_that_stays_short_of_workers_is_replaced(world):
    world.run(5)
    world.fleet.workers_changed("c-1-1", ("0",), world.now)
    world.run(602)
    assert "1 of its 8 workers" in world.warnings[0]
    assert [drain.key for _, drain in world.drains] == ["c-1-1"]
    assert [job.key for job in world.running] == ["c-1-2", "c-2-1"]


@pytest.mark.parametrize(
    ("faults", "wait"), [(["down"] * 50, 1e9), (["lie", ""] * 25, 1e9), (["lie"] * 50, 0)]
)
def test_a_bad_poll_kills_nothing(world, faults, wait):
    world.queue_wait = wait
    world.run(1)
    world.faults = faults
    world.run(500)
    assert len(world.alive) == len(world.jobs) - 1 == 2


def test_repeated_cancellations_stop_the_fleet_and_one_sweep_counts_once(world):
    for _ in range(3):
        world.run(15)
        assert len(world.running) == 2
        for job in world.running:
            world.end(job, JobState.CANCELLED, code=143, signal="TERM")
    world.run(60)
    assert not world.alive
    assert "somebody wants these jobs gone" in world.fleet.summary().stop_reason.message


def test_failing_starts_stop_the_fleet_and_its_queue(world):
    world.prologue_fails = True
    world.run(600)
    assert len(world.jobs) - 1 == 4
    assert (world.fleet.summary().stop_reason.error, world.fleet.summary().viable_jobs) == (
        JobFailedError,
        0,
    )


def test_one_bad_node_does_not_stop_the_fleet(world):
    world.unreachable = True
    world.fleet.scale(10)
    world.run(1)
    for job in world.running[:4]:
        world.end(job, JobState.FAILED, code=1)
    world.run(5)
    assert world.fleet.summary().stop_reason is None
    world.fleet.workers_changed(world.running[0].key, ("0",), world.now)
    world.run(1)
    assert len(world.running) == 10


@pytest.mark.parametrize(("state", "code"), [(JobState.FAILED, 1), (JobState.COMPLETED, 0)])
def test_jobs_that_keep_ending_after_they_connect_stop_the_fleet(world, state, code):
    for _ in range(20):
        world.run(5)
        for job in world.running:
            world.end(job, state, code=code)
    assert "keep ending" in world.fleet.summary().stop_reason.message


def test_a_job_with_no_worker_is_given_up_at_the_startup_limit(world):
    world.unreachable = True
    world.run(599)
    assert not world.warnings
    world.run(3)
    assert "interface=" in world.fleet.summary().stop_reason.message
    assert not world.alive


def test_a_hold_is_trouble_only_while_it_lasts(world):
    world.queue_wait = 1e9
    world.run(100)
    assert not world.warnings
    for job in world.alive:
        job.state = JobState.HELD
    world.run(70)
    assert (
        "held" in world.fleet.summary().stop_reason.message,
        world.fleet.summary().viable_jobs,
    ) == (True, 0)
    for job in world.alive:
        job.state, world.queue_wait = JobState.PENDING, 0
    world.run(1)
    assert (world.fleet.summary().stop_reason, len(world.running), len(world.jobs)) == (None, 2, 3)


def test_a_dead_job_that_is_given_up_before_its_verdict_is_still_evicted():
    """Otherwise the tasks that it ran would go on waiting for that verdict."""
    world = World(poll_interval=60)
    world.fleet.scale(1)
    world.run(5)
    (job,) = world.running
    world.end(job, JobState.FAILED, code=143, signal="TERM")
    world.fleet.exited(job.key, 143, "TERM", world.now)
    world.fleet.scale(0)
    world.run(120)
    assert [eviction.key for eviction in world.evictions] == [job.key]
