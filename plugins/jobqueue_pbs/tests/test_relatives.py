"""Torque and Moab. No real one was at hand, so the answers are composed from their manuals."""

import pytest

from jobqueue_core import CommandError, ConfigError, Failure, JobState, Result, Status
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


def test_torques_arrays_and_states():
    bench = Bench("torque")
    assert bench.submit("4[].srv\n", jobs=2).ids == ("4[1].srv", "4[2].srv")
    assert bench.commands[0].argv[3:5] == ["-t", "1-2"]
    text = "Job Id: 4[1].srv\n    job_state = R\n\n"
    text += "Job Id: 4[2].srv\n    job_state = C\n    exit_status = 3\n"
    answer = Result(153, text, "qstat: Unknown Job Id Error 9.srv\n")
    assert bench.status(["4[].srv", "9.srv"], answer) == {
        "4[1].srv": Status(JobState.RUNNING),
        "4[2].srv": Status(JobState.FAILED, "", 3),
    }
    with pytest.raises(CommandError):
        bench.status(["9.srv"], Result(1, "", "qstat: cannot connect to server"))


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


class TestTorque(Conformance):
    scheduler = "torque"
    samples = Samples(
        job_id="4.srv",
        accepted="4.srv\n",
        refused=Result(1, "", "qsub: submit error (Unknown queue MSG=requested queue not found)"),
        array="5[].srv\n",
        alive=["Job Id: 4.srv\n    job_state = Q\n"],
        gone=[Result(153, "", "qstat: Unknown Job Id Error 4.srv")],
        outage=Result(1, "", "cannot connect to server srv (errno=111) Connection refused"),
    )


class TestMoab(Conformance):
    scheduler = "moab"
    samples = Samples(
        job_id="12",
        accepted="\n12\n",
        refused=Result(1, "", "ERROR: cannot locate class"),
        array="\n13\n",
        alive=['<Data><queue><job JobID="12" State="Idle"/></queue></Data>'],
        gone=["<Data></Data>", "<Data></Data>"],
        outage=Result(1, "", "ERROR: communication error"),
    )
