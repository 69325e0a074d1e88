"""Deadlines that move, pre-emption, warnings and suspension, in the simulated world."""

import pytest
from world import World

from jobqueue_core import Interruption, JobState
from jobqueue_core.fleet import AskHistory, Cause, Poll, Submit


def busy_site(jobs=1, ceiling=float("inf"), seconds=5, **setup):
    world = World(**setup)
    world.parks = world.tells_times = True
    world.fleet.scale(jobs, ceiling)
    world.run(seconds)
    return world


def ended(world):
    return [job for job in world.jobs.values() if job.state.ended]


@pytest.mark.parametrize(
    ("jobs", "ceiling", "walltime", "wait"),
    [(2, float("inf"), 60, 70), (2, float("inf"), 120, 50), (2, 2, 120, 30), (1, 1, 7200, 20000)],
)
def test_a_gap_between_jobs_loses_nothing(jobs, ceiling, walltime, wait):
    world = busy_site(jobs, ceiling, walltime=walltime, drain_time=2)
    world.queue_wait = wait
    world.run(4 * (walltime + wait), walltime / 240)
    assert len(ended(world)) >= 3 * jobs
    assert (world.lost_work, world.warnings) == (0, [])


def test_with_a_place_for_results_jobs_use_their_time():
    world = busy_site(2, 2, 600, walltime=120, queue_wait=30)
    assert len(ended(world)) >= 6
    assert {round(job.ended - job.started) for job in ended(world)} == {105}


def test_much_to_park_starts_the_drain_sooner():
    world = busy_site(walltime=600)
    world.parks = 100
    world.run(600)
    ((at, drain),) = world.drains
    assert drain.leave_by - drain.finish_by == 100
    assert at <= drain.finish_by


def test_an_idle_cluster_parks_and_is_not_renewed():
    world = busy_site(2, walltime=60)
    world.busy = False
    world.run(600)
    assert (world.alive, len(world.asked(Submit)), world.lost_work) == ([], 1, 0)


@pytest.mark.parametrize("walltime", [None, 1800])
def test_what_cannot_be_parked_keeps_its_jobs_until_the_idle_limit(walltime):
    world = busy_site(2, walltime=walltime, idle_limit=7200)
    world.busy, world.parks, world.unparkable = False, False, "9 GiB of results."
    world.run(7100, 5)
    assert len(world.running) >= 2
    (warning,) = world.warnings
    assert "2:00:00 (idle_limit), because they hold 9 GiB" in warning
    world.run(7200, 5)
    assert (world.alive, world.drains[-1][1].cause, len(world.warnings)) == ([], Cause.IDLE, 2)
    world.busy = True
    world.run(1)
    assert len(world.running) == 2


def test_a_wait_in_the_queue_is_not_idle_time():
    world = World(queue_wait=500, idle_limit=100)
    world.busy = False
    world.fleet.scale(1)
    world.run(590)
    assert len(world.running) == 1


@pytest.mark.parametrize("walltime", [600, 86400])
@pytest.mark.parametrize("after", range(300, 316, 3))
def test_a_preempted_job_is_drained_in_its_grace_time(walltime, after):
    world = busy_site(seconds=after, walltime=walltime, drain_time=10)
    (job,) = world.running
    world.preempt(job, grace=40)
    world.run(60)
    ((at, drain),) = world.drains
    assert at + 10 < drain.finish_by < drain.leave_by < after + 40
    assert (drain.cause, job.state, world.lost_work) == (Cause.INTERRUPTION, JobState.COMPLETED, 0)
    assert len(world.running) == 1


def test_a_preemption_during_a_drain_shortens_it():
    world = busy_site(2, walltime=86400, drain_time=1000)
    world.fleet.scale(1)
    world.run(1)
    world.preempt(next(job for job in world.running if job.draining), grace=40)
    world.run(60)
    assert world.drains[0][1].leave_by > 600 > 46 > world.drains[-1][1].leave_by
    assert world.lost_work == 0


@pytest.mark.parametrize("options", [{}, {"drain_margin": 900}])
@pytest.mark.parametrize("granted", [300, 7200])
def test_a_job_is_drained_by_the_time_that_it_was_really_given(granted, options):
    world = busy_site(0, walltime=3600, **options)
    world.granted = granted
    world.fleet.scale(1)
    world.run(granted + 10)
    first = ended(world)[0]
    assert first.state is JobState.COMPLETED
    assert first.ended - first.started > max(0.3 * granted, granted - 1000)
    assert world.fleet.jobs()[0].deadline == first.deadline


@pytest.mark.parametrize("apart", [20, 3700])
def test_preemption_by_deletion_never_stops_the_fleet_nor_blames_a_task(apart):
    world = busy_site()
    for _ in range(12):
        world.preempt(world.running[0])
        world.run(apart, 2)
    assert (len(world.running), world.fleet.summary().stop_reason) == (1, None)
    assert {eviction.cause for eviction in world.evictions} == {Cause.INTERRUPTION}
    assert world.warnings[0] == "Job 1 was pre-empted."
    assert len(world.warnings) == (1 if apart == 20 else 12)


def test_cancellations_an_hour_apart_do_not_add_up():
    world = busy_site()
    world.queue_wait = 1e9
    for _ in range(4):
        world.end(world.alive[0], JobState.CANCELLED, code=143, signal="TERM")
        world.run(3600, 5)
    assert (len(world.alive), world.fleet.summary().stop_reason) == (1, None)


