"""What a job was granted, and from when to when.

The answers are those of OpenPBS and Torque, with the attributes changed that a test names.
Torque's pbsnodes is composed from its source, and showq from what sites have published.
"""

import json
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest
from standins.jobs import granted, in_german
from transcripts import load_transcripts

from jobqueue_core import CommandError, JobState, Result
from jobqueue_core.testing import Bench

SEEN = load_transcripts(Path(__file__).with_name("statuses.jsonl"))
SEEN |= load_transcripts(Path(__file__).with_name("transcripts.jsonl"))
ENDED = SEEN["ended: exclusive, and an array with a GPU each"].stdout
VNODE = SEEN["the size of a vnode"].stdout
TORQUE = load_transcripts(Path(__file__).with_name("torque.jsonl"))[
    "status after qdel: ignored SIGTERM, exited 0 on SIGTERM, was queued"
].stdout
TORQUE_NODE = (
    "node1\n     state = job-exclusive\n     np = 48\n     ntype = cluster\n     gpus = 2\n"
)
DOWN = Result(1, "", "pbsnodes: cannot connect to server node1, error=15010\n")


def utc(day, *time):
    return datetime(2026, 12, day, *time, tzinfo=timezone.utc)


def pbs(*nodes, place="excl", **changes):
    answer = json.loads(ENDED)
    answer["Jobs"]["0.node1"]["Resource_List"]["place"] = place
    answer["Jobs"] = {"0.node1": answer["Jobs"]["0.node1"] | changes}
    return Bench("pbs").status(["0.node1"], json.dumps(answer), *nodes)["0.node1"]


def torque(*nodes, exec_host="node1/5", more=""):
    answer = TORQUE.replace("exec_host = node1/5\n", f"exec_host = {exec_host}\n    {more}\n")
    return Bench("torque").status(["5.node1"], answer, *nodes)["5.node1"]


def moab(options=(), **changes):
    facts = {"JobID": 7, "State": "Running", "StartTime": 1798319311, "ReqProcs": 4} | changes
    attributes = " ".join(f'{name}="{value}"' for name, value in facts.items())
    answer = f"<Data><queue><job {attributes}/></queue></Data>"
    return Bench("moab", **dict(options)).status(["7"], answer, answer)["7"]


def test_ended_jobs_have_their_times_and_sizes_in_any_locale():
    with in_german():
        found = Bench("pbs").status(["0.node1", "1[].node1"], ENDED, VNODE)
    assert {i: (s.started_at, s.ended_at, s.cores, s.gpus) for i, s in found.items()} == {
        "0.node1": (utc(29, 22, 22, 2), utc(29, 22, 22, 4), 64, 4),
        "1[1].node1": (utc(29, 22, 22, 7), utc(29, 22, 22, 9), 2, 1),
        "1[2].node1": (utc(29, 22, 22, 7), utc(29, 22, 22, 9), 2, 1),
    }


@pytest.mark.parametrize(
    ("place", "sharing", "cores"),
    [
        ("free", "default_shared", 5),
        ("scatter:exclhost", "default_shared", 64),
        ("free", "default_excl", 64),
        ("shared", "default_excl", 5),
        ("shared", "force_exclhost", 64),
        ("excl", "ignore_excl", 5),
    ],
)
def test_the_job_or_the_site_makes_a_node_exclusive(place, sharing, cores):
    vnode, chunks = VNODE.replace("default_shared", sharing), "(node1:ncpus=2)+(node1:ncpus=3)"
    assert pbs(vnode, place=place, exec_vnode=chunks).cores == cores


def test_an_exclusive_host_counts_with_all_of_its_vnodes():
    half = VNODE.replace("node1\n", "node1[0]\n", 1).replace("ncpus = 64", "ncpus = 32")
    assert pbs(half, exec_vnode="(node1[0]:ncpus=1)").cores == 32
    assert pbs(half, VNODE, place="exclhost", exec_vnode="(node1[0]:ncpus=1)").cores == 64


