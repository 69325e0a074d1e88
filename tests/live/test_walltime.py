"""Work that outlasts its jobs, on a real Slurm with very short walltimes."""

import os
import time

import pytest
import queues
import side_by_side
from distributed import Client

from jobqueue_core import JobState, make_cluster
from jobqueue_core.testing import wait_until

pytestmark = [pytest.mark.testbed("slurm"), pytest.mark.timeout(900)]

JOBS, TASKS = 3, 660  # More than two generations of jobs can do.


def many_short_tasks(record, *, adapt):
    def task(number):
        with open(record, "a") as file:
            file.write(f"{number}\n")
        time.sleep(1)
        return number

    # A busy machine can take half a minute to start a job, which must leave time to hand over.
    with make_cluster("slurm", walltime="2m", job_name=record.name) as cluster:
        cluster.adapt(maximum_jobs=JOBS) if adapt else cluster.scale(jobs=JOBS)
        with Client(cluster, set_as_default=False) as client:
            futures, most = client.map(task, range(TASKS)), 0
            while not all(future.done() for future in futures):
                most = max(most, queues.run("squeue -h -r -o %j").count(f"{record.name}-"))
                time.sleep(0.5)
            assert client.gather(futures) == list(range(TASKS))
    assert sorted(map(int, record.read_text().split())) == list(range(TASKS))
    assert len(cluster.jobs) > 2 * JOBS
    assert all(job.exit_code == 0 for job in cluster.jobs if job.state != JobState.CANCELLED)
    assert most <= JOBS or not adapt


def short_tasks_under_scale(folder):
    many_short_tasks(folder / "scale", adapt=False)


def short_tasks_under_adapt(folder):
    many_short_tasks(folder / "adapt", adapt=True)


def a_long_task_across_the_drain_point(folder):
    gate = folder / "gate"

    def job_after_the_gate_opens():
        while not gate.exists():
            time.sleep(0.2)
        return os.environ["SLURM_JOB_ID"]

    # Each job must have time to start before its drain point, also on a busy machine.
    options = {"walltime": "2m", "drain_margin": "70s", "n_workers": 1}
    with (
        make_cluster("slurm", **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        long = client.submit(job_after_the_gate_opens)
        wait_until(lambda: cluster.jobs and cluster.jobs[0].state is JobState.DRAINING, 120)
        assert client.submit(os.getenv, "SLURM_JOB_ID").result() != cluster.jobs[0].id
        gate.touch()
        assert long.result() == cluster.jobs[0].id
        wait_until(lambda: cluster.jobs[0].ended_at)
        assert (cluster.jobs[0].state, cluster.jobs[0].exit_code) == (JobState.COMPLETED, 0)


def an_idle_cluster(folder):
    with make_cluster("slurm", walltime="1m", n_workers=2) as cluster:
        wait_until(lambda: cluster.jobs and all(job.ended_at for job in cluster.jobs), 120)
        assert [job.exit_code for job in cluster.jobs] == [0, 0]
        with Client(cluster, set_as_default=False) as client:
            assert client.submit(abs, -1).result() == 1
        assert len(cluster.jobs) >= 4


STORIES = [
    short_tasks_under_scale,
    short_tasks_under_adapt,
    a_long_task_across_the_drain_point,
    an_idle_cluster,
]
runs = side_by_side.stories_fixture()


@pytest.mark.parametrize("story", STORIES)
def test_work_outlasts_the_walltime(runs, story):
    runs[story].result()
