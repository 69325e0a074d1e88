"""Jobs that cannot start or are killed, on a real Slurm or Grid Engine."""

import contextlib
import logging

import pytest
import queues
from distributed import Client
from distributed.comm import CommClosedError

from jobqueue_core import JobFailedError
from jobqueue_core.testing import wait_until

pytestmark = pytest.mark.testbed("slurm", "sge")
slurm_only = pytest.mark.testbed("slurm")
LATER = {"slurm": "--begin=now+1hour", "sge": "-a 203712312359"}


def warnings(caplog):
    """Whether a wait lasts long enough to be explained depends on the machine."""
    ours = (r for r in caplog.records if r.name == "jobqueue" and r.levelno >= logging.WARNING)
    return [r.message for r in ours if not r.message.startswith("Waiting for workers")]


def is_listed(cluster):
    return all(job.submission.listed for job in cluster._pools[0].fleet._table.live.values())


def test_a_job_that_can_never_start(start, scheduler):
    options, words = {
        "slurm": ({"queue": "short", "walltime": "1h"}, r"PartitionTimeLimit \(the walltime is"),
        "sge": ({"job_extra_directives": "-wd /nowhere"}, r"Eqw, .*can't chdir to /nowhere"),
    }[scheduler]
    cluster = start(n_workers=2, **options)
    with pytest.raises(JobFailedError, match=f"can never start: {words}"):
        cluster.wait_for_workers(1)
    wait_until(lambda: queues.count(scheduler) == 0)
    assert len(cluster.jobs) == 2


def test_a_job_whose_workers_cannot_connect(start):
    unreachable = {"contact_address": "tls://127.0.0.1:9"}
    cluster = start(n_workers=1, startup_timeout=8, scheduler_options=unreachable)
    with pytest.raises(JobFailedError, match=r"(?s)interface= and the firewall.*\.log"):
        cluster.wait_for_workers(1)


@slurm_only
@pytest.mark.parametrize(
    ("blow", "cause", "adapt", "cores"),
    [
        (
            "scontrol listpids {} | awk 'NR > 1 {{ print $1 }}' | xargs kill -KILL",
            "killed by signal 9",
            False,
            2,
        ),
        ("scontrol requeue {}", "requeued", True, 2),
        ("scancel {}", "cancelled from outside", True, 1),
    ],
)
def test_a_job_that_is_struck_is_replaced(start, caplog, blow, cause, adapt, cores):
    cluster = start(cores=cores)
    cluster.adapt(minimum_jobs=1) if adapt else cluster.scale(jobs=1)
    cluster.wait_for_workers(cores)
    queues.run(blow.format(cluster.jobs[0].id))
    wait_until(lambda: len(cluster.jobs[-1].workers) == cores and len(cluster.jobs) == 2)
    assert cause in warnings(caplog)[0]
    assert queues.count("slurm") == 1


@slurm_only
def test_a_job_that_runs_out_of_memory_is_explained_and_replaced(start, caplog):
    cluster = start(n_workers=1, memory="300MiB", memory_terminate=False)
    with Client(cluster) as client:
        client.wait_for_workers(1)
        with contextlib.suppress(CommClosedError):  # Slurm may kill it before it can answer.
            client.run(lambda dask_worker: setattr(dask_worker, "hog", b"x" * 2**29))
        wait_until(lambda: not cluster.jobs[0].workers)
        wait_until(lambda: any(job.workers for job in cluster.jobs[1:]))
    assert "Exceeded job memory limit" in warnings(caplog)[0]


def test_queued_jobs_that_keep_being_cancelled_stop_the_cluster(start, scheduler):
    cluster = start(n_workers=1, job_extra_directives=LATER[scheduler], poll_interval=2.1)
    for count in (1, 2, 3):
        # Until a poll has shown a job, its absence may be the status command's lag.
        wait_until(lambda: len(cluster.jobs) == count and is_listed(cluster))  # noqa: B023
        queues.run(f"{'scancel' if scheduler == 'slurm' else 'qdel'} {cluster.jobs[-1].id}")
    with pytest.raises(JobFailedError, match=r"somebody wants these jobs gone\.\nNo more"):
        cluster.wait_for_workers(1)
    assert len(cluster.jobs) == 3
