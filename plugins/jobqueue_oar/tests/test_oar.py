"""Answers are as OAR 2.5.9 printed them, less the fields that nobody reads.

Those of 2.5.10 and OAR 3 follow their source.
"""

import json
from datetime import timedelta
from pathlib import Path

import pytest

from jobqueue_core import CommandError, ConfigError, Failure, Result
from jobqueue_core.testing import Bench, Conformance, Samples


def lines(flag, **options):
    return [line[8:] for line in Bench("oar", **options).header if line.startswith(f"#OAR {flag} ")]


@pytest.mark.parametrize(
    ("options", "requests"),
    [
        ({"cores": 4, "walltime": "5:30"}, ["/nodes=1/core=4,walltime=05:30:00"]),
        ({"gpus": 2}, ["/nodes=1/gpu=2,walltime=00:30:00"]),
        ({"resource_spec": "/host=1,walltime=2"}, ["/host=1,walltime=2"]),
        ({"job_extra_directives": "-l walltime=3"}, ["/nodes=1/core=1,walltime=3"]),
        (
            {"job_extra_directives": ["-l /cpu=1", "-l '/core=8'"]},
            ["/cpu=1,walltime=00:30:00", "/core=8,walltime=00:30:00"],
        ),
    ],
)
def test_every_request_is_whole(options, requests):
    assert lines("-l", **options) == requests


def test_a_bare_walltime_is_hours():
    assert Bench("oar", job_extra_directives="-l walltime=3").walltime == timedelta(hours=3)


def test_memory_warns_or_joins_the_users_property():
    with pytest.warns(UserWarning, match="memory_per_core_property_name"):
        assert lines("-p", memory="256GB") == []
    options = {"cores": 4, "memory": "16GiB", "memory_per_core_property_name": "memcore"}
    bench = Bench(
        "oar", **options, project="a b", job_extra_directives="""-p "host = 'a' OR gpu=0" """
    )
    bench.submit("OAR_JOB_ID=1\n")
    assert "(host = 'a' OR gpu=0) AND memcore>=4096" in bench.commands[0].argv
    assert "a b" in bench.commands[0].argv


def test_an_apostrophe_is_refused_by_name():
    with pytest.raises(ConfigError, match="project"):
        Bench("oar", project="a'b")


def test_submit():
    bench = Bench("oar")
    said = "[ADMISSION RULE] Set walltime to 7200.\nOAR_JOB_ID=2\nOAR_JOB_ID=3\nOAR_ARRAY_ID=2\n"
    assert bench.submit(said, jobs=2).ids == ("2", "3")
    refused = bench.submit(Result(8, "OAR_JOB_ID=-5\n", "There are not enough resources"))
    assert (refused.ids, refused.failure) == ((), Failure.REFUSED)
    down = bench.submit(
        Result(9, "OAR_JOB_ID=7\n", "Cannot connect to executor localhost:6666. Job is killed.")
    )
    assert (down.ids, down.failure) == (("7",), Failure.OUTAGE)


def test_the_name_is_given_by_the_flag_that_every_version_has():
    bench = Bench("oar")
    bench.submit("OAR_JOB_ID=1\n")
    assert "--name" in bench.commands[0].argv
    assert "-n" not in bench.commands[0].argv


def test_newer_words_for_an_outage():
    said = "# Error: cannot connect to executor localhost:6666. Job is killed.\n"
    assert Bench("oar").submit(Result(9, "OAR_JOB_ID=7\n", said)).failure is Failure.OUTAGE
    said = "Deleting the job = 7 ...\n#ERROR: Unable to notify Almighty\n"
    assert Bench("oar").cancel(["7"], Result(2, "", said)).failure is Failure.OUTAGE


@pytest.mark.parametrize(
    ("complaint", "failure"),
    [
        ("#WARNING: Cannot frag 1 ; This job was already killed.", None),
        ("#WARNING: Cannot frag 1 ; Job does not exist.", None),
        ("#ERROR: Cannot frag 1 ; You are not the right user.", Failure.REFUSED),
    ],
)
def test_cancelling_on_oar_3(complaint, failure):
    said = (
        f"Deleting the job = 1 ...\n{complaint}\nDeleting the job = 2 ...\n\n"
        "The job(s) [2]  will be deleted in the near future.\n"
    )
    assert Bench("oar").cancel(["1", "2"], Result(6, "", said)).failure is failure


def test_states_and_causes():
    def events(*kinds):
        return {
            "exit_code": None,
            "events": [{"type": kind, "description": kind} for kind in kinds],
        }

    words = {"1": "Running", "2": "Hold", "3": "Terminated", "4": "Error", "5": "Error"}
    details = {
        "3": {"exit_code": 768},
        "4": events("FRAG_JOB_REQUEST", "WALLTIME"),
        "5": events("FRAG_JOB_REQUEST"),
    }
    bench = Bench("oar")
    statuses = bench.status(list(words), json.dumps(words), json.dumps(details))
    assert [s.state.value for s in statuses.values()] == [
        "running",
        "held",
        "failed",
        "timeout",
        "cancelled",
    ]
    assert statuses["3"].exit_code == 3
    assert bench.commands[0].argv.count("-j") == 5
    with pytest.raises(CommandError):
        bench.status(["1"], Result(25, "", "DB connection error, exiting."))


class TestConformance(Conformance):
    scheduler = "oar"
    options = {"memory_per_core_property_name": "memcore"}  # noqa: RUF012
    samples = Samples.load(
        Path(__file__).with_name("samples.json"),
        outage=Result(25, "", "DB connection error, exiting."),
    )
