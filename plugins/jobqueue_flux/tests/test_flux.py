"""Flux's flags, and its parsers against what flux-core 0.88 printed."""

import json
from datetime import timedelta
from pathlib import Path

import pytest
from standins.jobs import granted
from transcripts import load_transcripts

from jobqueue_core import ConfigError, Failure, Interruption, JobState, Result
from jobqueue_core.testing import Bench, Conformance, Samples

SEEN = load_transcripts(Path(__file__).with_name("transcripts.jsonl"))


def command(jobs=1, **options):
    bench = Bench("flux", **options)
    bench.submit(jobs=jobs)
    return list(bench.commands[0].argv)


def status(case):
    job_id = SEEN[case].command.argv[3]
    return Bench("flux").status([job_id], SEEN[case])[job_id]


def test_a_job_of_one_node():
    argv = command(cores=4, gpus=2, walltime="90", queue="pbatch", account="gene lab")
    assert argv[:14] == [
        *("flux", "submit", "-N", "1", "-n", "1", "-c", "4", "-g", "2", "-t", "5400s"),
        *("--queue=pbatch", "--bank=gene lab"),
    ]


def test_a_job_of_several_nodes_is_a_batch_job_and_has_no_copies():
    assert command(nodes=3, cores=2)[:8] == ["flux", "batch", "-N", "3", "-n", "3", "-c", "2"]
    bench = Bench("flux", nodes=3)
    assert not bench.has_arrays
    assert 'flux run -N 3 "$jq_script"' in bench.script


@pytest.mark.parametrize("directive", ["-t 2h", "#flux: --time-limit=120  # minutes", "-t120m"])
def test_a_users_time_limit_replaces_ours(directive):
    assert Bench("flux", job_extra_directives=[directive]).walltime == timedelta(hours=2)
    argv = command(job_extra_directives=[directive])
    assert sum(word.startswith(("-t", "--time")) for word in argv) == 1
    assert not {"#flux:", "minutes"} & set(argv)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"job_extra_directives": ["-n 4"]}, "Set nodes= and cores="),
        ({"job_extra_directives": ["--cc=1-4"]}, "Use scale"),
        ({"job_extra_directives": ["--cwd='open"]}, "No closing quotation"),
        ({"job_name": "a{b}"}, "job_name"),
        ({"log_directory": "/{{id}}"}, "log_directory"),
        ({"gpus": "a100:1"}, "type of GPU"),
    ],
)
def test_what_flux_would_misread_is_refused(options, words):
    with pytest.raises(ConfigError, match=words):
        Bench("flux", **options)


def test_failed_nodes_are_excluded_beside_a_constraint():
    bench = Bench("flux", constraint="bigmem")
    bench.excluded_nodes = ("node2", "node7")
    assert {"--requires=bigmem", "--requires=-host:node2,node7"} <= set(bench.header)


def test_an_id_has_one_spelling_in_every_locale():
    said = SEEN["submit in a UTF-8 locale"]
    assert Bench("flux").submit(said).ids == (said.stdout.strip().replace("ƒ", "f"),)


def test_copies_are_put_in_the_order_of_their_numbers():
    listing = SEEN["two copies in the order that submit printed"]
    printed = listing.command.argv[3:]
    assert Bench("flux").submit("\n".join(printed), listing, jobs=2, tag="0-1").ids == (
        printed[1],
        printed[0],
    )


@pytest.mark.parametrize(
    "answers",
    [
        [Result(1, "fAAAAAAA\nfBBBBBBB\n", "cc=3: [Errno 1] user has max active jobs\n")],
        ["fAAAAAAA\nfBBBBBBB\n"],
    ],
)
def test_the_accepted_part_of_a_set_is_given_back(answers):
    outcome = Bench("flux").submit(*answers, jobs=3)
    assert outcome.failure
    assert outcome.ids == ("fAAAAAAA", "fBBBBBBB")


def test_copies_whose_order_cannot_be_learned_are_given_back():
    outcome = Bench("flux").submit("fAAAAAAA\nfBBBBBBB\n", SEEN["no broker"], jobs=2)
    assert (outcome.failure, outcome.ids) == (Failure.OUTAGE, ("fAAAAAAA", "fBBBBBBB"))


@pytest.mark.parametrize(
    ("case", "failure"),
    [
        ("too long", Failure.REFUSED),
        ("queue disabled", Failure.LIMIT),
        ("no broker", Failure.OUTAGE),
    ],
)
def test_failed_submits(case, failure):
    assert Bench("flux").submit(SEEN[case]).failure is failure


