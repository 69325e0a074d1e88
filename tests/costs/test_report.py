"""The report and its advice, from plain values."""

import json

import pytest
from click.testing import CliRunner

from jobqueue_core.cli.main import main
from jobqueue_core.costs import store
from jobqueue_core.costs.advice import Observations, Waste, with_advice
from jobqueue_core.costs.history import History, Sample
from jobqueue_core.costs.report import ClusterReport, PoolReport

GIB = 2**30
# As the first release with reports wrote it. Never change it.
FORMAT_1 = """{"format": 1, "core_hours": 2.5, "gpu_hours": 0, "peak_memory": 1073741824,
"name": "old", "id": "0000000a", "state": "running", "started_at": 1000.0, "as_of": 4600.0,
"max_core_hours": 10.0, "pools": {"default": {"jobs_submitted": 2, "jobs_started": 1,
"core_hours": 2.5, "gpu_hours": 0, "queue_seconds": 61.0, "longest_queue_seconds": 90.0,
"cpu_hours": 1.25, "idle_core_hours": 0.5, "peak_memory": 1073741824, "memory": 10737418240,
"tasks": 30, "repeated_tasks": 3, "repeated_core_hours": 0.1, "suggestions": {"memory": "2GiB"},
"advice": ["memory=\\"2GiB\\": why."]}}, "history": [[1.0, 0, 0], [3600.0, 2.5, 2.0]]}"""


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


@pytest.mark.parametrize(
    ("asked", "evidence", "suggested"),
    [
        (64, {"processes": 4, "worker_peak": 1.6 * GIB}, {"memory": "11GiB"}),
        (4, {"worker_peak": 0.4 * GIB}, {"memory": "1GiB"}),
        (4, {"processes": 4, "worker_peak": 0.05 * GIB}, {"memory": "1280MiB"}),
        (4, {"worker_peak": 2 * GIB}, {}),
        (4, {"worker_peak": 3.5 * GIB}, {"memory": "7GiB"}),
        (4, {"worker_peak": 2.5 * GIB, "spilled": 3 * GIB}, {"memory": "10GiB"}),
        (4, {"worker_peak": 0.4 * GIB, "deaths": 1}, {}),
        (4, {"worker_peak": 0.4 * GIB, "task_seconds": 1}, {}),
        (4, {"walltime": 86400, "longest_run": 1000, "is_final": True}, {"walltime": "40m"}),
        (4, {"walltime": 86400, "longest_run": 1000}, {}),
        (4, {"walltime": 86400, "longest_run": 280, "is_final": True, "deaths": 1}, {}),
        (4, {"worker_peak": 0.1 * GIB, "cores_granted": 64}, {}),
        (4, {"out_of_memory": True, "set_otherwise": ["memory"]}, {}),
        (
            0.5,
            {"worker_peak": 0.1 * GIB, "task_seconds": 0, "out_of_memory": True},
            {"memory": "2GiB"},
        ),
        (4, {"walltime": 600, "repeated_seconds": {Waste.WALLTIME: 50}}, {"walltime": "40m"}),
        (4, {"walltime": 600, "repeated_seconds": {Waste.INTERRUPTION: 50}}, {}),
        (4, {"walltime": 1800, "longest_run": 1000, "is_final": True}, {}),
    ],
)
def test_what_is_suggested(asked, evidence, suggested):
    evidence = Observations(**{"task_seconds": 100} | evidence)
    assert with_advice(PoolReport(memory=int(asked * GIB)), evidence).suggestions == suggested


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ({"idle_core_hours": 7}, ["Use adapt()"]),
        ({"cpu_hours": 2}, ["Try processes=8"]),
        ({"repeated_core_hours": 2}, ["20% of the"]),
        ({}, []),
    ],
)
def test_what_is_remarked(figures, words):
    report = PoolReport(**{"core_hours": 10, "cpu_hours": 8} | figures)
    advice = with_advice(report, Observations(processes=2, threads=4, task_seconds=8 * 3600)).advice
    assert all(line.startswith(start) for line, start in zip(advice, words, strict=True))


@pytest.mark.parametrize("cause", Waste)
def test_the_advice_names_the_main_cause_of_repeated_work(cause):
    seconds = dict.fromkeys(Waste, 1) | {cause: 7000}
    report = PoolReport(core_hours=10, cpu_hours=8, repeated_core_hours=2)
    (line,) = with_advice(report, Observations(repeated_seconds=seconds)).advice
    assert line.endswith(f": {cause.value}.")
    assert ("persist" in line) == (cause is Waste.RELEASED)


@pytest.mark.parametrize(("granted", "is_suggested"), [(32, False), (64, True)])
def test_more_cores_are_not_suggested_for_second_threads(granted, is_suggested):
    observed = Observations(processes=4, threads=4, cores_granted=granted)
    (line,) = with_advice(PoolReport(), observed).advice
    assert (f"granted {granted} cores" in line, "cores=" in line) == (True, is_suggested)


def test_a_long_history_stays_small_and_keeps_its_area():
    history = History()
    for second in range(1, 5001):
        history.add(Sample(second, 8, second % 2))
    ends = [sample.seconds for sample in history.samples]
    widths = [end - start for start, end in zip([0, *ends], ends, strict=False)]
    assert 100 < len(widths) <= 400
    busy = sum(w * sample.cores_busy for w, sample in zip(widths, history.samples, strict=True))
    assert (ends[-1], round(busy)) == (5000, 2500)


def test_stored_reports_are_found_by_name_and_bad_ones_are_named(state_home):
    def run(*words):
        return CliRunner().invoke(main, ["report", *words])

    assert (run().exit_code, "No cluster has left a report" in run().output) == (1, True)
    state_home.mkdir()
    store.save(report_of(core_hours=3), store.folder())
    (store.folder() / "0000000a.json").write_text(FORMAT_1)
    (store.folder() / "0000000c.json").write_text('{"format": 2}')
    (store.folder() / "0000000d.json").write_text("{")
    assert store.find_report(None) == report_of(core_hours=3)
    assert json.loads(run("mine", "--json").output)["pools"]["default"]["core_hours"] == 3
    old = run("old").output
    assert old.startswith("old (crashed): 2.50 core-hours of max_core_hours=10, in 1:00:00\n")
    assert all(words in old for words in ("50% of the cores", "1.00 GiB of 10.00 GiB", "0:01:01"))
    assert old.endswith('memory="2GiB": why.\n')
    assert "has format 2" in run("0000000c").output
    assert "Cannot read" in run("0000000d").output
    assert "Did you mean 'mine'" in run("mien").output
