"""max_core_hours, over pools in simulated worlds."""

import logging

import pytest
from world import Site, World

from jobqueue_core import BudgetError, JobState
from jobqueue_core.costs.budget import Budget, SchedulerJob
from jobqueue_core.fleet import Cause, Member, SharedTarget, Submit


def budgeted(core_hours, *cores, queue_wait=5, can_shorten=True, **policy):
    policy |= {"can_shorten": can_shorten, "drain_time": 2}
    site = Site(*(World(queue_wait, name=f"p{n}", cores_per_job=n, **policy) for n in cores))
    site.budget = Budget([world.fleet for world in site.worlds], core_hours)
    for world in site.worlds:
        world.parks = True
    return site, *site.worlds


def billed(site):
    """In core-hours, by the batch scheduler's own records."""
    return sum(world.billed for world in site.worlds) / 3600


def spent(world):
    """The same by our own."""
    return world.fleet.spending(world.now).core_seconds / 3600


def walltimes(world):
    return [order.walltime for _, order in world.asked(Submit)]


@pytest.mark.parametrize("can_shorten", [True, False])
@pytest.mark.parametrize("walltime", [None, 400, 86400])
def test_the_limit_holds_across_pools_and_renewals_and_nothing_is_lost(walltime, can_shorten):
    site, small, large = budgeted(10, 4, 16, walltime=walltime, can_shorten=can_shorten)
    small.fleet.scale(2)
    large.fleet.scale(2)
    site.run(1100, step=2)
    assert 9.4 < billed(site) <= 10
    for world in site.worlds:
        assert (world.alive, world.lost_work, world.warnings) == ([], 0, [])
        assert world.fleet.summary().stop_reason.error is BudgetError
        assert world.fleet.summary().viable_jobs == 0
    assert [report.level for report in site.reports] == [logging.WARNING, logging.ERROR]
    assert "has used 8" in site.reports[0].message
    assert all("max_core_hours=10." in report.message for report in site.reports)


@pytest.mark.parametrize("outage", [60, 100, 1000])
@pytest.mark.parametrize("can_shorten", [True, False])
def test_jobs_count_and_are_drained_while_their_submission_has_no_answer(outage, can_shorten):
    site, world = budgeted(0.4, 16, walltime=3600, can_shorten=can_shorten)
    world.faults, world.down = ["lost"], True
    world.fleet.scale(1)
    site.run(40)
    assert spent(world) == pytest.approx(billed(site), abs=0.005)
    site.run(outage - 40)
    world.down = False
    site.run(400)
    assert 0.2 < billed(site) <= 0.4
    assert spent(world) == pytest.approx(billed(site), abs=0.01)
    assert (world.alive, world.lost_work) == ([], 0)
    assert [each for each in world.warnings if "no answer" not in each] == []


def test_the_walltimes_alone_keep_the_limit_if_nobody_is_left_to():
    site, small, large = budgeted(10.5, 4, 16, walltime=86400)
    small.fleet.scale(2)
    large.fleet.scale(2)
    site.run(1)
    assert walltimes(small) == walltimes(large) == [900]  # 945 s, in whole minutes.


def test_nor_does_a_renewal_ask_for_time_that_the_old_job_may_yet_take():
    site, world = budgeted(0.7, 8, walltime=3600)
    world.fleet.scale(2)
    for _ in range(200):
        site.run(1)
        to_come = [
            job.deadline - world.now if job.deadline else job.walltime for job in world.alive
        ]
        assert billed(site) + 8 * sum(to_come) / 3600 < 0.7001
    assert len(walltimes(world)) > 1


@pytest.mark.parametrize("walltime", [600, None])
def test_an_ample_budget_changes_no_request(walltime):
    site, world = budgeted(1000, 4, walltime=walltime)
    world.fleet.scale(2)
    site.run(1)
    assert walltimes(world) == [None]


def test_no_task_is_blamed_for_a_walltime_that_the_budget_cut():
    site, world = budgeted(1, 4, walltime=86400)
    world.fleet.scale(1)
    site.run(1000, step=2)
    assert {order.cause for _, order in world.drains} == {Cause.BUDGET}


def test_raising_the_limit_goes_on_and_a_new_scale_does_not():
    site, world = budgeted(0.1, 4, walltime=3600)
    world.fleet.scale(1)
    site.run(120)
    world.fleet.reset()
    world.fleet.scale(1)
    site.run(10)
    assert not world.alive
    site.budget.set_limit(0.2)
    site.run(10)
    assert (len(world.running), world.fleet.summary().stop_reason) == (1, None)
    site.run(120)
    assert 0.17 < billed(site) <= 0.2


def test_lowering_the_limit_drains_what_runs_and_cancels_what_waits():
    site, world = budgeted(None, 4)
    world.capacity = 1
    world.fleet.scale(3)
    site.run(60)
    site.budget.set_limit(0)
    site.run(5)
    assert (world.alive, world.lost_work) == ([], 0)
    assert {job.reason for job in world.fleet.jobs()} == {"max_core_hours is spent"}


def test_a_target_that_the_budget_cannot_pay_for_is_refused_and_a_smaller_one_is_not():
    site, world = budgeted(1, 16)
    world.fleet.scale(100)
    site.run(1)
    assert not world.requests
    assert "only 2 s of 1600 cores" in world.fleet.summary().stop_reason.message
    world.fleet.scale(1)
    site.run(1)
    assert walltimes(world) == [180]


