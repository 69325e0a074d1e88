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


def grant_of(status):
    times = (at and at.timestamp() - 1798581800 for at in (status.started_at, status.ended_at))
    return (*times, status.cores, status.gpus)


NOTHING = (None, None, None, None)
WHOLE_NODES = "cpu=128,mem=200M,node=2,billing=128"


@pytest.mark.parametrize(
    ("row", "grant"),
    [
        ("RUNNING|0|node1|1798581871|1798668271", (71, None, 128, None)),
        ("SUSPENDED|0|node1|1798581871|1798668271", (71, None, 128, None)),
        ("COMPLETING|0|node1|1798581871|1798581876", (71, 76, 128, None)),
        ("CANCELLED|9|node1|1798581871|1798581876", (71, 76, 128, None)),
        ("PENDING|0|n/a|1798581868|1798668268", NOTHING),
        ("CANCELLED|0|n/a|1798581866|1798581866", NOTHING),
        ("COMPLETING|0|node2|N/A|N/A", NOTHING),  # It is being requeued.
    ],
)
def test_a_job_that_has_had_nodes_says_when_and_how_many_cores(row, grant):
    assert grant_of(status_of(f"6|{row}|N/A|1-00:00:00|0:05|{WHOLE_NODES}|None")) == grant


@pytest.mark.parametrize(
    ("resources", "gpus"),
    [
        ("gres/gpu=4,gres/gpu:fake=4", 4),
        ("gres/gpu:a100=2,gres/gpu:1g.5gb=1", 3),
        ("gres/gpumem=40,gres/gpuutil=9", None),
    ],
)
def test_gpus_are_counted_once(resources, gpus):
    row = f"6|RUNNING|0|node1|1798581871|1798668271|N/A|30:00|0:05|cpu=1,{resources}|None"
    assert status_of(row).gpus == gpus


def test_the_accounting_tells_what_a_job_held():
    rows = (
        "6|CANCELLED by 0|0:0|node[1-2]|1798581871|1798581876|billing=128,cpu=128,mem=200M,node=2\n"
        "5|CANCELLED by 0|0:0|None assigned|1798581866|1798581866|\n"
    )
    found = Bench("slurm").history(["5", "6"], rows)
    assert (grant_of(found["6"]), grant_of(found["5"])) == ((71, 76, 128, None), NOTHING)


# From here on, the rows are composed from Slurm's source.


@pytest.mark.parametrize(
    ("word", "end", "used", "interruption"),
    [
        ("RUNNING", 1798583600, "1:00", None),
        ("RUNNING", 1798583690, "1:00", None),
        ("RUNNING", 1798581900, "1:00", Interruption.PREEMPTED),
        ("FAILED", 1798582000, "1:50", None),
        ("COMPLETED", 1798581880, "1:20", Interruption.PREEMPTED),
    ],
)
def test_a_resumed_job_is_not_taken_for_one_in_its_grace_time(word, end, used, interruption):
    row = f"6|{word}|0:0|node1|1798581800|{end}|1798581860|30:00|{used}|cpu=1|None"
    assert status_of(row).interruption is interruption


@pytest.mark.parametrize(
    ("choices", "state"),
    [
        ("normal|short|(null)|NA", JobState.STUCK),
        ("normal|short,normal|(null)|NA", JobState.PENDING),
        ("normal|short|am,pm|NA", JobState.PENDING),
        ("normal|short|(null)|east,west", JobState.PENDING),
    ],
)
def test_one_limit_does_not_doom_a_job_that_has_another_choice(choices, state):
    row = "6|PENDING|0:0|QOSMaxWallDurationPerJobLimit"
    assert status_of(row, f"6|{choices}\n").state is state


REVOKED = "67108870|REVOKED|0:0|n/a|1798581871|1798581871|N/A|30:00|0:00|cpu=1|None\n"


@pytest.mark.parametrize(
    ("sibling", "state", "cores"),
    [
        ("RUNNING|0:0|west1|1798581871|1798583671", JobState.RUNNING, 64),
        ("TIMEOUT|0:15|west1|1798581871|1798583671", JobState.TIMEOUT, 64),
        ("PENDING|0:0|n/a|N/A|N/A", JobState.PENDING, None),
    ],
)
def test_a_job_is_followed_to_the_sibling_that_started_it(sibling, state, cores):
    status = status_of(REVOKED, f"67108870|{sibling}|N/A|30:00|0:05|cpu=64|None\n{REVOKED}")
    assert (status.state, status.cores) == (state, cores)


def test_a_sibling_that_does_not_answer_has_not_lost_the_job():
    assert status_of(REVOKED, Result(1, "", "slurm_load_jobs error")).state is JobState.PENDING
