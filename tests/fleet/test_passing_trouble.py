"""Refusals, failed starts and bad nodes, before and after jobs have worked."""

import logging

import pytest
from world import Site, World

from jobqueue_core import Failure, JobFailedError, JobState, SubmitError
from jobqueue_core.fleet import Nodes, Rejected, Submit

DRAINED = Rejected(Failure.REFUSED, "Required partition not available")
DISK_FULL = Rejected(Failure.REFUSED, "No space left on device", sent=False)


def troubled(trouble, jobs=2):
    world = World(walltime=600)
    world.fleet.scale(jobs)
    world.run(400)
    world.refusal, world.prologue_fails = trouble, trouble is None
    return world


def with_nodes(*nodes, jobs=1, **setup):
    world = World(**{"can_exclude": True} | setup)
    world.nodes, world.bad_nodes = nodes, {node for node in nodes if node.startswith("bad")}
    world.fleet.scale(jobs)
    return world


@pytest.mark.parametrize("trouble", [DRAINED, DISK_FULL, None])
@pytest.mark.parametrize("seconds", [160, 3000])
def test_once_jobs_have_worked_trouble_is_waited_out_with_one_warning(trouble, seconds):
    world = troubled(trouble)
    world.run(seconds)
    assert len(world.asked(Submit)) < 25
    world.refusal, world.prologue_fails = None, False
    world.run(301)
    assert (len(world.running), world.fleet.summary().stop_reason) == (2, None)
    (warning,) = world.warnings
    assert "for up to an hour" in warning


@pytest.mark.parametrize(("trouble", "error"), [(DRAINED, SubmitError), (None, JobFailedError)])
@pytest.mark.parametrize("wait", [0, 5000])
def test_the_patience_ends(trouble, error, wait):
    world = troubled(trouble)
    world.queue_wait = wait
    world.run(3600, 5)
    assert not world.fleet.summary().stopped
    world.run(1000 + 3 * wait, 5)
    assert world.fleet.summary().stop_reason.error is error


def test_many_jobs_that_fail_together_count_once():
    world = troubled(None, jobs=50)
    world.fleet.scale(100)
    world.run(4)
    world.prologue_fails = False
    world.run(8)
    assert len(world.running) == 100


@pytest.mark.parametrize("jobs", [1, 30])
@pytest.mark.parametrize("wait", [0, 100])
def test_a_bad_node_is_named_and_avoided(jobs, wait):
    world = with_nodes("bad1", "node2", "node3", jobs=jobs, queue_wait=wait)
    world.tells_times = True
    world.run(2 * wait + 5)
    assert (len(world.running), world.fleet.summary().stop_reason) == (jobs, None)
    (warning,) = world.warnings
    assert " on bad1 failed (exit code 1)" in warning
    assert world.asked(Submit)[-1][1].excluded_nodes == ("bad1",)


def test_an_exclusion_expires():
    world = with_nodes("bad1", "node2")
    world.run(3700, 5)
    world.fleet.scale(2)
    world.run(0.5)
    assert world.asked(Submit)[-1][1].excluded_nodes == ()


@pytest.mark.parametrize("nodes", [1, 2, 3, 50])
@pytest.mark.parametrize("can_exclude", [True, False])
def test_a_request_that_has_never_worked_fails_within_seconds(nodes, can_exclude):
    world = with_nodes(*(f"bad{n}" for n in range(nodes)), can_exclude=can_exclude)
    world.run(5)
    assert "That makes 3 in a row" in world.fleet.summary().stop_reason.message
    assert not world.alive


def test_an_exclusion_that_leaves_no_node_is_dropped_where_the_scheduler_accepts_it():
    world = with_nodes("bad1")
    world.refuses_hopeless_jobs = False
    world.run(10)
    world.bad_nodes = set()
    world.run(3640, 5)
    assert len(world.running) == len(world.alive) == 1