def test_a_warning_signal_starts_the_drain():
    world = busy_site(walltime=3600)
    for _ in range(5):
        world.fleet.signalled(world.running[0].key, "USR1", world.now)
        world.run(15)
    assert [drain.urgent for _, drain in world.drains] == [True] * 5
    assert (len(world.running), world.lost_work, world.warnings) == (1, 0, [])


def test_a_warning_that_comes_before_any_worker_is_a_failed_start():
    world = World()
    world.unreachable = True
    world.fleet.scale(1)
    for _ in range(3):
        world.run(2)
        world.fleet.signalled(world.running[0].key, "USR1", world.now)
    world.run(2)
    assert "warned by SIGUSR1 before any worker" in world.fleet.summary().stop_reason.message


@pytest.mark.parametrize(("suspended", "words"), [(True, "suspended"), (False, "not answered")])
def test_a_frozen_job_is_given_up_within_two_minutes(suspended, words):
    world = busy_site(2, seconds=300)
    victim = world.running[0]
    world.suspend(victim)
    if not suspended:
        victim.interruption = None
    world.run(90)
    assert [(each.key, each.cause) for each in world.evictions] == [
        (victim.key, Cause.INTERRUPTION)
    ]
    assert (victim.state, len(world.running)) == (JobState.CANCELLED, 2)
    (warning,) = world.warnings
    assert words in warning


def test_a_short_suspension_is_sat_out():
    world = busy_site(seconds=300)
    (job,) = world.running
    world.suspend(job)
    world.run(30)
    job.interruption = job.frozen_at = None
    world.run(300)
    assert (world.running, world.warnings) == ([job], [])


def test_jobs_in_the_sites_epilogue_count_against_a_maximum():
    world = busy_site(0)
    world.epilog = 30
    for _ in range(3):
        world.fleet.scale(2, 2)
        while len(world.running) < 2:
            world.run(1)
        world.fleet.scale(0, 2)
        world.run(4)
    assert world.most_listed == 2
    assert world.now < 120


@pytest.mark.parametrize("lag", [30, 300])
def test_a_job_that_was_never_listed_gets_minutes(lag):
    world = World(queue_wait=400)
    world.listed_after = lag
    world.fleet.scale(1)
    world.run(420)
    assert (len(world.asked(Submit)), len(world.running), world.warnings) == (1, 1, [])


def test_a_job_that_is_never_listed_is_replaced_in_the_end():
    world = World(queue_wait=1e9)
    world.listed_after = 1e9
    world.fleet.scale(1)
    world.run(450)
    assert len(world.asked(Submit)) == 2


@pytest.mark.parametrize(("lag", "words"), [(15, "its node failed"), (1e9, "killed from outside")])
def test_the_accounting_is_asked_sparingly_about_a_forgotten_job(lag, words):
    world = busy_site(3, can_ask_history=True)
    world.keeps_history, world.accounting_lag = False, lag
    for job in world.running[:2]:
        job.interruption = Interruption.NODE_FAILED
        world.end(job, JobState.FAILED)
    world.run(600)
    assert words in world.warnings[0]
    assert 1 <= len(world.asked(AskHistory)) <= 3
    assert len(world.running) == 3


def test_polls_stay_gentle_where_they_must_catch_a_grace_time():
    assert 38 <= len(busy_site(100, seconds=600, walltime=86400).asked(Poll)) <= 42


def test_jobs_that_are_requeued_while_they_start_are_replaced():
    world = World(walltime=600)
    world.start_up = 20
    world.fleet.scale(1)
    for _ in range(6):
        world.run(10)
        for job in world.running:
            world.end(job, JobState.PENDING, code=143, signal="TERM")
        world.run(25)
        for job in world.running:
            world.end(job, JobState.PENDING, code=143, signal="TERM")
    world.run(200)
    assert (world.fleet.summary().stop_reason, len(world.running), len(world.alive)) == (None, 1, 1)


@pytest.mark.parametrize("jobs", [1, 5])
def test_workers_that_gave_up_while_this_process_was_busy_are_no_failed_starts(jobs):
    world = World(walltime=600, startup_timeout=90)
    world.start_up = 20
    world.fleet.scale(jobs)
    for _ in range(4):
        world.run(1)
        world.now += 100  # The fleet gets no turn.
        world.fleet.stalled(100, world.now)
        for job in world.running:
            world.end(job, JobState.FAILED, code=1)
        world.run(15)
    world.run(400)
    assert (world.fleet.summary().stop_reason, len(world.running)) == (None, jobs)
    assert len(world.jobs) > 4 * jobs


@pytest.mark.parametrize("turn", [90, 300])
def test_under_gang_scheduling_a_job_gets_to_run_for_many_turns(turn):
    world = World(walltime=86400)
    world.fleet.scale(1)
    for _ in range(12):
        world.run(turn, 2)
        suspended = world.running
        for job in suspended:
            world.suspend(job)
        world.run(turn, 2)
        for job in suspended:
            job.interruption = job.frozen_at = None
    assert max(job.results for job in world.running) >= 8 * turn
    assert world.fleet.summary().stop_reason is None


@pytest.mark.parametrize(("target", "left"), [(2, 3), (0, 0)])
def test_scaling_down_waits_for_a_shuffle_unless_it_is_to_zero(target, left):
    world = busy_site(3, seconds=100)
    world.shuffling = True
    world.fleet.scale(target)
    world.run(60)
    assert (len(world.running), world.fleet.has_leaving_jobs) == (left, left > 0)
    world.shuffling = False
    world.run(60)
    assert len(world.running) == target
