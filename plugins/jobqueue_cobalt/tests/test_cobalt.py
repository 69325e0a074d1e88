from dataclasses import replace
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest
from standins.jobs import granted, in_german
from transcripts import load_transcripts

from jobqueue_core import CommandError, ConfigError, Failure, Interruption, Result, hookimpl
from jobqueue_core.testing import Bench, Conformance, Samples

SEEN = load_transcripts(Path(__file__).with_name("transcripts.jsonl"))


def seen(start):
    (result,) = (result for case, result in SEEN.items() if case.startswith(start))
    return result


def test_directives_directly_follow_the_first_line():
    bench = Bench(
        "cobalt", queue="debug", project="gene", walltime="1:30", job_extra_directives="--attrs a=b"
    )
    lines = bench.script.split("\n\n")[0].split("\n")
    assert lines[1:] == bench.header
    assert lines[1:6] == [
        f"#COBALT {x}" for x in ("-n 1", "-t 90", "--mode script", "-q debug", "-A gene")
    ]
    assert lines[-1] == "#COBALT --attrs a=b"
    assert bench.walltime == timedelta(minutes=90)


def test_a_value_with_a_space_goes_on_the_command_line():
    bench = Bench("cobalt", project="Gene Library")
    bench.submit("1\n")
    assert bench.commands[0].argv[:3] == ["qsub", "-A", "Gene Library"]
    assert "Gene" not in bench.script


def test_the_command_line_does_not_overrule_the_users_directives():
    own = ["-A mine", "-e mine.err"]
    bench = Bench("cobalt", project="a b", log_directory="/a b", job_extra_directives=own)
    bench.submit("1\n")
    assert [word for word in bench.commands[0].argv if word.startswith("-")] == [
        "-o",
        "--debuglog",
        "--jobname",
    ]


def test_a_constraint_gives_attributes():
    assert "#COBALT --attrs a=b:c=d" in Bench("cobalt", constraint="a=b:c=d").header


def test_no_walltime_asks_for_the_longest():
    class NoLimit:
        @hookimpl
        def adjust_job(self, job):
            return replace(job, walltime=None)

    bench = Bench("cobalt", plugins=[NoLimit()])
    assert ("#COBALT -t 0" in bench.header, bench.walltime) == (True, None)


@pytest.mark.parametrize(
    "options",
    [
        {"gpus": 1},
        {"gpus": "a100:1"},
        {"constraint": "a=$jobid"},
        {"log_directory": "/é"},
        {"shared_temp_directory": "/a b"},
    ],
)
def test_what_cobalt_cannot_do_is_refused_by_name(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Bench("cobalt", **options)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (seen("submit; the script"), "1"),
        (seen("submit with a site filter"), "999"),
        (Result(1, "999\n", 'Job routed to queue "default".\n'), "999"),
        ("3 days left\n999\n", "999"),
        ("999 has been queued\n", "999"),
        (Result(1, "3 days left\n", "Walltime less than minimum"), Failure.REFUSED),
        (seen("submit rejected: a blank line"), Failure.REFUSED),
        (seen("submit rejected: the script"), Failure.REFUSED),
        (seen("submit rejected: unknown queue"), Failure.REFUSED),
        (seen("submit with the service locator down"), Failure.OUTAGE),
        (Result(1, "", "('The read operation timed out',)\n"), Failure.OUTAGE),
        (
            Result(1, "", "The limit of 1 jobs per user in the 'short' queue has been reached"),
            Failure.LIMIT,
        ),
    ],
)
def test_submit(answer, expected):
    outcome = Bench("cobalt").submit(answer)
    assert (outcome.failure or outcome.ids[0]) == expected


def test_a_job_that_is_queued_despite_a_failure_is_found():
    listing = f"JobID  JobName\n==========\n 998   other\n1000   dask-worker-{Bench.TAG}\n"
    assert Bench("cobalt").submit(Result(1, "", "chatter"), listing).ids == ("1000",)


def test_status():
    bench = Bench("cobalt")
    statuses = bench.status(["1", "3", "4", "6", "9999"], seen("status: four known"))
    assert {i: s.state.value for i, s in statuses.items()} == {
        "1": "running",
        "3": "pending",
        "4": "held",
        "6": "pending",
    }
    assert bench.status(["9998"], seen("status: every id")) == {}
    assert bench.status(["9998"], seen("status by user")) == {}
    with pytest.raises(CommandError):
        bench.status(["1"], seen("status with the service locator down"))


def test_a_job_that_is_done_is_gone():
    listing = "JobID  State\n==========\n1      done\n2      running\n"
    assert list(Bench("cobalt").status(["1", "2"], listing)) == ["2"]


def test_node_expected_start_and_preemption():
    """The table is composed from the source of Cobalt's qstat."""
    listing = (
        "JobID  State       Location   Est_Start_Time       \n"
        "===================================================\n"
        "1      running     node2      -                    \n"
        "2      preempting  node[3-4]  -                    \n"
        "3      queued      None       2026-12-26 21:30:00  \n"
        "4      queued      None       2026-13-45 00:00:00  \n"
    )
    bench = Bench("cobalt")
    statuses = bench.status(["1", "2", "3", "4"], listing).values()
    assert [(s.node, s.expected_start, s.interruption) for s in statuses] == [
        ("node2", None, None),
        ("", None, Interruption.PREEMPTED),
        ("", datetime(2026, 12, 26, 21, 30, tzinfo=timezone.utc), None),
        ("", None, None),
    ]
    assert [command.env["TZ"] for command in bench.commands] == ["UTC"]


def test_the_start_is_read_in_any_locale():
    listing = (
        "JobID  State      Location       Est_Start_Time  StartTime                             \n"
        "=======================================================================================\n"
        "2      running    node10,node39  -               Tue Dec 29 22:25:16 2026 +0000 (UTC)  \n"
        "3      user_hold  None           -               N/A                                   \n"
    )
    with in_german():
        statuses = Bench("cobalt").status(["2", "3"], listing).values()
    start = datetime(2026, 12, 29, 22, 25, 16, tzinfo=timezone.utc)
    assert [status.started_at for status in statuses] == [start, None]


@pytest.mark.parametrize(
    ("own", "variables", "cores"),
    [
        ([], {"COBALT_PARTSIZE": 1}, 96),
        (["-n 3"], {"COBALT_PARTSIZE": 3}, 288),
        (["--proccount 8"], {"COBALT_PARTSIZE": 8, "COBALT_JOBSIZE": 8}, 96),
        ([], {"COBALT_PARTSIZE": 2, "COBALT_PARTCORES": 64}, 128),
    ],
)
def test_a_script_reports_whole_nodes(tmp_path, own, variables, cores):
    bench = Bench("cobalt", job_extra_directives=own)
    assert granted(bench, tmp_path, **variables) == (f"{cores}+0", "")


def test_a_search_that_fails_in_silence_has_not_found_nothing():
    assert Bench("cobalt").find(Result(1)).failure


def test_cancel_takes_one_command():
    bench = Bench("cobalt")
    assert bench.cancel(["4", "9999", "3"], seen("cancel two")).failure is None
    assert [command.argv for command in bench.commands] == [seen("cancel two").command.argv]


class TestConformance(Conformance):
    scheduler = "cobalt"
    cannot_ask_for = ("cores", "memory")
    samples = Samples.load(
        Path(__file__).with_name("samples.json"),
        outage=seen("status with the service locator down"),
    )
