"""Nodes, times and interruptions. The rows are as Slurm 22.05 printed them."""

import pytest

from jobqueue_core import Failure, Interruption, JobState, Result, Status
from jobqueue_core.testing import Bench

SLEEPING = "sbatch: error: Slurm temporarily unable to accept job, sleeping and retrying\n"


def status_of(row, *more):
    (status,) = (
        Bench("slurm").status([row.partition("|")[0].partition("_")[0]], row, *more).values()
    )
    return status


def test_a_running_job_has_its_node_and_its_end():
    status = status_of("1_2|RUNNING|0|node2|1798327472|1798327772|N/A|None")
    assert (status.node, status.deadline.timestamp()) == ("node2", 1798327772)
    assert (status.expected_start, status.interruption) == (None, None)


def test_a_waiting_job_has_an_estimate_only_if_slurm_gives_one():
    status = status_of("2|PENDING|0|n/a|1798327541|1798413941|N/A|BeginTime")
    assert (status.reason, status.expected_start.timestamp()) == ("BeginTime", 1798327541)
    assert (status.node, status.deadline) == ("", None)
    assert status_of("2|PENDING|0|n/a|N/A|N/A|N/A|Priority").expected_start is None


def test_a_job_in_its_grace_time_runs_until_its_new_end():
    status = status_of("1_1|RUNNING|0|node1|1798327472|1798327516|1798327476|None")
    assert (status.state, status.interruption) == (JobState.RUNNING, Interruption.PREEMPTED)
    assert status.deadline.timestamp() == 1798327516


@pytest.mark.parametrize(
    ("word", "interruption"),
    [
        ("SUSPENDED", Interruption.SUSPENDED),
        ("NODE_FAIL", Interruption.NODE_FAILED),
        ("PREEMPTED", Interruption.PREEMPTED),
        ("FAILED", None),
    ],
)
def test_interruptions_have_no_deadline(word, interruption):
    status = status_of(f"1|{word}|0|node1|1798327472|1798327516|N/A|None")
    assert (status.interruption, status.deadline) == (interruption, None)


def test_a_request_beyond_a_partition_is_told_the_limit():
    status = status_of("4|PENDING|0|n/a|N/A|N/A|N/A|PartitionTimeLimit", "4|short\n", "2:00\n")
    assert status.state is JobState.STUCK
    assert status.reason.endswith("; short allows 2:00")


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ([], ["--exclude=node3,node4"]),
        (["-x gpu[1-4]"], ["-x gpu[1-4]", '--exclude="gpu[1-4],node3,node4"']),
        (["--exclude=./nodes"], ["--exclude=./nodes"]),
    ],
)
def test_failing_nodes_are_excluded_beside_the_users(own, expected):
    bench = Bench("slurm", job_extra_directives=own)
    bench.excluded_nodes = ("node3", "no name", "node4")
    assert bench.header[-len(expected) :] == [f"#SBATCH {line}" for line in expected]


def test_the_accounting_tells_how_jobs_ended():
    rows = "2|PENDING|0:0|None assigned\n1_1|CANCELLED by 0|0:0|node1\n1_3|FAILED|1:0|node3\n"
    found = Bench("slurm").history(["1_1", "1_3", "2"], rows)
    assert found == {"1_1": Status(JobState.CANCELLED), "1_3": Status(JobState.FAILED, "", 1)}
    assert found["1_3"].node == "node3"


def test_a_full_controller_is_a_limit_unless_the_job_got_through():
    stopped = Result(-9, "", SLEEPING, cut_short=True)
    bench = Bench("slurm")
    assert bench.submit(stopped, "", jobs=100).failure is Failure.LIMIT
    assert bench.commands[0].stop_on in SLEEPING
    assert bench.submit(stopped, f"7|testbed|dask-worker-{Bench.TAG}\n").ids == ("7",)
