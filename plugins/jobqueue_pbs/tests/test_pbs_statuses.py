"""Nodes, times and interruptions.

statuses.jsonl holds what OpenPBS printed for a plain user, less attributes that nobody reads.
A test that composes an answer says so.
"""

import json
from datetime import datetime, timezone
from pathlib import Path

import pytest
from transcripts import load_transcripts

from jobqueue_core import Interruption, JobState, Status
from jobqueue_core.testing import Bench

SEEN = load_transcripts(Path(__file__).with_name("statuses.jsonl"))
TORQUE = load_transcripts(Path(__file__).with_name("torque.jsonl"))[
    "status: running, held, queued, and an unknown id"
].stdout


def status(case, job_id, **changes):
    answer = json.loads(SEEN[case].stdout)
    answer["Jobs"][job_id] |= changes
    return Bench("pbs").status(list(answer["Jobs"]), json.dumps(answer))[job_id]


def utc(*time, day=26):
    return datetime(2026, 12, day, *time, tzinfo=timezone.utc)


@pytest.mark.parametrize(
    ("case", "job_id", "state", "interruption"),
    [
        ("being deleted by the scheduler", "0.node1", "running", Interruption.PREEMPTED),
        ("being deleted by the scheduler", "1[1].node1", "running", Interruption.PREEMPTED),
        ("deleted by the scheduler", "0.node1", "cancelled", Interruption.PREEMPTED),
        ("deleted by the scheduler", "1[2].node1", "cancelled", Interruption.PREEMPTED),
        ("being requeued", "4[1].node1", "running", Interruption.PREEMPTED),
        ("requeued", "3.node1", "pending", Interruption.PREEMPTED),
        ("requeued", "4[1].node1", "pending", None),  # PBS forgets a requeued subjob's past.
        ("suspended", "7[1].node1", "running", Interruption.SUSPENDED),
        ("node lost", "20.node1", "failed", Interruption.NODE_FAILED),
        ("node lost", "21.node1", "pending", Interruption.NODE_FAILED),
        ("node restarted", "22.node1", "failed", Interruption.NODE_FAILED),
        ("node restarted", "23.node1", "pending", Interruption.NODE_FAILED),
    ],
)
def test_interruptions(case, job_id, state, interruption):
    found = status(case, job_id)
    assert (found.state.value, found.interruption, found.deadline) == (state, interruption, None)
    assert found.node == ("" if state == "pending" else "node1")


def test_a_persons_qdel_is_no_interruption():
    comment = "Job run at Sat Dec 26 at 21:15 on (node1:ncpus=32) and terminated by alice@node1"
    found = status("deleted by the scheduler", "0.node1", comment=comment, Exit_status=-11)
    assert (found.state, found.interruption) == (JobState.CANCELLED, None)


def test_a_second_run_has_its_own_deadline_and_no_stale_news():
    found = status("running again", "3.node1")
    assert found.deadline == utc(21, 26, 33)
    assert (found.interruption, found.expected_start) == (None, None)


def test_the_deadline_follows_a_changed_limit():
    assert status("changed limit and estimated start", "9.node1").deadline == utc(21, 37, 33)


def test_there_is_no_deadline_where_the_times_do_not_add_up():
    assert status("resumed after 200 s", "24.node1").deadline is None
    in_another_zone = "Sat Dec 26 14:16:33 2026"
    assert status("running again", "3.node1", stime=in_another_zone).deadline is None


@pytest.mark.parametrize("scheduler", ["pbs", "torque"])
def test_times_are_asked_for_in_utc(scheduler):
    bench = Bench(scheduler)
    bench.status(["0.node1"], TORQUE, TORQUE)
    assert {command.env["TZ"] for command in bench.commands} == {"UTC"}


