import json
from pathlib import Path

import pytest

from jobqueue_core import ConfigError, Failure, Result, SubmitError, make_cluster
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


def test_a_library_that_cannot_be_loaded_is_named():
    with make_cluster(
        "drmaa", library_path="/no/libdrmaa.so", n_workers=1, scheduler_host="127.0.0.1"
    ) as cluster:
        with pytest.raises(SubmitError, match=r"/no/libdrmaa\.so"):
            cluster.wait_for_workers(1)


class TestConformance(Conformance):
    scheduler = "drmaa"
    samples = Samples.load(
        Path(__file__).with_name("samples.json"),
        outage=Result(1, "", "DrmCommunicationException: code 2: unable to contact qmaster"),
    )
