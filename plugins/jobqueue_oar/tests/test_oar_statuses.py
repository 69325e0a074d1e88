"""Nodes, times, interruptions and exclusion.

statuses.jsonl holds what OAR 2.5.9 printed. Changes to those records follow its source.
"""

import json
from pathlib import Path

import pytest
from transcripts import load_transcripts

from jobqueue_core import CommandError, Interruption, JobState, Result, Status
from jobqueue_core.testing import Bench

SEEN = load_transcripts(Path(__file__).with_name("statuses.jsonl"))
MIXED = "running, killed as best effort, and planned"
STARTED = 1798319311


def status(case, job_id, **changes):
    job = json.loads(SEEN[case].stdout)[job_id] | changes
    answers = json.dumps({job_id: job["state"]}), json.dumps({job_id: job})
    return Bench("oar").status([job_id], *answers)[job_id]


def properties(*own):
    bench = Bench("oar", job_extra_directives=list(own))
    bench.excluded_nodes = ("n1", "n-2.x", "not'a name")
    return [line.removeprefix("#OAR -p ") for line in bench.header if line.startswith("#OAR -p")]


def test_the_deadline_follows_a_changed_limit():
    assert status(MIXED, "1").deadline.timestamp() == STARTED + 600
    assert status("changed limit", "1").deadline.timestamp() == STARTED + 1200


def test_a_changed_limit_is_not_taken_for_a_limit_reached():
    assert status("node declared dead", "1").state is JobState.CANCELLED


def test_waiting_jobs():
    planned = status(MIXED, "4")
    assert (planned.reason, planned.expected_start.timestamp()) == ("", 1798319940)
    assert "queue may be stopped" in status("stopped queue", "7").reason
    words = "No enough matching resources (no_matching_slot)"
    assert status("stopped queue", "7", message=words).reason == words


@pytest.mark.parametrize(
    ("case", "job_id", "changes", "state", "interruption"),
    [
        (MIXED, "2", {}, "failed", Interruption.PREEMPTED),
        (MIXED, "2", {"state": "Finishing"}, "running", Interruption.PREEMPTED),
        (MIXED, "1", {"state": "Suspended"}, "running", Interruption.SUSPENDED),
        ("prologue failed", "8", {}, "failed", Interruption.NODE_FAILED),
    ],
)
def test_interruptions(case, job_id, changes, state, interruption):
    found = status(case, job_id, **changes)
    assert (found.state.value, found.interruption) == (state, interruption)
    assert (found.node, found.deadline) == ("oarnode", None)


def test_what_cannot_be_told_is_left_out():
    assert status(MIXED, "1", events=[{"type": "HOLD_RUNNING_JOB"}]).deadline is None
    assert status(MIXED, "1", assigned_network_address=["a", "b"]).node == ""


@pytest.mark.parametrize("odd", [None, "soon", [7], {}, 10**30, -1])
def test_odd_values_are_left_out(odd):
    found = status(MIXED, "1", walltime=odd, assigned_network_address=odd, events=odd)
    assert (found.state, found.deadline, found.node) == (JobState.RUNNING, None, "")
    assert status(MIXED, "4", scheduledStart=odd).expected_start is None


def test_only_ended_jobs_need_their_details():
    down = Result(25, "", "DB connection error, exiting.")
    assert Bench("oar").status(["1"], '{"1": "Running"}', down) == {"1": Status(JobState.RUNNING)}
    with pytest.raises(CommandError):
        Bench("oar").status(["1"], '{"1": "Terminated"}', down)


def test_details_are_asked_for_a_bounded_number_of_live_jobs_and_running_ones_first():
    words = {str(number): "Waiting" for number in range(1, 500)} | {"500": "Running"}
    bench = Bench("oar")
    assert len(bench.status(list(words), json.dumps(words), "")) == 500
    assert bench.commands[1].argv.count("-j") == 200
    assert "500" in bench.commands[1].argv


def test_exclusion_joins_the_users_property():
    ours = "network_address NOT IN ('n1', 'n-2.x')"
    assert properties() == [ours]
    assert properties("-p cpu=1 OR cpu=2") == [f"(cpu=1 OR cpu=2) AND {ours}"]
    assert properties("-p host='n-2.x'") == ["(host='n-2.x') AND network_address NOT IN ('n1')"]