def test_a_size_that_cannot_be_learned_is_left_out():
    assert [pbs(DOWN, place=place).cores for place in ("excl", "free")] == [None, None]
    assert [pbs(place=place).cores for place in ("excl", "free")] == [None, 1]  # No pbsnodes.
    assert pbs(DOWN).ended_at == utc(29, 22, 22, 4)


def test_a_job_ends_when_it_has_given_up_its_node():
    assert pbs(VNODE, job_state="E").ended_at is None
    assert pbs(VNODE, obittime=None).ended_at == utc(29, 22, 22, 4)


def test_a_subjob_does_not_take_the_start_of_its_array():
    (answer,) = (result for case, result in SEEN.items() if "array whose subjob" in case)
    found = Bench("pbs").status(["2[].node1"], answer)
    assert [status.cores for status in found.values()] == [None, 9, None]
    assert [bool(status.started_at) for status in found.values()] == [False, True, False]


@pytest.mark.parametrize("minutes", [-15, 15])
def test_the_deadline_needs_only_the_servers_clock(minutes):
    answer = json.loads(SEEN["running again"].stdout)
    answer["timestamp"] += 60 * minutes
    found = Bench("pbs").status(["3.node1"], json.dumps(answer))["3.node1"]
    assert found.deadline - found.started_at == timedelta(minutes=10)


@pytest.mark.parametrize(
    ("exec_host", "more", "size"),
    [
        ("node1/5", "", (1, None)),
        ("node1/0-3,6+node2/0-1", "exec_gpus = node1-gpu/2+node2-gpu/0", (7, 2)),
        ("node1/5", "Resource_List.ncpus = 8", (8, None)),
        ("node1/5", "node_exclusive = True", (48, 2)),
        ("node1/5", "Resource_List.naccesspolicy = singlejob", (48, 2)),
        ("node1/5", "x = NACCESSPOLICY:SINGLEJOB", (48, 2)),
        ("node1/5", "Resource_List.naccesspolicy = singleuser", (1, None)),
        ("node1/5+node2/0", "node_exclusive = True", (None, None)),  # One node is not listed.
    ],
)
def test_torques_sizes_and_times(exec_host, more, size):
    with in_german():
        found = torque(TORQUE_NODE, exec_host=exec_host, more=more)
    assert (found.cores, found.gpus) == size
    assert (found.started_at, found.ended_at) == (utc(26, 19, 37, 36), utc(26, 19, 38, 11))


def test_a_job_that_torque_never_ran_has_no_times():
    found = Bench("torque").status(["5.node1"], TORQUE).values()
    assert [(s.started_at, s.ended_at, s.cores) for s in found if not s.node] == [(None,) * 3]


def test_a_torque_that_gives_every_job_whole_nodes():
    site = {"qstat -B": "Server: node1\n    job_exclusive_on_use = True\n"}
    assert "#PBS -n" in Bench("torque", site=site).header


def test_moabs_cores_are_those_that_it_dedicates():
    assert moab(AWDuration=1392, StatPSDed="5567.2").cores == 4
    assert moab(AWDuration=1392, StatPSDed="22271.2").cores == 16
    assert moab(State="Idle").cores is None
    for options in ({"exclusive": True}, {"job_extra_directives": "-l naccesspolicy=singlejob"}):
        assert moab(options, AWDuration=5, StatPSDed="0.0").cores is None


def test_how_and_when_moabs_jobs_end():
    end = {"CompletionTime": 1798319911, "ReqAWDuration": 600}
    found = moab(State="Removed", CompletionCode="CNCLD(271)", AWDuration=612, **end)
    assert (found.state, found.ended_at) == (JobState.TIMEOUT, utc(26, 21, 18, 31))
    assert moab(State="Completed", CompletionCode=-11, **end).state is JobState.TIMEOUT
    assert moab(State="Removed", CompletionCode="CNCLD", StartTime=0, **end).ended_at is None
    assert moab(JobID="7(30)", ReqProcs=120).cores is None


