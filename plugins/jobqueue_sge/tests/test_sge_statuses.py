"""Nodes, interruptions, accounting and exclusion.

statuses.jsonl holds what Son of Grid Engine 8.1.9 printed, less fields that nobody reads.
"""

from pathlib import Path

import pytest
from transcripts import load_transcripts

from jobqueue_core import Interruption, JobState, Result, Status
from jobqueue_core.testing import Bench

SEEN = load_transcripts(Path(__file__).with_name("statuses.jsonl"))


def history(job_ids, *answers, **options):
    return Bench("sge", job_name="w", **options).history(job_ids, *answers)


def exclusions(**options):
    bench = Bench("sge", **options)
    bench.excluded_nodes = ("n1", "n-2.x", "not a name")
    return [line for line in bench.header if "h=!" in line]


def test_suspension_and_rescheduling_into_a_disabled_queue():
    listing = SEEN["rescheduled into a disabled queue, and suspended"]
    found = Bench("sge").status(["16", "17"], listing, SEEN["details of the rescheduled job"])
    assert {i: (s.state.value, s.node, s.interruption) for i, s in found.items()} == {
        "16": ("pending", "", Interruption.PREEMPTED),
        "17.1": ("running", "node1", Interruption.SUSPENDED),
        "17.2": ("running", "node1", None),
    }
    assert found["16"].reason == 'queue instance "all.q@node1" dropped because it is disabled'


def test_a_second_run_is_not_interrupted():
    found = Bench("sge").status(["16"], SEEN["running again"])["16"]
    assert (found.state, found.interruption, found.deadline) == (JobState.RUNNING, None, None)


@pytest.mark.parametrize(
    ("letters", "interruption"),
    [("S", Interruption.SUSPENDED), ("ds", None), ("P", Interruption.PREEMPTED), ("qw", None)],
)
def test_other_letters_as_the_manuals_have_them(letters, interruption):
    listing = SEEN["running again"].stdout.replace(">Rr<", f">{letters}<")
    assert Bench("sge").status(["16"], listing, "")["16"].interruption is interruption


def test_the_tasks_of_an_array_take_one_look_up():
    bench = Bench("sge", job_name="w")
    assert bench.history(["19.1", "19.2", "19.3"], SEEN["accounting: array"]) == {
        "19.1": Status(JobState.COMPLETED, "", 0),
        "19.2": Status(JobState.FAILED, "", 3),
    }
    assert [str(command) for command in bench.commands] == ["qacct -j 19"]


@pytest.mark.parametrize(
    ("case", "job_id", "state", "interruption"),
    [
        ("h_rt", "18", JobState.TIMEOUT, None),
        ("rescheduled, then deleted", "16", JobState.CANCELLED, None),
        ("node restarted", "21", JobState.FAILED, Interruption.NODE_FAILED),
    ],
)
def test_endings(case, job_id, state, interruption):
    found = history(["9999", job_id], SEEN["accounting: unknown"], SEEN[f"accounting: {case}"])
    (status,) = found.values()
    assert (status.state, status.node, status.interruption) == (state, "node1", interruption)


def test_a_limit_that_struck_early_was_not_that_of_time():
    record = SEEN["accounting: h_rt"].stdout.replace("h_rt=3", "h_rt=300")
    assert history(["18"], record)["18"].state is JobState.FAILED


def test_without_the_request_on_record_the_walltime_stands_in():
    record = SEEN["accounting: h_rt"].stdout.replace("h_rt=3", "")
    assert history(["18"], record, walltime=3)["18"].state is JobState.TIMEOUT


def test_what_is_no_news():
    assert history(["16"], SEEN["accounting: only the run that was rescheduled"]) == {}
    assert history(["16"], Result(1, "", "accounting: No such file or directory")) == {}
    assert history(["16"], "jobname w\njobnumber 16\nfailed ?\n") == {}
    assert Bench("sge", job_name="other").history(["18"], SEEN["accounting: h_rt"]) == {}


def test_exclusion():
    assert exclusions(resource_spec="arch=lx*") == ["#$ -l h=!(n1|n-2.x)"]
    assert exclusions(queue="all.q@n-2") == ["#$ -l h=!(n1)"]


@pytest.mark.parametrize(
    "options",
    [
        {"job_extra_directives": "-l h=n*"},
        {"job_extra_directives": "-l arch=lx*,hostname=n*"},
        {"resource_spec": "h=n*"},
    ],
)
def test_a_users_own_request_for_hosts_is_left_alone(options):
    assert exclusions(**options) == []
