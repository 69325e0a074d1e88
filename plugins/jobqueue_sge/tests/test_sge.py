"""Answers are as Son of Grid Engine 8.1.9 printed them, less the fields that nobody reads.

Those of Open Cluster Scheduler follow its source, and those of Univa its manual.
"""

from datetime import timedelta
from pathlib import Path

import pytest

from jobqueue_core import CommandError, ConfigError, Failure, JobState, Result
from jobqueue_core.testing import Bench, Conformance, Samples

SITE = {
    "qconf -spl": "mpi\nthreaded\n",
    "qconf -sp mpi": "allocation_rule    $fill_up\n",
    "qconf -sp threaded": "allocation_rule    $pe_slots\n",
    "qconf -sc": "h_vmem  h_vmem  MEMORY  <=  YES  YES  0  0\n"
    "mem_free  mf  MEMORY  <=  YES  NO  0  0\nram  ram  MEMORY  <=  YES  JOB  0  0\n",
}
DOWN = Result(1, "", "error: commlib error: got select error (Connection refused)\n")


def header(site=SITE, **options):
    return [line.removeprefix("#$ ") for line in Bench("sge", site=site, **options).header]


def listing(*rows):
    jobs = "".join(
        f"<job_list><JB_job_number>{number}</JB_job_number><JB_name>w</JB_name><state>{state}</state>"
        f"{f'<tasks>{task}</tasks>' if task else ''}</job_list>"
        for number, task, state in rows
    )
    return f"<?xml version='1.0'?>\n<job_info><queue_info/><job_info>{jobs}</job_info></job_info>"


def test_header_uses_the_sites_own_names():
    assert header(cores=4, memory="8GiB", project="a b", gpus=1, log_directory="/logs") == [
        "-N dask-worker-00000000-1",
        '-P "a b"',
        "-pe threaded 4",
        "-l h_vmem=2048M",
        "-l gpu=1",
        "-l h_rt=00:30:00",
        "-S /bin/bash",
        "-cwd",
        "-j y",
        "-o /logs/dask-worker-00000000-1-1.log",
    ]


def test_a_named_resource_that_the_site_counts_per_job_is_not_divided():
    lines = header(cores=4, memory="8GiB", memory_resource="ram", parallel_environment="smp")
    assert {"-pe smp 4", "-l ram=8192M"} <= set(lines)


def test_memory_is_divided_by_the_users_own_slots():
    assert "-l h_vmem=1024M" in header(cores=4, memory="8GiB", job_extra_directives="-pe smp 8")


def test_what_the_scheduler_cannot_be_told_warns():
    with pytest.warns(UserWarning, match="not told") as caught:
        lines = header(site={}, cores=4, memory="8GB")
    assert all(
        any(o in str(w.message) for w in caught) for o in ("parallel_env", "memory_resource")
    )
    assert not [line for line in lines if "-pe" in line or "mem" in line.split("/")[0]]


def test_a_bare_walltime_is_seconds_and_two_fields_are_refused():
    assert Bench("sge", walltime="259200").walltime == timedelta(hours=72)
    with pytest.raises(ConfigError, match="no fixed meaning"):
        Bench("sge", walltime="5:30")


