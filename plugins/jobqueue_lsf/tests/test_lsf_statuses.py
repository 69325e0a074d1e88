"""Nodes, times, interruptions and exclusion.

statuses.jsonl holds what volclava 2.2 printed. Rows of LSF 10 are composed from its manual.
"""

from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest
from jobqueue_lsf import times
from transcripts import load_transcripts

from jobqueue_core import Interruption, JobState
from jobqueue_core.testing import Bench

SEEN = load_transcripts(Path(__file__).with_name("statuses.jsonl"))
TABLE = SEEN["status: suspended, ended, and kept off its only host"]


def lsf_10(word, ended="-", waits="-", host="n1", start="-", finish="-", left="-"):
    row = "|".join(["7", "0", word, "-", ended, waits, host, start, finish, left])
    bench = Bench("lsf", lsf_version="10.1.0.13")
    found = bench.status(["7"], row)["7"]
    assert [command.env["TZ"] for command in bench.commands] == ["UTC"]
    return found


def in_hours(hours):
    return datetime.now(timezone.utc).replace(second=0, microsecond=0) + timedelta(hours=hours)


def requirements(own):
    bench = Bench("lsf", job_extra_directives=own)
    bench.excluded_nodes = ("n1", "n-2.x", "not'a name")
    return [line.removeprefix("#BSUB -R ") for line in bench.header if " -R " in line]


def test_nodes_and_suspension_on_the_older_family():
    found = Bench("lsf", lsf_version="2.2").status(["2", "3", "4", "7", "8"], TABLE, "")
    assert [found[i].node for i in ("2", "3[1]", "4[2]", "7", "8")] == ["node1"] * 4 + [""]
    assert found["3[1]"].state is JobState.RUNNING
    assert {i: s.interruption for i, s in found.items() if s.interruption} == {
        "3[1]": Interruption.SUSPENDED
    }


def test_one_element_can_be_asked_about():
    found = Bench("lsf", lsf_version="2.2").status(["3[2]"], TABLE, "")
    assert found["3[2]"].state is JobState.RUNNING


def test_an_inactive_queue_is_named():
    answers = SEEN["inactive queue: status"], SEEN["inactive queue: reasons"]
    found = Bench("lsf", lsf_version="2.2").status(["19"], *answers)["19"]
    assert found.reason.startswith("The queue is inactivated")
    assert found.node == ""


@pytest.mark.parametrize("form", ["%b %d %H:%M L", "%b %d %H:%M:%S %Y L"])
def test_the_deadline_is_the_run_limit(form):
    end = in_hours(30)
    found = lsf_10("RUN", finish=end.strftime(form), left="29:59 L")
    assert (found.node, found.deadline) == ("n1", end)


@pytest.mark.parametrize(
    ("word", "hours", "left"),
    [("RUN", 2, "2:0 E"), ("RUN", 2, "2:0 X"), ("RUN", -5, "2:0 L"), ("SSUSP", 2, "2:0 L")],
    ids=["an estimate", "an estimate that is exceeded", "another time zone", "suspended"],
)
def test_what_is_no_deadline(word, hours, left):
    finish = f"{in_hours(hours):%b %d %H:%M} {left[-1]}"
    assert lsf_10(word, finish=finish, left=left).deadline is None


def test_an_expected_start_beside_a_reason_that_holds_the_delimiter():
    start = in_hours(3)
    found = lsf_10("PEND", waits="Not met: a || b;", host="-", start=f"{start:%b %d %H:%M}")
    assert (found.reason, found.node, found.expected_start) == ("Not met: a || b;", "", start)


def test_a_time_without_a_year_is_the_nearest():
    now = datetime(2026, 12, 31, 23, tzinfo=timezone.utc)
    assert times.moment("Jan  1 01:00 L", now) == now + timedelta(hours=2)


@pytest.mark.parametrize("odd", ["", "soon", "Feb 31 10:00", "Dec 26 99:99", "Dec 26 10:00 0000"])
def test_odd_values_are_left_out(odd):
    assert lsf_10("RUN", finish=odd, left="1:0 L").deadline is None
    assert lsf_10("PEND", start=odd).expected_start is None


@pytest.mark.parametrize(
    ("word", "ended", "interruption"),
    [
        ("SSUSP", "-", Interruption.SUSPENDED),
        ("EXIT", "TERM_PREEMPT: job killed after preemption", Interruption.PREEMPTED),
        ("ZOMBI", "-", Interruption.NODE_FAILED),
        ("UNKWN", "-", None),
        ("EXIT", "TERM_OWNER: job killed by owner", None),
    ],
)
def test_interruptions(word, ended, interruption):
    found = lsf_10(word, ended)
    assert (found.interruption, found.node) == (interruption, "n1")


@pytest.mark.parametrize(
    ("own", "merged"),
    [
        ([], "select[hname!='n1' && hname!='n-2.x']"),
        (['-R "a || b"'], "select[(hname!='n1' && hname!='n-2.x') && (a || b)]"),
        (["-R select[hname!=n9]"], "select[(hname!='n1' && hname!='n-2.x') && (hname!=n9)]"),
        (['-m "n1 n5"'], "select[hname!='n-2.x']"),
    ],
)
def test_exclusion_joins_the_users_requirement(own, merged):
    assert requirements(own) == [f'"{merged}"']


@pytest.mark.parametrize(
    "own", ["-nnodes 2", '-R "2*{a} + {b}"', '-R "hname == n1"', """-R 'model=="a"'"""]
)
def test_nothing_is_excluded_where_that_could_change_the_users_request(own):
    assert not [text for text in requirements([own]) if "!=" in text]