def test_moab_is_asked_for_the_ended_elements_of_a_live_array():
    live = '<Data><job JobID="7[1]" State="Running"/></Data>'
    ended = '<Data><job JobID="7[2]" State="Completed" CompletionCode="3"/></Data>'
    assert Bench("moab").status(["7"], live, ended)["7[2]"].exit_code == 3


@pytest.mark.parametrize(
    ("scheduler", "answer"),
    [
        ("pbs", '{"pbs_version": "23.06.06"}'),
        ("pbs", Result(0, ENDED, "qstat: cannot connect to server two (errno=15010)\n")),
        ("torque", Result(0, TORQUE, "qstat: End of File\n")),
        ("moab", '<Data><Error Code="1">cannot process request</Error></Data>'),
        ("moab", Result(0, "<Data></Data>", "ERROR: cannot load the queue\n")),
        ("moab", '<Data><job State="Idle"/></Data>'),
    ],
)
def test_a_doubtful_answer_is_no_end(scheduler, answer):
    with pytest.raises(CommandError):
        Bench(scheduler).status(["99.node1"], *[answer] * 4)


@pytest.mark.parametrize(
    ("scheduler", "answer", "number"), [("pbs", ENDED, 0), ("torque", TORQUE, 5)]
)
def test_a_job_is_found_however_its_server_is_spelled(scheduler, answer, number):
    job_id = f"{number}.node1.example.org"
    assert Bench(scheduler).status([job_id], answer)[job_id].state is JobState.CANCELLED


@pytest.mark.parametrize(
    ("options", "programs", "cores"),
    [
        ({}, {}, 2),
        ({"exclusive": True}, {"pbsnodes": f"[ $2 = node1 ] && echo '{VNODE}'"}, 64),
        ({"job_extra_directives": "-l place=exclhost"}, {"pbsnodes": "exit 1"}, 96),
        (
            {"resource_spec": "select=2:ncpus=4:ompthreads=2"},
            {"qstat": r"printf '    exec_host = node1/0*4+no\n\tde1/1*4\n    a = b\n'"},
            8,
        ),
        ({"resource_spec": "select=2:ncpus=2"}, {"qstat": "exit 1"}, 2),
    ],
)
def test_what_a_script_reports_on_pbs(tmp_path, options, programs, cores):
    (tmp_path / "nodes").write_text("node1.example.org\n")
    job = {"NCPUS": 2, "PBS_NODEFILE": tmp_path / "nodes"}
    assert granted(Bench("pbs", **options), tmp_path, programs, **job) == (f"{cores}+0", "")


@pytest.mark.parametrize("scheduler", ["torque", "moab"])
@pytest.mark.parametrize(
    ("options", "programs", "variables", "expected"),
    [
        ({}, {}, {}, ("6+0", "")),
        ({"exclusive": True}, {"pbsnodes": f"echo '{TORQUE_NODE}'"}, {}, ("96+0", "")),
        ({"job_extra_directives": "-W x=NACCESSPOLICY:SINGLEJOB"}, {}, {}, ("192+0", "")),
        ({"gpus": 2}, {"nvidia-smi": "exit 9"}, {}, ("6+4", "2,3")),
        ({"gpus": 2}, {"nvidia-smi": "exit 9"}, {"PBS_NODENUM": 1}, ("6+4", "0,5")),
        ({"gpus": 2}, {"nvidia-smi": "echo GPU 0; echo GPU 1"}, {}, ("6+4", "0,1")),
        ({"gpus": 2}, {}, {"CUDA_VISIBLE_DEVICES": "6,7"}, ("6+4", "6,7")),
    ],
)
def test_what_a_script_reports_on_torque(
    tmp_path, scheduler, options, programs, variables, expected
):
    (tmp_path / "nodes").write_text("node1\n" * 3 + "node10\n" * 3)
    (tmp_path / "gpus").write_text("node1-gpu2\nnode1-gpu3\nnode10-gpu0\nnode10-gpu5\n")
    job = {"PBS_NUM_PPN": 1, "PBS_NODEFILE": tmp_path / "nodes", "PBS_GPUFILE": tmp_path / "gpus"}
    assert granted(Bench(scheduler, **options), tmp_path, programs, **job, **variables) == expected
