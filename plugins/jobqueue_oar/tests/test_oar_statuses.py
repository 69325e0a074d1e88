"""Nodes, times, interruptions and exclusion.

statuses.jsonl holds what OAR 2.5.9 printed. Changes to those records follow its source.
"""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
from jobqueue_oar.plugin import job_variables
from transcripts import load_transcripts

from jobqueue_core import CommandError, Interruption, JobState, Result, Status
from jobqueue_core.testing import Bench

SEEN = load_transcripts(Path(__file__).with_name("statuses.jsonl"))
MIXED = "running, killed as best effort, and planned"
STARTED = 1798319311


def status(case, job_id, successors="", **changes):
    job = json.loads(SEEN[case].stdout)[job_id] | changes
    answers = json.dumps({job_id: job["state"]}), json.dumps({job_id: job})
    return Bench("oar").status([job_id], *answers, successors)[job_id]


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


def grant_of(found):
    times = (at and at.timestamp() - STARTED for at in (found.started_at, found.ended_at))
    return (*times, found.cores, found.gpus)


def test_a_job_that_has_had_cores_says_when_and_how_many():
    assert grant_of(status(MIXED, "1")) == (0, None, 1, None)
    assert grant_of(status(MIXED, "2")) == (0, 15, 31, None)
    deleted = status(MIXED, "4", state="Error", startTime=STARTED, stopTime=STARTED)
    assert grant_of(deleted) == (None, None, None, None)


@pytest.mark.parametrize(
    ("request_", "cores", "gpus"),
    [
        ("{type = 'default'}/network_address=2/gpu=3", 31, 6),
        ("{type = 'default'}/gpu=2/core=1", 31, 2),
        ("{type = 'default'}/core=30+{type = 'licence'}/resource_id=1", None, None),
    ],
)
def test_gpus_are_counted_and_other_resources_are_not_taken_for_cores(request_, cores, gpus):
    found = status(MIXED, "2", wanted_resources=f'-l "{request_},walltime=0:10:0" ')
    assert (found.cores, found.gpus) == (cores, gpus)


def test_the_latest_resubmission_is_reported_under_the_old_id():
    def successors(**latest):
        place = {"array_id": 2, "array_index": 1}
        sibling = {**place, "array_index": 2, "state": "Hold"}
        return json.dumps({"10": place | latest, "9": {**place, "state": "Error"}, "11": sibling})

    events = [{"type": "BESTEFFORT_KILL"}, {"type": "RESUBMIT_JOB_AUTOMATICALLY"}]
    waits = status(MIXED, "2", successors(state="Waiting"), events=events)
    assert (waits.state, waits.interruption) == (JobState.PENDING, Interruption.PREEMPTED)
    runs = status(MIXED, "2", successors(state="Running"), events=events)
    assert (runs.state, runs.interruption) == (JobState.RUNNING, None)
    with pytest.raises(CommandError):
        status(MIXED, "2", Result(25, "", "DB connection error, exiting."), events=events)


def test_oar_3_in_colour():
    job = {"state": "Terminated", "exit_code": 0, "assigned_moldable_job": 1}
    job |= {"start_time": STARTED, "stop_time": STARTED + 9, "message": "R=16,W=0:10:0,J=B"}
    jobs = json.dumps({"1": job, "2": {"state": "Waiting", "scheduled_start": STARTED}})
    coloured = jobs.replace("{", "\x1b[1m{\x1b[0m").replace('"state"', '\x1b[1;34m"state"\x1b[0m')
    found = Bench("oar").status(["1", "2"], '{"1": "Terminated", "2": "Waiting"}', coloured)
    assert grant_of(found["1"]) == (0, 9, 16, None)
    assert found["2"].expected_start.timestamp() == STARTED


def test_silence_is_not_an_empty_queue():
    assert Bench("oar").status(["1"], "{}") == {}
    with pytest.raises(CommandError):
        Bench("oar").status(["1"], "")


def test_the_workers_get_the_gpus_of_their_own_node(tmp_path):
    here = socket.gethostname().partition(".")[0]
    cores = [(f"{here}.site", 3), (f"{here}.site", 2), (f"{here}.site", 2), (f"{here}0", 1)]
    lines = (f"gpudevice = '{gpu}' , network_address = '{host}' ,\n" for host, gpu in cores)
    (tmp_path / "cores").write_text("".join(lines))
    env = {"PATH": os.defpath, "OAR_RESOURCE_PROPERTIES_FILE": tmp_path / "cores"}
    code = f'echo "{job_variables().gpu_ids}"'
    assert subprocess.check_output(["sh", "-c", code], env=env, text=True) == "2,3\n"
