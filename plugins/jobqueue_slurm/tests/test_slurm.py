"""Answers are as Slurm 22.05 and 26.05 print them. Federations and limits follow its source."""

from datetime import timedelta
from pathlib import Path

import pytest

from jobqueue_core import CommandError, ConfigError, Failure, JobState, Result, Status
from jobqueue_core.testing import Bench, Conformance, Samples


def header(**options):
    return [line.removeprefix("#SBATCH ") for line in Bench("slurm", **options).header]


def refusal(words):
    return Result(1, "", f"sbatch: error: Batch job submission failed: {words}\n")


def test_header():
    options = {"cores": 8, "memory": "16GB", "walltime": "2h", "queue": "gpu", "gpus": 2}
    assert header(**options, account='a "b" \\#', log_directory="/logs/50%") == [
        "-J dask-worker-00000000-1",
        "-p gpu",
        '-A "a \\"b\\" \\\\#"',
        "-N 1",
        "-n 1",
        "--cpus-per-task=8",
        "--mem=15259M",
        "-t 02:00:00",
        "--gres=gpu:2",
        "-o /logs/50%%/dask-worker-00000000-1-1.log",
        "--open-mode=append",
    ]


@pytest.mark.parametrize(("text", "seconds"), [(90, 5400), ("5:30", 330), ("1-2", 93600)])
def test_bare_walltimes(text, seconds):
    assert Bench("slurm", walltime=text).walltime == timedelta(seconds=seconds)


def test_memory_per_cpu_replaces_mem_and_workers_still_get_a_limit():
    bench = Bench("slurm", memory="12GB", job_extra_directives=["--mem-per-cpu=500M"])
    assert [line for line in bench.header if "--mem" in line] == ["#SBATCH --mem-per-cpu=500M"]
    assert "--memory-limit $((jq_memory / 1))" in bench.script


@pytest.mark.parametrize("skip", ["--mem", ["--mem"]])
def test_skipping_spares_the_users_lines(skip):
    lines = header(
        memory="12GB", job_directives_skip=skip, job_extra_directives=["--mem-per-cpu=8G"]
    )
    assert [line for line in lines if "--mem" in line] == ["--mem-per-cpu=8G"]
    assert "-N 1" in lines


def test_skipping_cpus_leaves_the_workers_shape():
    script = Bench("slurm", cores=8, processes=2, job_directives_skip=["--cpus-per-task"]).script
    assert "--cpus-per-task" not in script
    assert "--nworkers 2 --nthreads 4" in script


@pytest.mark.parametrize("own", ["-t 10", "--time=10", "--time 0:10:00", "#SBATCH -t10"])
def test_a_users_time_limit_is_the_deadline(own):
    bench = Bench("slurm", walltime="2h", job_extra_directives=[own, "--exclusive # not -t 5"])
    assert bench.walltime == timedelta(minutes=10)
    assert "#SBATCH -t 02:00:00" not in bench.header


def test_time_min_leaves_the_walltime_until_squeue_gives_the_real_end():
    assert Bench("slurm", job_extra_directives="--time-min=5").walltime == timedelta(minutes=30)


def test_a_flag_inside_a_value_is_no_flag():
    assert Bench("slurm", job_extra_directives='--comment="a -t 5"').walltime == timedelta(
        minutes=30
    )


@pytest.mark.parametrize(
    "options", [{"job_directives_skip": "-t "}, {"job_extra_directives": "-t infinite"}]
)
def test_an_unknown_deadline_warns(options):
    with pytest.warns(UserWarning, match="will not be drained"):
        assert Bench("slurm", **options).walltime is None


def test_a_users_name_keeps_our_tag_and_an_array_is_refused():
    bench = Bench("slurm", job_extra_directives="--job-name=mine")
    bench.submit("4\n")
    assert f"--job-name=mine-{Bench.TAG}" in bench.commands[0].argv
    with pytest.raises(ConfigError, match="array"):
        Bench("slurm", job_extra_directives="--array=1-9")


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("4\n", "4"),
        ("Submitted batch job 4\n", "4"),
        ("Submitted batch job 4 on cluster west\n", "4;west"),
        (Result(0, "You have 3 days left\n4\n", "sbatch: Warning: 2 nodes\n"), "4"),
        ("3\n4\n", Failure.REFUSED),
        (Result(1, "3\n", "sbatch: error: no\n"), Failure.REFUSED),
        (refusal("Invalid partition name specified"), Failure.REFUSED),
        (refusal("Invalid job array specification"), Failure.LIMIT),
        (Result(1, "", "sbatch: error: QOSMaxSubmitJobPerUserLimit\n"), Failure.LIMIT),
        (refusal("Unable to contact slurm controller (connect failure)"), Failure.OUTAGE),
        (refusal("Socket timed out on send/recv operation"), Failure.OUTAGE),
        (refusal("Rate limit exceeded, please retry later"), Failure.OUTAGE),
        (refusal("Message receive failure"), Failure.OUTAGE),
        (refusal("Unable to create job record, try again"), Failure.LIMIT),
        (refusal("MaxJobCount limit reached"), Failure.LIMIT),
        (Result(1, "", "sbatch: Job creation temporarily disabled, retrying\n"), Failure.LIMIT),
    ],
)
def test_submit(answer, expected):
    outcome = Bench("slurm").submit(answer)
    assert (outcome.failure or outcome.ids[0]) == expected