def test_a_second_try_in_another_pool_is_not_paid_for_twice():
    site, first, second = budgeted(4, 4, 8, queue_wait=10**9, walltime=86400)
    site.target = SharedTarget([Member(first.fleet, 2), Member(second.fleet, 1)])
    site.run(30)
    assert walltimes(first) == walltimes(second) == [1800]


@pytest.mark.parametrize("tells_costs", [True, False])
@pytest.mark.parametrize("jobs", [1, 40])
def test_jobs_that_are_granted_whole_nodes_are_billed_and_bounded_by_them(jobs, tells_costs):
    site, world = budgeted(1, 1, walltime=86400)
    world.grant, world.tells_costs = 64, tells_costs
    world.fleet.scale(jobs)
    site.run(300)
    assert 0 < billed(site) <= 1
    assert spent(world) == pytest.approx(billed(site), rel=0.03)
    assert (world.alive, world.lost_work) == ([], 0)
    assert world.fleet.summary().stop_reason.error is BudgetError


@pytest.mark.parametrize("tells_costs", [True, False])
def test_jobs_that_die_during_an_outage_are_billed_until_they_ended(tells_costs):
    site, world = budgeted(100, 10, walltime=86400)
    world.tells_costs = tells_costs
    world.fleet.scale(2)
    site.run(300)
    world.down = True
    for job in world.running:
        world.end(job, JobState.FAILED, reason="NODE_FAIL")
    site.run(10 * 3600, step=20)
    assert spent(world) == pytest.approx(billed(site), rel=0.02)
    world.down = False
    site.run(400)
    assert (len(world.running), world.fleet.summary().stop_reason) == (2, None)
    assert spent(world) == pytest.approx(billed(site), rel=0.02)


@pytest.mark.parametrize("drain_time", [2, 1000])
def test_a_small_budget_holds_however_long_the_drain_would_take(drain_time):
    site, world = budgeted(120 / 3600, 1, walltime=3600)
    world.drain_time = drain_time
    world.fleet.scale(4)
    site.run(100)
    assert (world.alive, 60 < world.billed <= 120) == ([], True)


def test_a_scheduler_job_counts_and_ends_in_time_after_the_workers():
    site, world = budgeted(2, 8, walltime=86400)
    site.budget.scheduler_job = SchedulerJob(started_at=0, cores=8)
    world.fleet.scale(1)
    while not site.budget.ends_scheduler_job(world.now):
        site.run(1)
    assert (world.alive, world.lost_work) == ([], 0)
    assert 1.9 < billed(site) + 8 * world.now / 3600 < 2
    assert "Its scheduler_job ends in 0:02:" in site.reports[-1].message


@pytest.mark.parametrize("tells_costs", [True, False])
def test_jobs_that_die_as_they_start_are_not_billed_for_the_outage_that_follows(tells_costs):
    site, world = budgeted(100, 10, walltime=86400, startup_timeout=300)
    world.tells_costs, world.start_up = tells_costs, 60
    world.fleet.scale(2)
    site.run(20)
    world.down = True
    for job in world.running:
        world.end(job, JobState.FAILED, reason="NODE_FAIL")
    site.run(6 * 3600, step=20)
    world.down = False
    site.run(400)
    assert (len(world.running), world.fleet.summary().stop_reason) == (2, None)
    assert spent(world) - billed(site) <= 2 * 10 * 300 / 3600


def test_after_jobs_that_were_too_large_the_rest_of_the_budget_can_be_used():
    site, world = budgeted(5, 1, walltime=86400)
    world.fleet.scale(1)
    site.run(10)
    world.grant = 128
    world.fleet.scale(28)
    site.run(100)
    assert (world.alive, billed(site) < 4) == ([], True)
    world.fleet.reset()
    world.fleet.scale(1)
    site.run(10)
    assert len(world.running) == 1


@pytest.mark.parametrize(("first", "later", "poll"), [(16, 128, 30), (64, 64, 60)])
def test_it_holds_where_only_slow_polls_tell_of_starts_and_nodes_differ(first, later, poll):
    site, world = budgeted(5, 1, walltime=86400, poll_interval=poll)
    world.grant, world.tells_costs = first, True
    world.files_unreadable, world.start_up = True, 30
    world.fleet.scale(1)
    site.run(70)
    world.grant = later
    world.fleet.scale(12)
    site.run(900)
    assert 0 < billed(site) <= 5


def test_one_large_grant_does_not_size_all_later_jobs():
    site, world = budgeted(100, 4, walltime=86400)
    for jobs, world.grant in [(1, 128), (4, 4), (50, 4)]:
        world.fleet.scale(jobs)
        site.run(10)
    assert walltimes(world)[-1] >= 1500


def test_a_second_pool_does_not_take_the_first_ones_places_in_the_queue():
    site, first, second = budgeted(10, 4, 4, walltime=600, queue_wait=3000)
    first.fleet.scale(6)
    site.run(10)
    second.fleet.scale(1)
    site.run(10)
    assert (len(first.alive), len(second.alive), len(first.jobs)) == (6, 1, 7)


@pytest.mark.parametrize("more", [-0.02, 0.02])
def test_a_limit_that_is_lowered_to_about_what_is_spent_loses_nothing(more):
    site, world = budgeted(100, 16, walltime=3600)
    site.budget.scheduler_job = SchedulerJob(started_at=0, cores=1)
    world.parks = world.drain_time = 20
    world.fleet.scale(4)
    site.run(300)
    site.budget.set_limit(billed(site) + 300 / 3600 + more)
    for _ in range(120):
        assert not site.budget.ends_scheduler_job(world.now)
        site.run(1)
    assert (world.alive, world.lost_work) == ([], 0)
    site.run(300)
    assert site.budget.ends_scheduler_job(world.now)
