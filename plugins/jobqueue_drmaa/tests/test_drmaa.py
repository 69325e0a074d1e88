import json
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from jobqueue_drmaa import session

from jobqueue_core import ConfigError, Failure, Interruption, Result, SubmitError, make_cluster
from jobqueue_core.testing import Bench, Conformance, Samples


@pytest.mark.filterwarnings("error")
def test_the_native_specification_says_what_drmaa_cannot():
    bench = Bench("drmaa", cores=10, native_specification="-pe smp 10", job_extra_directives="-V")
    assert bench.submit('{"2.1": "submitted", "2.2": "submitted"}', jobs=2).ids == ("2.1", "2.2")
    template = json.loads(bench.commands[0].stdin)
    assert (template["native_specification"], template["size"]) == ("-pe smp 10 -V", 2)
    assert "-pe smp 10" in bench.script


def test_what_the_scheduler_is_not_told_warns_or_is_refused():
    with pytest.warns(UserWarning, match="cannot ask for cores or memory"):
        Bench("drmaa", cores=2, memory="1GB")
    with pytest.raises(ConfigError, match="queue"):
        Bench("drmaa", queue="long")


def test_states_and_failures():
    bench = Bench("drmaa")
    statuses = bench.status(["1", "2", "3"], '{"1": "running", "2": "user_on_hold"}')
    assert {i: s.state.value for i, s in statuses.items()} == {"1": "running", "2": "held"}
    down = Result(1, "", "DrmCommunicationException: code 2: unable to contact qmaster")
    assert bench.submit(down).failure is Failure.OUTAGE
    assert bench.submit(Result(1, "", "DeniedByDrmException: code 17")).failure is Failure.REFUSED


def test_a_suspended_job_is_interrupted():
    statuses = Bench("drmaa").status(["1", "2"], '{"1": "user_suspended", "2": "running"}')
    assert [s.interruption for s in statuses.values()] == [Interruption.SUSPENDED, None]


def test_the_answers_of_slurms_library():
    bench = Bench("drmaa")
    assert bench.status(["1_2"], '{"1_2": "failed"}')["1_2"].state.ended
    down = "InternalException: code 1: error (1800): Unable to contact slurm controller"
    assert bench.submit(Result(1, "", down)).failure is Failure.OUTAGE
    large = "DeniedByDrmException: code 17: Invalid job array specification"
    assert bench.submit(Result(1, "", large), jobs=2).failure is Failure.LIMIT


@pytest.mark.parametrize(("system", "state"), [("SGE 8.1.9", "stuck"), ("SLURM", "failed")])
def test_a_failed_job_that_grid_engine_still_shows_is_in_its_queue(system, state):
    word = session.status(MagicMock(drmsInfo=system, jobStatus=lambda _: "failed"), "1")
    assert Bench("drmaa").status(["1"], json.dumps({"1": word}))["1"].state.value == state


def test_a_job_that_slurm_has_ended_does_not_shield_the_next_from_a_cancel(monkeypatch):
    drmaa = MagicMock(InvalidJobException=KeyError, InternalException=RuntimeError)
    monkeypatch.setitem(sys.modules, "drmaa", drmaa)
    monkeypatch.setenv("DRMAA_LIBRARY_PATH", "unused")
    control = drmaa.Session().__enter__().control
    words = ["Job/step already completing or completed", "Invalid job id specified"]
    control.side_effect = [*map(RuntimeError, words), None, RuntimeError("permission denied")]
    session.main("cancel", "1", "2", "3")
    assert [call.args[0] for call in control.call_args_list] == ["1", "2", "3"]
    with pytest.raises(RuntimeError, match="permission"):
        session.main("cancel", "4")


def test_a_library_that_cannot_be_loaded_is_named():
    with make_cluster(
        "drmaa", library_path="/no/libdrmaa.so", n_workers=1, scheduler_host="127.0.0.1"
    ) as cluster:
        with pytest.raises(SubmitError, match=r"/no/libdrmaa\.so"):
            cluster.wait_for_workers(1)


class TestConformance(Conformance):
    scheduler = "drmaa"
    cannot_ask_for = ("cores", "memory", "walltime")
    samples = Samples.load(
        Path(__file__).with_name("samples.json"),
        outage=Result(1, "", "DrmCommunicationException: code 2: unable to contact qmaster"),
    )