def test_a_cluster_name_follows_the_id():
    bench = Bench("slurm")
    assert bench.submit("15;west\n", jobs=2).ids == ("15_1;west", "15_2;west")
    statuses = bench.status(["15;west"], "15_1|RUNNING|0|None\n")
    assert statuses == {"15_1;west": Status(JobState.RUNNING)}
    assert "--clusters=west" in bench.commands[0].argv
    bench.cancel(["15_2;west", "9"], "", "")
    assert [str(command) for command in bench.commands] == [
        "scancel --clusters=west 15_2",
        "scancel 9",
    ]


def test_a_submission_is_found_on_the_cluster_that_took_it():
    rows = f"14|east|other\n15|west|a|b-{Bench.TAG}\n"
    assert Bench("slurm", job_extra_directives="-M east,west").find(rows).ids == ("15;west",)
    assert Bench("slurm").find(rows).ids == ("15",)


def test_siblings_in_a_federation_are_one_submission():
    rows = f"67108870|east|a-{Bench.TAG}\n67108870|west|a-{Bench.TAG}\n"
    assert Bench("slurm", job_extra_directives="-M east,west").find(rows).ids == ("67108870;east",)


def test_a_submission_is_found_on_the_cluster_that_the_environment_names():
    bench = Bench("slurm")
    assert bench.find("", Result(1, "west\n"), f"15|west|a-{Bench.TAG}\n").ids == ("15;west",)
    assert "--clusters=west" in bench.commands[-1].argv
    assert bench.find("", Result(255, "", "Connection closed")).failure is Failure.OUTAGE
    assert bench.find("", Result(1)).failure is None


def test_the_environment_loses_what_misleads_and_keeps_what_reaches_the_controller():
    bench = Bench("slurm")
    bench.submit("4\n")
    (sbatch,) = bench.commands
    assert {"SLURM_*", "SRUN_CPUS_PER_TASK", "SBATCH_ERROR", "SBATCH_OPEN_MODE"} <= set(sbatch.env)
    assert {"SLURM_CONF", "SLURM_SACK_*"} <= set(sbatch.keep_env)


def test_one_partitions_limit_does_not_doom_a_job_that_has_others():
    rows = "6|PENDING|0:0|PartitionTimeLimit\n7|PENDING|0:0|PartitionTimeLimit\n"
    statuses = Bench("slurm").status(["6", "7"], rows, "6|short\n7|normal,short\n")
    assert [status.state for status in statuses.values()] == [JobState.STUCK, JobState.PENDING]


@pytest.mark.parametrize(
    ("row", "state", "reason", "code"),
    [
        ("PENDING|0|Nodes required are DOWN, DRAINED or|so", "pending", "Nodes required", None),
        ("PENDING|0|JobHeldUser", "held", "JobHeldUser", None),
        ("PENDING|0|PartitionTimeLimit", "stuck", "PartitionTimeLimit (the walltime", None),
        ("PENDING|0|QOSMaxWallDurationPerJobLimit", "stuck", "QOSMaxWall", None),
        ("PENDING|0|QOSMaxJobsPerUserLimit", "pending", "QOSMaxJobs", None),
        ("COMPLETING|0|None", "running", "completing", None),
        ("FAILED|768|NonZeroExitCode", "failed", "", 3),
        ("FAILED|9|JobLaunchFailure", "failed", "killed by signal 9", 137),
        ("FAILED|4021|JobLaunchFailure", "failed", "JobLaunchFailure", None),
        ("OUT_OF_MEMORY|253|None", "failed", "OUT_OF_MEMORY", None),
        ("TIMEOUT|15|TimeLimit", "timeout", "TimeLimit", 143),
        ("CANCELLED|0|None", "cancelled", "", 0),
        ("PENDING|0|MaxMemPerLimit", "stuck", "MaxMemPerLimit", None),
        ("REVOKED|0|None", "pending", "on another cluster", None),
        # From 23.02 on.
        ("RUNNING|0:0|None", "running", "", None),
        ("PENDING|0:0|InvalidAccount", "pending", "InvalidAccount", None),
        ("EXPEDITING|0:0|None", "pending", "", None),
        ("FAILED|3:0|NonZeroExitCode", "failed", "", 3),
        ("FAILED|0:9|RaisedSignal:9(Killed)", "failed", "killed by signal 9", 137),
        ("FAILED|0:53|RaisedSignal:53(Real-time signal 19)", "failed", "JobLaunchFailure", None),
        ("OUT_OF_MEMORY|0:125|OutOfMemory", "failed", "OUT_OF_MEMORY", None),
        ("CANCELLED||None", "cancelled", "", None),
    ],
)
def test_states(row, state, reason, code):
    rows = f"Welcome\n15_2|{row}\n16|RUNNING|0|None\n"
    (status,) = Bench("slurm").status(["15"], rows, "15_2|normal\n").values()
    assert (status.state.value, status.exit_code) == (state, code)
    assert status.reason.startswith(reason) if reason else not status.reason


@pytest.mark.parametrize(
    "answer", ["<html>", "15|RUNNING|0|None\n16|PEND", "15|ODD|0|None", Result(1)]
)
def test_nonsense_is_no_answer(answer):
    with pytest.raises(CommandError):
        Bench("slurm").status(["15", "16"], answer)


class TestConformance(Conformance):
    scheduler = "slurm"
    samples = Samples.load(
        Path(__file__).with_name("samples.json"),
        outage=Result(1, "", "error: Unable to contact slurm controller (connect failure)"),
    )
