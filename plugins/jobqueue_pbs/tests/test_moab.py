"""Moab, and the header that it shares with Torque. The answers are composed from its manual."""

import pytest

from jobqueue_core import ConfigError, Failure, JobState, Result, Status
from jobqueue_core.testing import Bench, Conformance, Samples


@pytest.mark.parametrize("scheduler", ["torque", "moab"])
def test_nodes_and_ppn_with_memory_apart(scheduler):
    header = Bench(scheduler, cores=4, memory="4GiB", gpus=1, account="a").header
    assert {"#PBS -l nodes=1:ppn=4:gpus=1", "#PBS -l mem=4096mb", "#PBS -A a"} <= set(header)
    assert not [line for line in header if "select=" in line]
    with pytest.raises(ConfigError, match="names a user"):
        Bench(scheduler, pbs_project="a")


def test_a_users_memory_leaves_the_cores():
    header = Bench("torque", cores=4, memory="4GiB", job_extra_directives="-l mem=1gb").header
    assert [line for line in header if "mem=" in line or "ppn" in line] == [
        "#PBS -l nodes=1:ppn=4",
        "#PBS -l mem=1gb",
    ]


def test_a_submit_that_moab_timed_out_on_is_sought_past_its_cache():
    bench = Bench("moab")
    answer = Result(1, "", "ERROR:  client timed out after 30 seconds (hostname:port=srv:42559)\n")
    assert bench.submit(answer).failure is Failure.OUTAGE
    listing = f'<Data><queue><job JobID="7" JobName="w-{Bench.TAG}" State="Idle"/></queue></Data>'
    assert bench.find(listing).ids == ("7",)
    assert str(bench.commands[0]) == "showq --xml --blocking"


@pytest.mark.parametrize(
    ("said", "job_id"), [("\nMoab.12\n", "Moab.12"), ("\n12\n", "12"), ("12.srv\n", "12")]
)
def test_moabs_ids(said, job_id):
    assert Bench("moab").submit(said).ids == (job_id,)


def test_moabs_states_and_cancel():
    live = '<Data><queue><job JobID="7[1]" State="Running"/>'
    live += '<job JobID="7(3)" State="Idle"/></queue></Data>'
    ended = '<Data><queue><job JobID="8" State="Completed" CompletionCode="3"/></queue></Data>'
    bench = Bench("moab")
    assert bench.status(["7", "8"], live, ended) == {
        "7[1]": Status(JobState.RUNNING),
        "7": Status(JobState.PENDING),
        "8": Status(JobState.FAILED, "", 3),
    }
    assert (
        bench.cancel(["7"], Result(1, "", "ERROR: communication error")).failure is Failure.OUTAGE
    )
    assert str(bench.commands[0]) == "canceljob 7"


def test_torques_exit_status_for_a_qdel_is_a_cancel():
    ended = '<Data><job JobID="8" State="Completed" CompletionCode="271"/></Data>'
    assert Bench("moab").status(["8"], "<Data></Data>", ended) == {"8": Status(JobState.CANCELLED)}


class TestMoab(Conformance):
    scheduler = "moab"
    samples = Samples(
        job_id="12",
        accepted="\n12\n",
        refused=Result(1, "", "ERROR: cannot locate class"),
        array="\n13\n",
        alive=['<Data><queue><job JobID="12" State="Idle"/></queue></Data>'],
        found=['<Data><queue><job JobID="12" JobName="w-00000000-1" State="Idle"/></queue></Data>'],
        gone=["<Data></Data>", "<Data></Data>"],
        outage=Result(1, "", "ERROR: communication error"),
    )
