import json
from datetime import timedelta
from pathlib import Path

import pytest
from transcripts import load_transcripts

from jobqueue_core import CommandError, ConfigError, Failure, JobState, Result, Status
from jobqueue_core.testing import Bench, Conformance, Samples

SEEN = load_transcripts(Path(__file__).with_name("transcripts.jsonl"))


def seen(start):
    (result,) = (result for case, result in SEEN.items() if case.startswith(start))
    return result


NO_HISTORY = seen("status, history off: -x hides")


def header(**options):
    return [line.removeprefix("#PBS ") for line in Bench("pbs", **options).header]


def requests(**options):
    return [line[3:] for line in header(**options) if line.startswith("-l ")]


def test_header():
    options = {"cores": 4, "memory": "4GiB", "gpus": 1, "queue": "workq", "walltime": "1-12:00:00"}
    assert header(**options, account="a b", pbs_project="ab12", log_directory="/logs") == [
        "-N dask-worker-00000000-1",
        "-q workq",
        '-A "a b"',
        "-P ab12",
        "-l select=1:ncpus=4:mem=4096mb:ngpus=1",
        "-l walltime=36:00:00",
        "-j oe",
        "-o /logs/dask-worker-00000000-1-1.out",
    ]


def test_project_keeps_meaning_the_account():
    with pytest.warns(FutureWarning, match="now called account"):
        assert "-A ab12" in header(project="ab12")


def test_a_bare_walltime_is_seconds():
    assert Bench("pbs", walltime=90).walltime == timedelta(seconds=90)


def test_resource_spec_is_what_the_workers_share():
    bench = Bench("pbs", resource_spec="select=1:ncpus=4:mem=8gb,walltime=2:00:00", processes=2)
    assert f"--nthreads 2 --memory-limit {2**32} " in bench.script
    assert bench.walltime == timedelta(hours=2)
    assert sum(" -l " in line for line in bench.header) == 1


def test_a_users_jobwide_resource_turns_select_into_jobwide_ones():
    assert requests(cores=4, memory="4GiB", job_extra_directives=["-l mem=2gb"]) == [
        "ncpus=4",
        "walltime=00:30:00",
        "mem=2gb",
    ]


def test_a_users_select_replaces_ours():
    own = "select=1:ncpus=4:model=rome"
    assert requests(cores=4, job_extra_directives=[f"-l {own}"]) == ["walltime=00:30:00", own]


