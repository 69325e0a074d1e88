"""What releases wrote must open in every later one. Never rewrite ``reports/`` or ``answers/``."""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from jobqueue_core import JobState
from jobqueue_core.cli.main import main
from jobqueue_core.costs.store import FORMAT
from jobqueue_core.detached.link import read_answer

HERE = Path(__file__).parent
STORED = sorted(HERE.glob("reports/*/*.json"))


def test_every_format_is_kept():
    assert {json.loads(path.read_text())["format"] for path in STORED} == set(range(1, FORMAT + 1))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.parent.name)
def test_a_stored_report_opens_whole(stored, state_home):
    (state_home / "reports").mkdir(parents=True)
    shutil.copy(stored, state_home / "reports")
    written = json.loads(stored.read_text())
    shown = json.loads(CliRunner().invoke(main, ["report", "analysis", "--json"]).output)
    for name, pool in written.pop("pools").items():
        assert pool.items() <= shown["pools"][name].items()
    assert written.items() <= shown.items()
    assert "0.0369 core-hours of max_core_hours=10" in CliRunner().invoke(main, ["report"]).output


def test_a_handle_reads_the_answers_of_an_owner_whose_classes_lie_elsewhere():
    report, jobs = read_answer((HERE / "answers/1/report_and_jobs.pickle").read_bytes())
    assert (report.name, report.pools["large"].tasks) == ("analysis", 20)
    assert [(job.pool, job.state) for job in jobs] == [
        ("small", JobState.RUNNING),
        ("large", JobState.RUNNING),
    ]
    assert "Core-hours" in repr(report)
    assert "<svg" in report._repr_html_()


@pytest.mark.parametrize(
    "damage",
    [{"started_at": "x"}, {"as_of": 1e400}, {"name": None}, {"history": [[0, "x", 0]]}],
    ids=str,
)
def test_a_damaged_report_is_named_and_hides_no_other(state_home, damage):
    (folder := state_home / "reports").mkdir(parents=True)
    (folder / "bad.json").write_text(json.dumps(json.loads(STORED[0].read_text()) | damage))
    shutil.copy(STORED[0], folder)
    assert "bad.json: ValueError" in CliRunner().invoke(main, ["report", "bad"]).output
    assert CliRunner().invoke(main, ["report"]).exit_code == 0
