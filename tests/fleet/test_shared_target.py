"""Several pools with one target, each in a simulated world of its own."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from world import Site, World

from jobqueue_core import Failure, JobState
from jobqueue_core.fleet import Estimate, Member, Rejected, SharedTarget, Submit

NEVER = 10**9


def sharing(*waits, jobs=0, most=math.inf, sizes=None, **policy):
    """``jobs`` and ``most`` are in jobs of size 1."""
    site = Site(*(World(wait, name=f"p{n}", **policy) for n, wait in enumerate(waits)))
    sized = zip(site.worlds, sizes or [1] * len(waits), strict=True)
    site.target = SharedTarget([Member(w.fleet, jobs / n, most / n, n) for w, n in sized])
    return site, *site.worlds


def counts(site):
    """For each pool, the jobs that run and that wait."""
    return [(len(w.running), len(w.alive) - len(w.running)) for w in site.worlds]


def test_while_the_first_pool_delivers_no_other_is_asked():
    site, first, second = sharing(5, 0, jobs=8, walltime=600)
    site.run(1200, step=2)
    assert len(first.running) >= 8
    assert not second.requests


def test_each_pool_is_asked_in_turn_and_the_losers_are_cancelled_in_the_queue():
    site, first, second, third = sharing(NEVER, NEVER, 3, jobs=8, most=8)
    site.run(39)
    assert counts(site) == [(0, 8), (0, 8), (0, 0)]
    assert [w.fleet.summary().target for w in site.worlds] == [8, 0, 0]
    site.run(6)
    assert counts(site) == [(0, 0), (0, 0), (8, 0)]
    assert [[at for at, _ in w.asked(Submit)] for w in site.worlds] == [[0], [20], [40]]
    assert [w.fleet.summary().target for w in site.worlds] == [0, 0, 8]
    assert not first.warnings + second.warnings + third.warnings


def test_only_what_is_lacking_is_asked_of_the_next_and_the_rest_keep_their_place():
    site, first, second = sharing(1, 1, jobs=8, most=8)
    first.capacity, second.capacity = 3, 2
    site.run(60)
    assert counts(site) == [(3, 3), (2, 3)]
    assert [order.size for w in site.worlds for _, order in w.asked(Submit)] == [8, 5]


def test_a_target_that_keeps_growing_is_not_taken_for_a_slow_queue():
    site, first, second = sharing(5, 0)
    for jobs in range(1, 60):
        site.target.adapt(Estimate(jobs=jobs, ceiling=100, wait_count=3))
        site.run(1.5)
    assert len(first.running) > 50
    assert not second.requests


def test_a_pool_that_is_refused_is_passed_over_at_once():
    site, first, _ = sharing(0, 0, jobs=2)
    first.refusal = Rejected(Failure.REFUSED, "no such queue")
    site.run(3)
    assert counts(site) == [(0, 0), (2, 0)]


def test_if_both_start_in_the_same_moment_the_preferred_pool_stays():
    site, *_ = sharing(30, 10, jobs=4, most=4)
    site.run(32)
    assert counts(site) == [(4, 0), (0, 0)]


def test_jobs_of_different_sizes_make_up_one_amount_within_one_maximum():
    site, first, _ = sharing(1, 1, jobs=64, most=64, sizes=[4, 16])
    first.capacity = 5
    site.run(60)
    assert counts(site) == [(5, 3), (2, 0)]


@pytest.mark.parametrize("most", [2, math.inf])
def test_a_renewal_goes_back_to_the_preferred_pool_and_loses_nothing(most):
    site, first, second = sharing(NEVER, 2, jobs=2, most=most, walltime=600)
    first.parks = second.parks = True
    site.run(100)
    first.queue_wait = 2
    site.run(450)
    assert counts(site) == [(0, 0), (2, 0)]
    site.run(100)
    assert counts(site) == [(2, 0), (0, 0)]
    assert (len(second.asked(Submit)), second.lost_work) == (1, 0)
    assert site.most_running <= most


def test_an_idle_cluster_is_renewed_in_no_pool_until_there_is_work():
    site, first, second = sharing(NEVER, 2, jobs=2, walltime=300)
    site.run(60)
    first.busy = second.busy = False
    first.queue_wait = 2
    site.run(900)
    assert counts(site) == [(0, 0), (0, 0)]
    assert len(first.asked(Submit)) == len(second.asked(Submit)) == 1
    first.busy = second.busy = True
    site.run(10)
    assert counts(site) == [(2, 0), (0, 0)]


def test_adapting_gives_up_the_idle_job_whichever_pool_it_is_in():
    site, first, _ = sharing(1, 1, most=4)
    first.capacity = 1
    site.target.adapt(Estimate(jobs=2, ceiling=4, wait_count=1))
    site.run(30)
    site.target.adapt(Estimate(jobs=0, ceiling=4, wait_count=1, idle_jobs=list(first.seen)))
    site.run(30)
    assert counts(site) == [(0, 0), (1, 0)]


def wanting(site, jobs, most, reserved):
    site.target.adapt(Estimate(jobs=jobs, ceiling=most, wait_count=1))
    site.target.reserve(reserved, ())


@pytest.mark.parametrize("most", [1, 4])
def test_a_reserved_job_gets_room_within_the_maximum_and_is_renewed_in_its_pool(most):
    site, first, second = sharing(2, 2, most=most, walltime=600)
    first.parks = second.parks = True
    wanting(site, most, most, [0, 0])
    site.run(60)
    assert counts(site) == [(most, 0), (0, 0)]
    wanting(site, most, most, [0, 1])
    for _ in range(3):
        site.run(400)
        assert counts(site) == [(most - 1, 0), (1, 0)]
    assert site.most_running == most
    assert first.lost_work == second.lost_work == 0


def test_a_quicker_pool_does_not_take_the_place_of_a_reserved_job():
    site, *_ = sharing(NEVER, 1, most=3)
    wanting(site, 3, 3, [1, 0])
    site.run(120)
    assert counts(site) == [(0, 1), (2, 0)]


def test_an_expiring_reserved_job_stays_while_its_replacement_waits():
    site, _, second = sharing(1, 100, most=4, walltime=1200)
    wanting(site, 1, 4, [0, 1])
    site.run(110)
    second.queue_wait = NEVER
    while len(second.asked(Submit)) < 2:
        site.run(5)
    site.run(30)
    assert counts(site) == [(0, 0), (1, 1)]


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(st.sampled_from([1, 10, 45]), st.integers(1, 4), st.integers(0, 2)),
        min_size=2,
        max_size=3,
    ),
    st.integers(4, 9),
)
def test_whatever_is_reserved_runs_and_the_maximum_holds(pools, others):
    waits, sizes, reserved = zip(*pools, strict=True)
    most = others + sum(size * jobs for _, size, jobs in pools)
    site, *worlds = sharing(*waits, most=most, sizes=sizes)
    for jobs in ([0] * len(pools), reserved):
        wanting(site, most, most, jobs)
        site.run(200, step=2)
        running = [len(world.running) for world in worlds]
        assert all(has >= least for has, least in zip(running, jobs, strict=True))
        assert most - 4 < sum(n * size for n, size in zip(running, sizes, strict=True)) <= most


def test_a_pool_is_overdue_while_it_has_lacked_jobs_for_long():
    world = World(queue_wait=40)
    world.fleet.scale(1)
    seen = []
    for _ in range(3):
        world.run(15)
        seen.append(world.fleet.is_overdue(world.now))
    assert seen == [False, True, False]


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(st.sampled_from([1, 10, 30, 45]), st.integers(1, 4)), min_size=2, max_size=3
    ),
    st.integers(4, 12),
    st.lists(st.integers(0, 2), max_size=4),
)
def test_whatever_the_waits_and_sizes_it_settles_within_its_bounds(pools, amount, deaths):
    waits, sizes = zip(*pools, strict=True)
    site, *worlds = sharing(*waits, jobs=amount, most=amount + 3, sizes=sizes)
    for place in [*deaths, None]:
        site.run(100, step=2)
        held = sum(len(w.running) * size for w, size in zip(worlds, sizes, strict=True))
        assert amount <= held <= amount + 3
        assert not any(queued for _, queued in counts(site))
        if place is not None and (running := worlds[place % len(worlds)].running):
            worlds[place % len(worlds)].end(running[0], JobState.FAILED, code=1)
