"""Torque and Moab. The answers are composed from Torque's source and Moab's manual."""

import pytest

from jobqueue_core import CommandError, ConfigError, Failure, JobState, Result, Status
from jobqueue_core.testing import Bench, Conformance, Outcome, Samples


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


def test_an_array_that_torque_has_forgotten_is_gone():
    answer = Result(1, "", "qstat: Unknown Array ID MSG=unable to find array 4[].srv\n")
    assert Bench("torque").status(["4[].srv"], answer) == {}


@pytest.mark.parametrize(
    ("letter", "attribute", "state", "reason"),
    [
        ("H", "Hold_Types = u", JobState.HELD, "qrls"),
        ("H", "Hold_Types = ", JobState.PENDING, ""),
        ("C", "exit_status = -10", JobState.FAILED, "memory"),
        ("C", "exit_status = -11", JobState.TIMEOUT, "walltime"),
        ("C", "exit_status = -12", JobState.FAILED, "CPU"),
        ("E", "exit_status = -11", JobState.RUNNING, ""),
    ],
)
def test_torques_holds_and_limits(letter, attribute, state, reason):
    text = f"Job Id: 4[1].srv\n    job_state = {letter}\n    {attribute}\n\n"
    status = Bench("torque").status(["4[].srv"], text)["4[1].srv"]
    assert status.state is state
    assert reason in status.reason


def test_torque_finds_a_live_array_by_its_tag():
    def block(job_id, tag, letter):
        return f"Job Id: {job_id}\n    Job_Name = w-{tag}\n    job_state = {letter}\n\n"

    bench = Bench("torque")
    listing = block("3.srv", f"{Bench.TAG}0", "R") + block("4[].srv", Bench.TAG, "Q")
    assert bench.find(listing, jobs=2).ids == ("4[1].srv", "4[2].srv")
    assert bench.find(block("4.srv", Bench.TAG, "C")) == bench.find("") == Outcome()


@pytest.mark.parametrize(
    ("words", "failure"),
    [
        ("Bad Job Array Request MSG=Requested array size too large, limit is 8", Failure.LIMIT),
        ("Maximum number of jobs already in queue for user", Failure.LIMIT),
        ("Pbs Server is currently too busy to service this request.", Failure.OUTAGE),
        ("could not connect to trqauthd", Failure.OUTAGE),
    ],
)
def test_torques_passing_failures(words, failure):
    answer = Result(1, "", f"qsub: submit error ({words})\n")
    assert Bench("torque").submit(answer).failure is failure


def test_cancelling_what_torque_has_forgotten_is_no_failure():
    answer = Result(153, "", "qdel: nonexistent job id: 4.srv\n")
    assert Bench("torque").cancel(["4.srv"], answer).failure is None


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
