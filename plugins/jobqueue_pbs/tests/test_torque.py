"""Torque. torque.jsonl holds what 6.1.3 printed; a test that changes an answer says so."""

from datetime import datetime, timezone
from pathlib import Path

import pytest
from transcripts import load_transcripts

from jobqueue_core import CommandError, Failure, Interruption, JobState, Result, Status
from jobqueue_core.batch.configure import configure
from jobqueue_core.testing import Bench, Conformance, Outcome, Samples

SEEN = load_transcripts(Path(__file__).with_name("torque.jsonl"))


def seen(start):
    (result,) = (result for case, result in SEEN.items() if case.startswith(start))
    return result


LIVE = seen("status: running, held, queued")
OVER_LIMITS = seen("status: over walltime")
DELETED = seen("status after qdel")


def statuses(answer):
    """By the id without its server. Torque answers for whatever it was asked."""
    found = Bench("torque").status(["0.node1"], answer)
    return {job_id.removesuffix(".node1"): status for job_id, status in found.items()}


def test_ids():
    bench = Bench("torque")
    assert bench.submit(SEEN["submit an array"], jobs=2).ids == ("1[1].node1", "1[2].node1")
    assert bench.commands[0].argv[3:5] == ["-t", "1-2"]


@pytest.mark.parametrize("case", [case for case in SEEN if case.startswith("submit with")])
def test_refusals_keep_the_servers_words(case):
    outcome = Bench("torque").submit(SEEN[case])
    assert outcome.failure is Failure.REFUSED
    assert SEEN[case].stderr.strip() in outcome.message


@pytest.mark.parametrize("case", [case for case in SEEN if case.startswith("rejected")])
def test_limits_pass(case):
    assert Bench("torque").submit(SEEN[case]).failure is Failure.LIMIT


@pytest.mark.parametrize(
    "words",
    ["Pbs Server is currently too busy to service this request.", "could not connect to trqauthd"],
)
def test_outages_as_its_source_words_them(words):
    answer = Result(1, "", f"qsub: submit error ({words})\n")
    assert Bench("torque").submit(answer).failure is Failure.OUTAGE


def test_an_outage_is_no_answer():
    bench = Bench("torque")
    assert bench.submit(SEEN["server down: submit"]).failure is Failure.OUTAGE
    assert bench.find(SEEN["server down: status of everything"]).failure is Failure.OUTAGE
    assert bench.cancel(["29.node1"], SEEN["server down: cancel"]).failure is Failure.OUTAGE
    with pytest.raises(CommandError, match="cannot connect"):
        statuses(SEEN["server down: status"])


def test_live_jobs_beside_an_unknown_id():
    found = statuses(LIVE)
    assert found == {
        "0": Status(JobState.RUNNING),
        "9": Status(JobState.HELD, "state H (see qrls)"),
        "12": Status(JobState.PENDING, "Not Running: Queue not started."),
    }
    deadline = datetime(2026, 12, 26, 19, 47, 33, tzinfo=timezone.utc)
    assert (found["0"].node, found["0"].deadline) == ("node1", deadline)


def test_there_is_no_deadline_once_a_suspension_has_changed_the_time_left():
    assert statuses(LIVE.stdout.replace("Remaining = 564", "Remaining = 200"))["0"].deadline is None


def test_the_elements_of_an_array():
    found = list(statuses(seen("status of an array: exit 0")).values())
    assert found[:2] == [Status(JobState.COMPLETED, "", 0), Status(JobState.FAILED, "", 3)]
    assert [status.state.value for status in found[2:]] == ["running"] * 2 + ["pending"] * 3


def test_a_throttled_array_is_not_held():
    answer = SEEN["status of a throttled array"].stdout
    assert statuses(answer)["11[2]"].state is JobState.PENDING
    assert "slot limit" in statuses(answer)["11[2]"].reason
    # The same answer, while Torque builds the array, and with a user's hold as well.
    assert statuses(answer.replace("Types = l", "Types = a"))["11[2]"] == Status(JobState.PENDING)
    assert statuses(answer.replace("Types = l", "Types = ul"))["11[2]"].state is JobState.HELD


def test_qdel_is_a_cancel_whether_the_job_ran_or_waited():
    assert statuses(DELETED) == dict.fromkeys(["5", "6", "12"], Status(JobState.CANCELLED))
    found = statuses(SEEN["status of a cancelled array"]).values()
    assert [status.state.value for status in found] == ["completed", "failed", *["cancelled"] * 5]


