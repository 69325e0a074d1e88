"""Nodes, deadlines, interruptions and exclusion.

statuses.jsonl holds what HTCondor 23.9 printed. Changes to those ads follow its manual.
"""

import json
from pathlib import Path

import pytest
from transcripts import load_transcripts

from jobqueue_core import CommandError, Interruption, JobState, Result
from jobqueue_core.testing import Bench

SEEN = load_transcripts(Path(__file__).with_name("statuses.jsonl"))
MIXED = "changed limit, own limit, kept off its only node, suspended"
STARTED = 1798319543


def status(case, cluster, **changes):
    (ad,) = (ad for ad in json.loads(SEEN[case].stdout) if ad["ClusterId"] == cluster)
    job_id = f"{cluster}.0"
    return Bench("htcondor").status([job_id], json.dumps([ad | changes]))[job_id]


def requirements(*own):
    bench = Bench("htcondor", job_extra_directives=list(own))
    bench.excluded_nodes = ("n1", "n-2.x", 'not"a name')
    bench.submit("1.0 - 1.0\n")
    return [line for line in bench.commands[0].stdin.split("\n") if "equirements" in line]


@pytest.mark.parametrize(
    ("case", "cluster", "state", "interruption"),
    [
        (MIXED, 8, "running", Interruption.SUSPENDED),
        ("evicted by its node", 11, "pending", Interruption.PREEMPTED),
        ("node lost", 10, "pending", Interruption.NODE_FAILED),
        ("released", 6, "pending", None),
        ("history: removed", 5, "cancelled", None),
    ],
)
def test_interruptions(case, cluster, state, interruption):
    found = status(case, cluster)
    assert (found.state.value, found.interruption) == (state, interruption)
    assert (found.node, found.deadline) == ("condornode", None)


@pytest.mark.parametrize(
    ("code", "interruption"),
    [(1014, Interruption.PREEMPTED), (None, Interruption.PREEMPTED), (1003, None)],
    ids=["a drain", "a version without codes", "it could not be started"],
)
def test_other_causes_of_a_requeue(code, interruption):
    assert status("evicted by its node", 11, VacateReasonCode=code).interruption is interruption


def test_the_deadline_is_the_first_limit_as_it_stands_now():
    assert status(MIXED, 5).deadline.timestamp() == STARTED + 1200  # After a condor_qedit.
    assert status(MIXED, 6).deadline.timestamp() == STARTED + 500
    assert status(MIXED, 5, MaxRuntime=90).deadline.timestamp() == STARTED + 90


def test_a_second_run_has_its_own_deadline_and_no_stale_news():
    earlier = {"JobCurrentStartExecutingDate": STARTED, "AllowedExecuteDuration": 60}
    found = status("running again after that", 11, **earlier)
    assert (found.deadline.timestamp(), found.interruption) == (1798319735 + 600, None)
    ended = status("running again after that", 11, JobStatus=4, ExitCode=0, ExitBySignal=False)
    assert ended.state is JobState.COMPLETED


def test_a_users_own_removal_is_no_deadline():
    own = "/Expr(JobStatus == 2 && time() - EnteredCurrentStatus > 60 && MemoryUsage > 9)/"
    assert status(MIXED, 5, PeriodicRemove=own).deadline is None


@pytest.mark.parametrize("odd", [None, "/Expr(a + b)/", [], {}, 10**30])
def test_odd_values_are_left_out(odd):
    found = status(MIXED, 5, EnteredCurrentStatus=odd, MaxRuntime=odd, RemoteHost=odd)
    assert (found.state, found.deadline, found.node) == (JobState.RUNNING, None, "")
    assert status("node lost", 10, LastJobStatus=odd).interruption is None


def test_exclusion_joins_the_users_requirements():
    ours = 'requirements = ($(requirements:true)) && TARGET.Machine != "n1"'
    assert requirements() == [f'{ours} && TARGET.Machine != "n-2.x"']
    own = 'Requirements = Machine == "N-2.x" || HasGPU'
    assert requirements(own) == [own, ours]


@pytest.mark.parametrize(
    ("changes", "grant"),
    [
        ({}, (0, None, 8, 2)),
        ({"JobStatus": 7}, (0, None, 8, 2)),
        ({"JobStatus": 3, "LastJobStatus": 2}, (0, None, 8, 2)),  # It is still on its node.
        ({"JobStatus": 4, "LastRemoteWallClockTime": 4.0}, (0, 4, 8, 2)),
        ({"JobStatus": 1}, (None, None, None, None)),
        ({"JobStatus": 3, "JobCurrentStartDate": None}, (None, None, None, None)),
    ],
)
def test_a_job_that_has_had_a_slot_says_when_and_how_large(changes, grant):
    slot = {"JobCurrentStartDate": STARTED, "CpusProvisioned": 8, "GpusProvisioned": 2}
    found = status(MIXED, 5, **slot | changes)
    times = (at and at.timestamp() - STARTED for at in (found.started_at, found.ended_at))
    assert (*times, found.cores, found.gpus) == grant


def test_a_complaint_is_not_an_empty_queue():
    with pytest.raises(CommandError):
        Bench("htcondor").status(["1.0"], Result(0, "", "-- Failed to fetch ads from: <host>"))