@pytest.mark.parametrize("options", [{"account": 'a"b'}, {"queue": "a\\"}, {"job_name": "a b"}])
def test_what_pbs_cannot_take_is_refused_by_name(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Bench("pbs", **options)


def test_ids():
    bench = Bench("pbs")
    assert bench.submit(seen("submit from stdin")).ids == ("1.node1",)
    assert "-J" not in bench.commands[0].argv
    assert bench.submit(seen("submit an array"), jobs=2).ids == ("2[1].node1", "2[2].node1")
    assert bench.submit("Note: 3 days left\n4711.srv\n").ids == ("4711.srv",)
    assert bench.submit("3\n2.5\n4711.srv.example.org\n").ids == ("4711.srv.example.org",)


@pytest.mark.parametrize("case", [case for case in SEEN if case.startswith("rejected")])
def test_refusals_keep_the_servers_words(case):
    outcome = Bench("pbs").submit(SEEN[case])
    assert outcome.failure is Failure.REFUSED
    assert SEEN[case].stderr.strip() in outcome.message


def test_a_limit_and_an_outage_pass():
    limit = Result(38, "", "qsub: would exceed queue generic's per-user limit\n")
    assert Bench("pbs").submit(limit).failure is Failure.LIMIT
    assert Bench("pbs").submit(seen("server down: submit")).failure is Failure.OUTAGE
    assert Bench("pbs").cancel(["1.a"], seen("server down: cancel")).failure is Failure.OUTAGE
    with pytest.raises(CommandError, match="cannot connect"):
        Bench("pbs").status(["11.node1"], seen("server down: status"))


def test_status_of_waiting_jobs():
    asked = [f"{number}.node1" for number in (0, 1, 3, 4)]
    bench = Bench("pbs")
    statuses = bench.status(asked, seen("status, history off: running"), NO_HISTORY)
    assert {i[0]: s.state.value for i, s in statuses.items()} == {
        "1": "running",
        "3": "held",
        "4": "pending",
    }
    assert "Insufficient amount of resource: ncpus" in statuses["4.node1"].reason
    assert bench.commands[1].argv[-2:] == ["-x", "0.node1"]


def test_status_of_an_array_takes_one_qstat_and_distrusts_a_subjobs_exit_status():
    bench = Bench("pbs")
    assert bench.status(["2[].node1"], seen("status, history off: array")) == {
        "2[0].node1": Status(JobState.COMPLETED),
        "2[1].node1": Status(JobState.RUNNING),
        "2[2].node1": Status(JobState.PENDING),
    }
    assert [command.argv[0] for command in bench.commands] == ["qstat", "pbsnodes"]


def test_the_subjobs_of_a_held_array_are_held():
    answer = (
        '{"pbs_version": "23", "Jobs": {"2[].a": {"job_state": "H"}, "2[1].a": {"job_state": "Q"}}}'
    )
    assert Bench("pbs").status(["2[].a"], answer)["2[1].a"].state is JobState.HELD


def test_without_history_ended_jobs_are_gone():
    assert Bench("pbs").status(["0.node1"], seen("status, history off: every id"), NO_HISTORY) == {}


def test_history_gives_causes():
    def causes(case):
        return Bench("pbs").status(["7.node1"], seen("status, history on: ended job"), seen(case))

    assert causes("status, history on: exit 3") == {
        "7.node1": Status(JobState.FAILED, "", 3),
        "8.node1": Status(JobState.TIMEOUT, "exceeded resource walltime"),
    }
    assert {s.state for s in causes("status, history on: cancelled").values()} == {
        JobState.CANCELLED
    }
    assert "too many failed attempts" in causes("status, history on: held")["11.node1"].reason


@pytest.mark.parametrize(
    ("facts", "state"),
    [
        ({"job_state": "M", "substate": 94}, JobState.PENDING),
        ({"job_state": "M", "substate": 92}, JobState.COMPLETED),
        ({"job_state": "X", "comment": "Subjob failed"}, JobState.FAILED),
        ({"job_state": "X", "comment": "Subjob terminated", "Exit_status": 1}, JobState.CANCELLED),
    ],
)
def test_moved_jobs_and_subjobs_without_a_record_of_their_own(facts, state):
    answer = json.dumps({"pbs_version": "19.1.3", "Jobs": {"2[1].a": facts}})
    assert Bench("pbs").status(["2[1].a"], answer) == {"2[1].a": Status(state)}


@pytest.mark.parametrize(
    "words",
    [
        "No free connections",
        "Server connection table full",
        "Request not allowed: Server shutting down",
    ],
)
def test_a_server_that_turns_clients_away_is_an_outage(words):
    assert Bench("pbs").submit(Result(1, "", f"qsub: {words}\n")).failure is Failure.OUTAGE


def test_broken_json_falls_back_to_text():
    text = (
        "Job Id: 4.node1\n    job_state = Q\n    comment = Not Running: Not enough free\n\t nodes\n"
    )
    assert Bench("pbs").status(["4.node1"], '{"pbs_version": "19", "X": 005}', text) == {
        "4.node1": Status(JobState.PENDING, "Not Running: Not enough free nodes")
    }


def test_ids_are_cancelled_one_by_one_and_may_be_gone():
    answers = [result for case, result in SEEN.items() if case.startswith("cancel")]
    ids = [result.command.argv[1] for result in answers]
    bench = Bench("pbs")
    assert bench.cancel(ids, *answers).failure is None
    assert [command.argv for command in bench.commands] == [["qdel", job_id] for job_id in ids]


class TestConformance(Conformance):
    scheduler = "pbs"
    samples = Samples.load(
        Path(__file__).with_name("samples.json"), outage=seen("server down: status")
    )