def test_a_time_limit_is_not_taken_for_the_requeue_that_has_its_number_on_pbs():
    found = statuses(OVER_LIMITS)["2"]
    assert (found.state, found.node, found.interruption) == (JobState.TIMEOUT, "node1", None)


@pytest.mark.parametrize(
    ("code", "state", "reason", "interruption"),
    [
        ("271", JobState.TIMEOUT, "walltime", None),  # A qdel after the walltime, as by Maui.
        ("-10", JobState.FAILED, "memory", None),
        ("-12", JobState.FAILED, "CPU", None),
        ("-4", JobState.FAILED, "-4", Interruption.NODE_FAILED),
        ("-14", JobState.FAILED, "-14", None),
    ],
)
def test_the_same_job_with_other_exit_statuses_of_its_source(code, state, reason, interruption):
    found = statuses(OVER_LIMITS.stdout.replace("exit_status = -11", f"exit_status = {code}"))["2"]
    assert (found.state, found.interruption) == (state, interruption)
    assert reason in found.reason


@pytest.mark.parametrize(("letter", "interruption"), [("S", Interruption.SUSPENDED), ("E", None)])
def test_the_same_job_in_other_states_still_runs(letter, interruption):
    found = statuses(OVER_LIMITS.stdout.replace("job_state = C", f"job_state = {letter}"))["2"]
    assert (found.state, found.interruption) == (JobState.RUNNING, interruption)


@pytest.mark.parametrize("case", ["status of an unknown array", "keep_completed=0: status"])
def test_what_torque_has_forgotten_is_gone(case):
    assert statuses(seen(case)) == {}


def test_a_live_array_is_found_by_its_tag():
    listing, bench = SEEN["status of an array without -t"].stdout, Bench("torque")

    def tagged(name):
        return listing.replace(f"Job_Name = {name}\n", f"Job_Name = {name}-{Bench.TAG}\n")

    assert bench.find(tagged("arr"), jobs=2).ids == ("1[1].node1", "1[2].node1")
    assert bench.find(tagged("k9")) == Outcome()  # It has ended.
    assert bench.find(seen("status of everything, with no jobs")) == Outcome()


@pytest.mark.parametrize("case", [case for case in SEEN if case.startswith("cancel")])
def test_only_a_malformed_id_fails_a_cancel(case):
    bench = Bench("torque", site={"qstat": SEEN["status of a cancelled array"]})
    failure = bench.cancel(SEEN[case].command.argv[1:], SEEN[case]).failure
    assert failure is (Failure.REFUSED if "malformed" in case else None)


def test_ids_are_cancelled_together():
    bench = Bench("torque")
    bench.cancel(["1[].node1", "5.node1"], "")
    assert [str(command) for command in bench.commands] == ["qdel '1[].node1' 5.node1"]


def test_elements_that_are_not_built_yet_are_pending_and_their_cancel_waits():
    built = SEEN["status of a throttled array"].stdout
    building = built.replace("Types = l", "Types = a")
    assert statuses(building)["11[]"] == Status(JobState.PENDING)
    assert "11[]" not in statuses(built)
    bench = Bench("torque")
    assert bench.cancel(["11[9].node1"], building, "", built, "").failure is None
    assert [command.argv[0] for command in bench.commands] == ["qstat", "sleep", "qstat", "qdel"]


def largest_array(server, **options):
    def execute(command, timeout):
        return SEEN[server] if server and "-B" in command.argv else Result(1)

    return configure("torque", options, execute).policy.max_array_size


@pytest.mark.parametrize(
    ("server", "size"), [("the server", 300), ("the server, with idle_slot_limit", 20), ("", 300)]
)
def test_no_array_has_more_elements_than_torque_shows_and_cancels(server, size):
    assert largest_array(server) == size


def test_a_larger_array_that_the_user_asks_for_gets_a_warning():
    with pytest.warns(UserWarning, match="Set max_array_size=300"):
        assert largest_array("the server", max_array_size=400) == 400


class TestConformance(Conformance):
    scheduler = "torque"
    samples = Samples.load(
        Path(__file__).with_name("torque_samples.json"), outage=SEEN["server down: submit"]
    )
