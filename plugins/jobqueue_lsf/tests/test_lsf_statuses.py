"""Nodes, times, interruptions and exclusion.

statuses.jsonl holds what volclava 2.2 printed. Rows of LSF 10 are composed from its manual.
"""

from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest
from jobqueue_lsf import times
from standins.jobs import granted, in_german
from transcripts import load_transcripts

from jobqueue_core import CommandError, Interruption, JobState, Result
from jobqueue_core.testing import Bench

SEEN = load_transcripts(Path(__file__).with_name("statuses.jsonl"))
TABLE = SEEN["status: suspended, ended, and kept off its only host"]
USAGE = SEEN["with usage: exclusive, an array, held, cancelled while held, running"]


def row(word, ended="-", waits="-", host="n1", estimate="-", start="-", finish="-", more="-|-"):
    return "|".join(["7", "0", word, "-", ended, waits, host, estimate, start, finish, more])


def lsf_10(*arguments, **fields):
    bench = Bench("lsf", lsf_version="10.1.0.13")
    found = bench.status(["7"], row(*arguments, **fields))["7"]
    assert [(c.env["TZ"], c.env["LC_ALL"]) for c in bench.commands] == [("UTC", "C")]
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


@pytest.mark.parametrize("form", ["%b %d %H:%M", "%b %d %H:%M:%S %Y"])
@pytest.mark.parametrize("hours_ahead", [0, 0.25, -0.25, -7])
def test_the_start_and_the_run_limit_are_by_lsfs_clock(form, hours_ahead):
    start = in_hours(hours_ahead)
    end = start + timedelta(hours=30)
    found = lsf_10("RUN", start=start.strftime(form), finish=f"{end.strftime(form)} L")
    assert (found.started_at, found.deadline, found.ended_at) == (start, end, None)


@pytest.mark.parametrize(
    ("word", "mark"),
    [("RUN", "E"), ("RUN", "X"), ("SSUSP", "L")],
    ids=["an estimate", "an estimate that is exceeded", "suspended"],
)
def test_what_is_no_deadline(word, mark):
    assert lsf_10(word, start="Dec 26 10:00", finish=f"Dec 26 12:00 {mark}").deadline is None


def test_an_ended_job_has_its_times_and_size_in_any_locale():
    times = {"start": "Oct 31 23:59:50 2026", "finish": "Nov  1 00:00:07 2026 L"}
    with in_german():
        found = lsf_10("DONE", **times, more="128|n1:0,1,0,1;n2:3,3")
    assert found.started_at == datetime(2026, 10, 31, 23, 59, 50, tzinfo=timezone.utc)
    assert (found.ended_at - found.started_at).total_seconds() == 17
    assert (found.cores, found.gpus) == (128, 3)


def test_a_job_that_never_ran_has_neither():
    found = lsf_10("EXIT", host="-", finish="Dec 26 12:00", more="0|-")
    assert (found.started_at, found.ended_at, found.cores, found.gpus) == (None,) * 4


def test_a_fix_pack_without_the_field_for_gpus_gives_the_rest():
    refusal = Result(255, "", "<gpu_alloc> in the format string is not a valid field name.\n")
    found = Bench("lsf", lsf_version="10.1").status(["7"], refusal, row("RUN", more="4"))
    assert (found["7"].node, found["7"].cores) == ("n1", 4)


def test_times_and_slots_on_the_older_family():
    found = Bench("lsf", lsf_version="2.2").status([*"12345"], USAGE, "")
    sizes = {"1": 1, "2[1]": 3, "2[2]": 3, "3": None, "4": None, "5": 2}
    assert {i: s.cores for i, s in found.items()} == sizes
    assert {i for i, s in found.items() if s.started_at} == {"1", "2[1]", "2[2]", "5"}
    spans = {i: (s.ended_at - s.started_at).seconds for i, s in found.items() if s.ended_at}
    assert spans == {"1": 2, "2[1]": 2, "2[2]": 4}


@pytest.mark.parametrize("options", [{"exclusive": True}, {"job_extra_directives": "-x"}])
def test_an_exclusive_job_has_all_slots_of_its_host(options):
    bench = Bench("lsf", lsf_version="2.2", **options)
    assert bench.status(["1"], USAGE, "", SEEN["the size of a host"])["1"].cores == 64
    assert bench.status(["1"], USAGE, "", Result(255, "", "LSF is down"))["1"].cores is None


@pytest.mark.parametrize(
    ("options", "programs", "expected"),
    [
        ({}, {}, "8+0"),
        ({"job_extra_directives": '-gpu "num=2"'}, {}, "8+4"),
        ({"exclusive": True}, {"bhosts": f"echo '{SEEN['the size of a host'].stdout}'"}, "128+0"),
        ({"exclusive": True}, {"bhosts": "echo HOST_NAME; echo a ok - -"}, "192+0"),
    ],
)
def test_what_a_script_reports(tmp_path, options, programs, expected):
    job = {"LSB_MCPU_HOSTS": "a 3 b 4 a 1 ", "CUDA_VISIBLE_DEVICES": "2,3"}
    assert granted(Bench("lsf", **options), tmp_path, programs, **job) == (expected, "2,3")


def test_a_row_that_cannot_be_read_is_not_a_job_that_is_gone():
    bench = Bench("lsf", lsf_version="2.2")
    with pytest.raises(CommandError):
        bench.status(["3"], TABLE.stdout.replace("USUSP", "NEWST"), "")
    listing = TABLE.stdout + f"11      alice NEWST normal  a  a  w-{Bench.TAG} Dec 26 21:10\n"
    assert bench.find(listing).failure


def test_an_expected_start_beside_a_reason_that_holds_the_delimiter():
    start = in_hours(3)
    found = lsf_10("PEND", waits="Not met: a || b;", host="-", estimate=f"{start:%b %d %H:%M}")
    assert (found.reason, found.node, found.expected_start) == ("Not met: a || b;", "", start)


def test_a_time_without_a_year_is_the_nearest():
    now = datetime(2026, 12, 31, 23, tzinfo=timezone.utc)
    assert times.moment("Jan  1 01:00 L", now) == now + timedelta(hours=2)


@pytest.mark.parametrize("odd", ["", "soon", "Feb 31 10:00", "Dec 26 99:99", "Dec 26 10:00 0000"])
def test_odd_values_are_left_out(odd):
    assert lsf_10("RUN", start=odd, finish=f"{odd} L").deadline is None
    assert lsf_10("PEND", estimate=odd).expected_start is None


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
