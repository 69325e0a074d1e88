"""Times, slots and GPUs. The answers are Son of Grid Engine 8.1.9's, cut to what is read.

The other dates and SGE_HGR_gpu follow what Univa and Open Cluster Scheduler publish.
"""

import os
import subprocess
from datetime import datetime, timezone

import pytest
from jobqueue_sge import grants

from jobqueue_core.testing import Bench

START = datetime(2026, 12, 29, 22, 10, 9, tzinfo=timezone.utc)
QUEUE = (
    "<Queue-List><name>all.q@node1</name><slots_used>2</slots_used><slots_total>64</slots_total>"
)
RECORD = """qname        all.q
hostname     node1
jobname      dask-worker-1
jobnumber    1
start_time   Tue Dec 29 22:10:09 2026
end_time     Tue Dec 29 22:10:14 2026
slots        2
failed       0
exit_status  0
category     -l exclusive=true,h_rt=60 -pe smp 2
"""


def running(*answers, **requests):
    asked = "".join(f'<hard_request name="{n}">{v}</hard_request>' for n, v in requests.items())
    listing = (
        "<job_info><job_list><JB_job_number>1</JB_job_number><state>r</state>"
        "<JAT_start_time>2026-12-29T22:10:09</JAT_start_time>"
        f"<queue_name>all.q@node1</queue_name><slots>2</slots>{asked}</job_list></job_info>"
    )
    return Bench("sge").status(["1"], listing, *answers)["1"]


def test_a_running_job_has_its_start_and_its_slots():
    status = running(exclusive="false")
    assert (status.started_at, status.ended_at, status.cores, status.gpus) == (START, None, 2, None)


def test_an_exclusive_job_holds_its_host():
    assert running(QUEUE, exclusive="true").cores == 64
    assert running("", exclusive="true").cores is None


@pytest.mark.parametrize(("counted", "gpus"), [("JOB", 3), ("YES", 6)])
def test_gpus_are_counted_as_the_site_counts_them(counted, gpus):
    assert running(f"gpu gpu INT <= YES {counted} 0 0", gpu=3).gpus == gpus


def test_the_accounting_tells_what_a_job_held():
    status = Bench("sge").history(["1"], RECORD, QUEUE)["1"]
    assert (status.started_at, (status.ended_at - START).seconds, status.cores) == (START, 5, 64)
    never = Bench("sge").history(["1"], RECORD.replace("Tue Dec 29 22:10:09 2026", "-/-"))["1"]
    assert (never.started_at, never.ended_at, never.cores) == (None, None, None)


@pytest.mark.parametrize("text", ["12/29/2026 22:10:09.123", "2026-12-29 22:10:09.123456"])
def test_the_dates_of_other_grid_engines(text):
    assert grants.moment(text) == START


def granted(variables, **options):
    """What the script's first lines make of these variables."""
    script = Bench("sge", **options).script
    start = script[: script.index("jq_signal=")] + 'echo "$JOBQUEUE_GRANTED $CUDA_VISIBLE_DEVICES"'
    env = {"PATH": os.defpath, "NSLOTS": "1", **variables}
    return subprocess.check_output(["sh", "-ec", start], env=env, text=True).split()


@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        ({"SGE_HGR_gpu": "2 3"}, {}, ["1+2", "2,3"]),
        ({"SGE_HGR_cuda": "gpu2 gpu3"}, {"gpu_resource": "cuda"}, ["1+2", "2,3"]),
        ({"SGE_HGR_gpu": "2.000000"}, {}, ["1+0"]),
    ],
)
def test_the_workers_get_the_gpus_that_were_granted(variables, options, expected):
    assert granted(variables, gpus=2, **options) == expected


@pytest.mark.parametrize(
    "options",
    [{"exclusive": True}, {"resource_spec": "excl=true"}, {"job_extra_directives": "-l exclusive"}],
)
def test_an_exclusive_job_reports_its_whole_host_as_it_starts(options):
    assert granted({}, **options) == [f"{os.cpu_count()}+0"]