def test_expected_starts():
    case = "changed limit and estimated start"
    assert status(case, "10.node1").expected_start == utc(21, 37, 33)
    assert status(case, "11[1].node1").expected_start is None
    assert status(case, "12.node1").expected_start == utc(0, 0, day=28)  # From qsub -a.
    assert status("begun array with an estimate", "18[2].node1").expected_start == utc(21, 31, 35)


def test_a_stopped_queue_is_named():
    assert status("stopped queue", "13[1].node1").reason == "Not Running: Queue not started."


@pytest.mark.parametrize("job_id", ["1.node1", "2[1].node1"])
def test_can_never_run_may_pass(job_id):
    words = "Can Never Run: Insufficient amount of server resource: ncpus (R: 4 A: 2 T: 2)"
    before = status("can never run: a server resource is short", job_id)
    assert before == Status(JobState.PENDING, words)
    assert status("can never run: the same jobs once it is back", job_id).state is JobState.RUNNING


@pytest.mark.parametrize(
    ("cause", "state"),
    [
        ("Insufficient amount of server resource: eagle_fs (True != False)", JobState.PENDING),
        ("Not enough total nodes available", JobState.PENDING),
        ("Invalid Job/Resv invalid chunk in select", JobState.STUCK),
    ],
)
def test_only_a_malformed_job_is_stuck(cause, state):
    """The comments are composed, in the words of the scheduler's source."""
    comment = f"Can Never Run: {cause}"
    found = status("can never run: a server resource is short", "1.node1", comment=comment)
    assert found == Status(state, comment)


def test_a_job_in_its_epilogue_still_runs():
    assert status("running again", "3.node1", job_state="E").state is JobState.RUNNING


@pytest.mark.parametrize("odd", [None, "", "UNKNOWN", [], {"walltime": []}, "9" * 30, -1, "²"])
def test_odd_values_are_left_out(odd):
    for name in ("stime", "Resource_List"):
        assert status("running again", "3.node1", **{name: odd}).deadline is None
    assert status("running again", "3.node1", exec_host=odd, resources_used=odd).node == ""
    assert status("requeued", "3.node1", estimated={"start_time": odd}).expected_start is None


@pytest.mark.parametrize("scheduler", ["pbs", "torque"])
def test_nodes_cannot_be_excluded(scheduler):
    bench = Bench(scheduler)
    before = bench.header
    bench.excluded_nodes = ("node1",)
    assert bench.header == before


def moab(**facts):
    """The answer is composed, after showq's output as sites have published it."""
    attributes = " ".join(f'{name}="{value}"' for name, value in facts.items())
    return Bench("moab").status(["7"], f'<Data><job JobID="7" {attributes}/></Data>')["7"]


def test_moabs_node_deadline_and_reason():
    run = {"MasterHost": "n7", "StartTime": 1798319311, "ReqAWDuration": 600}
    found = moab(State="Running", SuspendDuration=0, **run)
    assert (found.node, found.deadline) == ("n7", utc(21, 18, 31))
    assert moab(State="Running", SuspendDuration=60, **run).deadline is None
    assert moab(State="Running", StartTime="soon", ReqAWDuration=600).deadline is None
    assert moab(State="Suspended", **run).interruption is Interruption.SUSPENDED
    assert moab(State="Vacated", **run).interruption is Interruption.NODE_FAILED
    assert moab(State="Idle", BlockReason="IdlePolicy") == Status(JobState.PENDING, "IdlePolicy")


@pytest.mark.parametrize(
    ("own", "added"),
    [
        ([], ["#PBS -l excludenodes=n1:n-2.x"]),
        (["-l nodes=2:ppn=4:fast"], ["#PBS -l excludenodes=n1:n-2.x"]),
        (["-l excludenodes=n9"], []),
        (["-l nodes=n1:ppn=4"], []),
    ],
)
def test_moab_excludes_nodes_unless_the_user_names_some(own, added):
    bench = Bench("moab", job_extra_directives=own)
    before = bench.header
    bench.excluded_nodes = ("n1", "n-2.x", "not a name")
    assert bench.header == before + added