@pytest.mark.parametrize("options", [{"project": "a#b"}, {"queue": "a'b"}, {"job_name": "1st"}])
def test_what_grid_engine_cannot_take_is_refused_by_name(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Bench("sge", **options)


def test_submit():
    bench = Bench("sge")
    assert bench.submit('7\nYour job 1 ("f") has been submitted\n').ids == ("1",)
    assert bench.submit('Your job-array 4.1-2:1 ("f") has been submitted\n', jobs=2).ids == (
        "4.1",
        "4.2",
    )
    assert bench.submit("5.1-2:1\n", jobs=2).ids == ("5.1", "5.2")
    assert bench.submit(DOWN).failure is Failure.OUTAGE
    for words, failure in [
        ("only 9 jobs are allowed per user (current job count: 9)", Failure.LIMIT),
        ('request limit "qsub:add:job:*:*=5" exceeded', Failure.OUTAGE),
        ('the requested project "nope" does not exist', Failure.REFUSED),
        ("you tried to submit a job with more than 1001 tasks", Failure.LIMIT),
    ]:
        answer = Result(1, "", f"Unable to run job: job rejected: {words}\nExiting.\n")
        assert bench.submit(answer).failure is failure


def test_states_and_reasons():
    rows = [(1, 0, "dr"), (2, 1, "hr"), (2, 2, "Eqw"), (2, 3, "qw"), (3, 0, "hqw"), (9, 0, "r")]
    details = (
        "job_number:                 2\n"
        "error reason          2:      12/25/2026 08:14:20 [0:2893]: error: can't chdir to /x\n"
        "scheduling info:            cannot run because of slots\n"
    )
    statuses = Bench("sge").status(["1", "2", "3"], listing(*rows), details)
    assert {i: s.state.value for i, s in statuses.items()} == {
        "1": "running",
        "2.1": "running",
        "2.2": "stuck",
        "2.3": "pending",
        "3": "held",
    }
    assert statuses["2.2"].reason == "Eqw, error: can't chdir to /x"
    assert statuses["2.3"].reason == "cannot run because of slots"


@pytest.mark.parametrize(
    ("letters", "state"), [("x", "running"), ("P", "pending"), ("N", "pending")]
)
def test_the_letters_of_other_grid_engines(letters, state):
    assert Bench("sge").status(["1"], listing((1, 0, letters)), "")["1"].state.value == state


def test_open_cluster_scheduler_names_the_error_and_is_not_asked_for_ended_jobs():
    details = "job_number:           1\nerror_reason          1: can't chdir to /x\n"
    bench = Bench("sge")
    statuses = bench.status(["1"], listing((1, 0, "Eqw")), details)
    assert statuses["1"].reason == "Eqw, can't chdir to /x"
    assert " -s prs " in str(bench.commands[0])


def test_running_jobs_take_one_command():
    bench = Bench("sge")
    assert bench.status(["1", "2"], listing((1, 0, "r")))["1"].state is JobState.RUNNING
    assert len(bench.commands) == 1


@pytest.mark.parametrize("answer", [DOWN, "", "<job_info><job_list>"])
def test_nonsense_is_no_answer(answer):
    with pytest.raises(CommandError):
        Bench("sge").status(["1"], answer)


def test_cancelling_what_has_ended_is_no_failure():
    gone = 'alice has deleted job 1\ndenied: job "9" does not exist\n'
    gone += 'job "4" task id range "3-4:1" comprises no tasks\n'
    assert Bench("sge").cancel(["1", "9", "4.3-4"], Result(1, gone)).failure is None
    denied = Result(1, gone + "you do not have the necessary privileges\n")
    assert Bench("sge").cancel(["1", "9", "3"], denied).failure is Failure.REFUSED


class TestConformance(Conformance):
    scheduler = "sge"
    options = {"parallel_environment": "smp", "memory_resource": "mem_free"}  # noqa: RUF012
    samples = Samples.load(Path(__file__).with_name("samples.json"), outage=DOWN)


def test_garbage_among_the_parallel_environments_is_passed_over():
    site = {**SITE, "qconf -spl": "\0\0\nmpi\nthreaded\n"}
    assert "-pe threaded 2" in header(site, cores=2)


@pytest.mark.parametrize(
    ("h_vmem", "requests"),
    [
        ("YES YES 1G", ["mem_free=2048M", "h_vmem=2048M"]),
        ("YES YES 0", ["mem_free=2048M", "h_vmem=2048M"]),
        ("FORCED YES 4G", ["mem_free=2048M", "h_vmem=2048M"]),
        ("YES JOB 4G", ["h_vmem=8192M"]),
        ("YES YES 4G", ["mem_free=2048M"]),
        ("YES NO 0", ["mem_free=2048M"]),
    ],
)
def test_a_limit_whose_default_is_too_low_is_requested_too(h_vmem, requests):
    table = f"h_vmem h_vmem MEMORY <= {h_vmem} 0\nmem_free mf MEMORY <= YES YES 0 0\n"
    lines = header({**SITE, "qconf -sc": table}, cores=4, memory="8GiB")
    assert [line[3:] for line in lines if line.startswith("-l") and "mem" in line] == requests
