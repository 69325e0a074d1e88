import itertools

import pytest
from world import World

from jobqueue_core import JobState, SubmitError
from jobqueue_core.fleet import Cancel, Poll, Submit


def scaled(jobs, seconds=1, **setup):
    world = World(**setup)
    world.fleet.scale(jobs)
    world.run(seconds)
    return world


def sizes(world):
    return [request.size for _, request in world.asked(Submit)]


def gaps(world, kind):
    return [b[0] - a[0] for a, b in itertools.pairwise(world.asked(kind))]


def test_many_jobs_are_one_submission_one_poll_and_one_cancel():
    world = scaled(500, 5, queue_wait=1e9)
    world.fleet.close(world.now)
    world.run(1)
    assert [request for _, request in world.requests] == [
        Submit("c-1", 500),
        Poll(("1",)),
        Cancel(("1",)),
    ]


def test_arrays_are_split_at_the_maximum():
    assert sizes(scaled(25, max_array_size=10)) == [10, 10, 5]


def test_an_unknown_maximum_is_found_by_halving_without_a_warning():
    world = World()
    world.array_limit = 100
    world.fleet.scale(500)
    world.run(1)
    assert (len(world.alive), world.warnings) == (500, [])
    assert len(sizes(world)) < 20


def test_a_limit_that_passes_warns_once_and_the_target_is_reached_later():
    world = World()
    world.job_limit = 7
    world.fleet.scale(20)
    world.run(600)
    assert (len(world.alive), len(world.warnings)) == (7, 1)
    assert gaps(world, Submit)[-1] == 60
    world.job_limit = 99
    world.run(61)
    assert len(world.running) == 20


def test_the_cap_on_queued_jobs_holds_until_the_target_is_reached():
    world = World(queue_wait=30, max_queued_jobs=100)
    world.fleet.scale(200)
    for _ in range(70):
        world.run(1)
        assert len(world.alive) - len(world.running) <= 100
    assert len(world.running) == 200


def test_a_refusal_is_not_repeated_until_the_next_scale():
    world = World()
    world.faults = ["refuse", "refuse"]
    world.fleet.scale(2)
    world.run(600)
    assert (sizes(world), world.fleet.summary().stop_reason.error) == ([2, 1], SubmitError)
    world.fleet.reset()
    world.run(1)
    assert len(world.running) == 2


def test_a_refused_array_is_tried_as_plain_jobs():
    world = World()
    world.faults = ["refuse"]
    world.fleet.scale(3)
    world.run(1)
    assert (sizes(world), len(world.running)) == ([3, 1, 1, 1], 3)
    (warning,) = world.warnings
    assert "An array was refused" in warning


def test_an_outage_warns_once_and_keeps_accepted_jobs():
    world = scaled(2)
    world.down = True
    world.fleet.scale(4)
    world.run(300)
    assert (len(world.running), len(world.warnings)) == (2, 1)
    assert len(world.requests) < 30
    world.down = False
    world.run(61)
    assert len(world.running) == len(world.jobs) - 1 == 4


@pytest.mark.parametrize("fault", ["lost", "late"])
def test_a_lost_answer_is_neither_doubled_nor_lost(fault):
    world = World()
    world.faults = [fault, "down"]
    world.fleet.scale(3)
    world.run(60)
    assert (sizes(world), len(world.running)) == ([3], 3)
    assert all(job.workers for job in world.seen.values())


@pytest.mark.parametrize(("fault", "can_search", "wait"), [("later", True, 99), ("lost", False, 5)])
def test_a_job_that_cannot_be_found_in_time_never_works(fault, can_search, wait):
    world = World(queue_wait=wait, can_search=can_search)
    world.faults = [fault]
    world.fleet.scale(1)
    world.run(120)
    assert [job.key for job in world.alive] == ["c-2-1"]


def test_queued_jobs_go_before_running_ones_and_in_ranges():
    world = scaled(2)
    world.queue_wait = 1e9
    world.fleet.scale(10)
    world.run(1)
    world.fleet.scale(4)
    world.run(1)
    assert world.asked(Cancel)[0][1] == Cancel((), (("3", 3, 8),))
    world.fleet.scale(1, leave_first=["c-1-2"])
    world.run(1)
    assert [job.key for job in world.alive] == ["c-1-1"]
    assert world.jobs["1_2"].state is JobState.COMPLETED


def test_polls_keep_their_floor_and_slow_down_while_nothing_changes():
    world = scaled(3, 600)
    assert (gaps(world, Poll)[0], gaps(world, Poll)[-1]) == (10, 60)
    world.end(world.running[0], JobState.FAILED, reason="NODE_FAIL")
    world.run(11)
    assert len(world.running) == 3
    assert min(gaps(world, Poll)) == 10


def test_a_job_that_works_is_kept_however_long_its_id_stays_unknown():
    world = World(walltime=3600)
    world.faults, world.down = ["lost"], True
    world.fleet.scale(1)
    world.run(900)
    world.down = False
    world.run(200)
    assert (len(world.asked(Submit)), len(world.seen), world.lost_work) == (1, 1, 0)