@pytest.mark.parametrize(
    ("case", "state", "reason", "exit_code"),
    [
        ("held", JobState.HELD, "urgency 0", None),
        ("waits for another", JobState.PENDING, "after-success", None),
        ("running on two nodes", JobState.RUNNING, "", None),
        ("exit 3", JobState.FAILED, "", 3),
        ("time limit", JobState.TIMEOUT, "resource allocation expired", 142),
        ("too big", JobState.FAILED, "unsatisfiable request", None),
        ("cancelled while waiting", JobState.CANCELLED, "", None),
        ("node failed", JobState.FAILED, "node failure on node3", 143),
    ],
)
def test_states(case, state, reason, exit_code):
    found = status(case)
    assert (found.state, found.exit_code) == (state, exit_code)
    assert found.reason.startswith(reason)
    assert found.unsatisfiable is (case == "too big")
    assert found.interruption is (Interruption.NODE_FAILED if case == "node failed" else None)


def test_a_running_job_has_a_node_and_a_deadline():
    found, entry = status("running on two nodes"), json.loads(SEEN["running on two nodes"].stdout)
    assert found.node == "node2"
    assert found.deadline.timestamp() == pytest.approx(entry["t_run"] + 600, abs=1)


def test_a_job_that_ran_has_its_times_and_size():
    found, entry = status("exit 3"), json.loads(SEEN["exit 3"].stdout)
    assert found.started_at.timestamp() == pytest.approx(entry["t_run"], abs=0.01)
    assert found.ended_at.timestamp() == pytest.approx(entry["t_inactive"], abs=0.01)
    assert (found.cores, found.gpus) == (1, None)
    assert status("running on two nodes").ended_at is None
    for found in map(status, ("too big", "cancelled while waiting", "held")):
        assert (found.started_at, found.ended_at, found.cores) == (None, None, None)


def test_gpus_are_counted_on_all_nodes():
    """The summary is composed, from the scheduler's source."""
    summary = "rank[0-1,4]/core[0-3],gpu[0,2] rank2/core0,gpu3 rank3/core0"
    answer = SEEN["exit 3"].stdout.replace("rank0/core0", summary)
    (found,) = Bench("flux").status(["f3yVDSdu"], answer).values()
    assert found.gpus == 7


@pytest.mark.parametrize(("gpus", "devices", "count"), [(2, "2,3", 2), (1, "-1", 0), (0, "0", 0)])
def test_a_script_reports_only_gpus_that_flux_gave(tmp_path, gpus, devices, count):
    flux = {"flux": "case $1 in R) echo 64 ;; getattr) exit 1 ;; esac"}
    said = granted(Bench("flux", gpus=gpus), tmp_path, flux, CUDA_VISIBLE_DEVICES=devices)
    assert said == (f"64+{count}", devices)


def test_an_instance_that_requires_instances_gets_batch_jobs():
    site = {"flux config get ingest.validator.plugins": '["jobspec","require-instance"]\n'}
    assert not Bench("flux", site=site).has_arrays
    argv = command(site=site, job_extra_directives=["--cores-per-task=3"])
    assert (argv[1], "--cores-per-slot=3" in argv) == ("batch", True)


# The second is from the source of older versions.
@pytest.mark.parametrize(
    "words",
    [
        "disabled for all jobs in this instance. Please use flux-batch(1) or flux-alloc(1)",
        "is disabled for this instance. Please use the batch or alloc subcommands of flux-mini(1)",
    ],
)
def test_jobs_that_are_refused_as_direct_are_sent_once_more_as_batch_jobs(words):
    refusal, bench = Result(1, "", f"[Errno 22] Direct job submission {words}\n"), Bench("flux")
    assert bench.submit(refusal, "fAAAAAAA", "fBBBBBBB", jobs=2).ids == ("fAAAAAAA", "fBBBBBBB")
    argv = bench.commands[2].argv
    assert argv[:3] == ["flux", "batch", "--env=FLUX_JOB_CC=2"]
    assert f"--job-name=dask-worker-{Bench.TAG}.2" in argv
    assert not [word for word in argv if "--cc" in word or "{cc}" in word]
    assert bench.submit(refusal, "fAAAAAAA", refusal, jobs=2).ids == ("fAAAAAAA",)
    assert bench.submit(refusal, refusal, '{"jobs": []}').failure is Failure.REFUSED


def test_purged_jobs_are_gone():
    bench, known = Bench("flux"), SEEN["one id unknown"].command.argv[3]
    assert list(bench.status([known, "fAAAAAAA"], SEEN["one id unknown"])) == [known]
    assert bench.status(["fAAAAAAA", "fBBBBBBB"], SEEN["all ids unknown"]) == {}
    assert not bench.cancel(["fAAAAAAA"], SEEN["cancel of ended and unknown jobs"]).failure


class TestConformance(Conformance):
    scheduler = "flux"
    cannot_ask_for = ("memory",)
    samples = Samples.load(Path(__file__).with_name("samples.json"), outage=SEEN["no broker"])
