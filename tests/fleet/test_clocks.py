"""A node's or the batch scheduler's clock that is not ours."""

import pytest
from world import World

OFF = [-3600, -900, 0, 900, 3600]


def first_drain(walltime, granted, queue_wait=0, can_poll=True, **site):
    """Seconds into the first job at which it is drained, and the work that is lost."""
    world = World(queue_wait=queue_wait, walltime=walltime, can_poll=can_poll)
    vars(world).update(site, granted=granted, tells_times=True, parks=True)
    world.fleet.scale(1, 1)
    world.run(queue_wait + granted + 10, step=2)
    return world.drains[0][0] - queue_wait, world.lost_work


@pytest.mark.parametrize("queue_wait", [0, 1500])
@pytest.mark.parametrize("clock", ["node_clock", "scheduler_clock"])
@pytest.mark.parametrize("off", OFF)
@pytest.mark.parametrize("walltime", [None, 1200, 3000])
def test_a_job_is_drained_just_before_its_true_end(walltime, off, clock, queue_wait):
    at, lost = first_drain(walltime, 1200, queue_wait, **{clock: off})
    assert (at, lost) == (pytest.approx(1080, abs=6), 0)


@pytest.mark.parametrize("off", OFF)
def test_the_nodes_clock_is_checked_with_no_status_hook(off):
    at, lost = first_drain(1200, 1200, 1500, can_poll=False, node_clock=off)
    assert (at, lost) == (pytest.approx(1080, abs=6), 0)


@pytest.mark.parametrize("off", OFF)
def test_a_deadline_without_a_start_never_delays_the_drain(off):
    at, lost = first_drain(600, 600, scheduler_clock=off, tells_starts=False)
    assert (at, lost) == (pytest.approx(540, abs=6), 0)


@pytest.mark.parametrize("off", OFF)
def test_a_grace_time_is_as_long_on_any_clock(off):
    world = World(walltime=3600, drain_time=1000)
    world.tells_times, world.scheduler_clock = True, off
    world.fleet.scale(1)
    world.run(100)
    world.preempt(world.running[0], grace=60)
    world.run(30)
    assert 140 < world.drains[-1][1].leave_by < 160


def test_a_start_that_is_read_late_keeps_the_nodes_time():
    world = World(queue_wait=10**6, can_poll=False)
    world.fleet.scale(1)
    world.run(1000, step=10)
    world.fleet.started("c-1-1", 400, world.now, looked_at=390)
    assert world.seen["c-1-1"].started_at == 400