def test_a_bad_node_is_avoided_for_its_hour_although_all_the_others_are_busy():
    world = with_nodes("bad1", "node2")
    world.capacity = 1
    world.run(1)
    world.capacity = 0
    world.run(3000, 5)
    (job,) = world.alive
    assert (job.excluded, len(world.asked(Submit))) == (("bad1",), 2)


def test_a_bad_node_is_still_avoided_after_a_new_scale_and_by_the_other_pools():
    nodes = Nodes()
    first, second = (World(name=name, can_exclude=True, nodes=nodes) for name in "ab")
    for world in first, second:
        world.nodes, world.bad_nodes = ["bad1", "node2"], {"bad1"}
    first.fleet.scale(1)
    Site(first, second).run(30)
    for world in first, second:
        world.fleet.reset()
        world.fleet.scale(2)
        world.run(5)
        assert [job.node for job in world.running] == ["node2"] * 2
    assert (len(first.warnings), second.warnings) == (1, [])


def test_an_outage_is_no_sign_that_the_bad_node_is_the_only_one():
    world = with_nodes("bad1", "good1", jobs=4, max_array_size=4)
    world.queue_wait = 5
    world.run(8)
    assert [job.excluded for job in world.alive] == [("bad1",)] * 4
    world.queue_wait, world.down = 300, True
    world.run(120)
    world.down, world.tells_times = False, True
    world.run(300)
    assert world.fleet.summary().stop_reason is None
    assert [job.node for job in world.running] == ["good1"] * 4


def test_a_job_that_can_never_start_is_reported_once_with_its_request():
    world = World(queue_wait=1e9, request="walltime=9:00:00")
    world.fleet.scale(3)
    world.run(1)
    for job in world.alive:
        job.state, job.reason = JobState.STUCK, "the limit is 2:00"
    world.run(60)
    (report,) = world.reports
    assert (report.level, report.log_of) == (logging.ERROR, None)
    assert "can never start: the limit is 2:00. It asks for walltime=9:00:00." in report.message


def test_a_job_that_the_scheduler_has_ended_as_unsatisfiable_is_reported_once_too():
    world = World(queue_wait=1e9, request="cores=99")
    world.fleet.scale(3)
    world.run(1)
    for job in world.alive:
        world.end(job, JobState.FAILED, reason="unsatisfiable request")
    world.run(60)
    (report,) = world.reports
    assert (report.level, report.log_of) == (logging.ERROR, None)
    assert "can never start: unsatisfiable request. It asks for cores=99." in report.message
    assert ([job.id for job in world.alive], world.fleet.summary().live_jobs) == ([], 0)


def test_a_pool_stops_if_the_scheduler_runs_its_jobs_on_the_excluded_node():
    world = with_nodes("bad1", "node2")
    world._node_for = lambda job: "bad1"
    world.run(60)
    assert (world.fleet.summary().stopped, len(world.asked(Submit))) == (True, 3)


def test_another_pools_node_is_no_sign_that_this_one_has_more():
    nodes = Nodes()
    cpu, gpu = (World(name=name, can_exclude=True, nodes=nodes) for name in "cg")
    cpu.nodes, gpu.nodes, gpu.bad_nodes = ["cpu1"], ["gpu1"], {"gpu1"}
    gpu.refuses_hopeless_jobs = False
    for world in cpu, gpu:
        world.fleet.scale(1)
    Site(cpu, gpu).run(10)
    gpu.bad_nodes = set()
    Site(cpu, gpu).run(3700, 10)
    assert len(gpu.running) == 1


@pytest.mark.parametrize("trouble", ["prologue_fails", "unreachable"])
def test_frequent_stalls_do_not_hide_jobs_that_cannot_work(trouble):
    world = World(queue_wait=100)
    setattr(world, trouble, True)
    world.fleet.scale(1)
    for _ in range(30):
        world.run(40, 2)
        world.now += 20
        world.fleet.stalled(20, world.now)
    assert world.fleet.summary().stopped
