"""The tables of pools and jobs."""

import dataclasses
import pickle
import time
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from jobqueue_core import JobRecord, JobState
from jobqueue_core.costs.history import Sample
from jobqueue_core.costs.report import ClusterReport, PoolReport
from jobqueue_core.testing import wait_until
from jobqueue_core.views.status import ClusterStatus, JobList, PoolStatus

NEVER_STARTS = {"job_script_prologue": "sleep 600"}
MARKUP = "<b>\x1b[2J\n"


def report_of(name="mine", pool="default", **fields):
    return ClusterReport(
        name=name,
        id="0000000b",
        state="closed",
        started_at=2000,
        as_of=2060,
        max_core_hours=None,
        pools={pool: PoolReport(**fields)},
        history=(Sample(60, 4, 2),),
    )


def job(number, **fields):
    empty = dict.fromkeys(("exit_code", "started_at", "draining_at", "deadline", "ended_at"))
    usual = {"state": JobState.PENDING, "reason": "", "pool": "default", "workers": ()}
    when = datetime.now().astimezone()
    return JobRecord(
        id=str(number), log_path=Path("x"), submitted_at=when, **empty | usual | fields
    )


def test_everybodys_text_stays_text_in_views_of_pickled_values():
    record = job(MARKUP, reason=MARKUP, node=MARKUP, pool=MARKUP)
    words = dict.fromkeys(("name", "queue", "scaling"), MARKUP)
    numbers = dict.fromkeys(("jobs_with_workers", "target", "workers", "core_hours"), 1)
    pool = PoolStatus(**words, **numbers, troubles=(MARKUP,))
    status = ClusterStatus(
        name=MARKUP, as_of=time.time(), pools=(pool,), jobs=(record,), jobs_in_all=1
    )
    values = status, report_of(MARKUP, MARKUP, advice=(MARKUP,)), JobList([record])
    status, report, jobs = pickle.loads(pickle.dumps(values))
    for html in (status.page(report, ["info"]), report._repr_html_(), jobs._repr_html_()):
        assert "&lt;b&gt;\x1b" in html
        assert MARKUP not in html
    assert "\x1b" not in repr(report) + repr(jobs)
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.name = "other"


def test_jobs_print_as_a_table_with_running_ones_and_are_a_list():
    now = datetime.now().astimezone()
    records = [job(n, expected_start=now + timedelta(days=400)) for n in range(150)]
    records.append(job("last", state=JobState.RUNNING, node="n7", started_at=now))
    lines = repr(JobList(records)).splitlines()
    assert JobList(records) == records
    assert lines[0].split()[:5] == ["Job", "Pool", "State", "Reason", "Node"]
    assert f"{now + timedelta(days=400):%Y-%m-%d}" in lines[1]
    assert lines[-2].split()[:4] == ["last", "default", "running", "n7"]
    assert lines[-1] == "And 51 more."


def test_the_notebook_view_is_escaped(start):
    cluster = start(pools={"<i>": {}}, name="<i>", n_workers=1, walltime="1h", **NEVER_STARTS)
    wait_until(lambda: cluster.jobs and cluster.jobs[0].deadline)
    html = cluster._repr_html_()
    assert all(text in html for text in ("&lt;i&gt;", "running", "Waited", "Time left"))
    assert "<i>" not in html + cluster._scaling_status()
