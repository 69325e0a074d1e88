"""Jobs of several nodes, on a real Slurm of three."""

import os
import socket
import subprocess
import sys

import pytest
import queues
from distributed import Client

from jobqueue_core import make_cluster
from jobqueue_core.testing import wait_until

pytestmark = [
    pytest.mark.testbed("slurm"),
    pytest.mark.skipif(os.environ.get("TESTBED_NODES") != "3", reason="needs TESTBED_NODES=3"),
]
HOSTS = ["node1", "node1", "node2", "node2", "node3", "node3"]
INSIDE = """
import os
import socket
from distributed import Client
from jobqueue_core import make_cluster
from jobqueue_slurm import SLURMRunner
with {} as cluster, Client(cluster) as client:
    client.wait_for_workers(6, timeout=120)
    total = client.submit(sum, client.map(abs, range(-9, 1))).result()
    print(cluster.scheduler_address[:3], total, *sorted(client.run(socket.gethostname).values()))
print(cluster.jobs[0].state)
"""


def test_one_job_has_workers_on_three_hosts_and_is_replaced_whole(caplog):
    with (
        make_cluster("slurm", nodes=3, cores=2, poll_interval=1) as cluster,
        Client(cluster) as client,
    ):
        cluster.scale(cores=6)
        client.wait_for_workers(6)
        assert sorted(client.run(socket.gethostname).values()) == HOSTS
        (first,) = cluster.jobs
        assert len(first.workers) == 6
        queues.run(f"scancel {first.id}")
        wait_until(lambda: len(cluster.jobs) == 2 and len(cluster.jobs[1].workers) == 6)
        client.wait_for_workers(6)
        assert sorted(client.run(socket.gethostname).values()) == HOSTS
    assert (cluster.jobs[1].state, cluster.jobs[1].exit_code) == ("completed", 0)
    assert queues.count("slurm") == 0


@pytest.mark.parametrize(
    ("launch", "cluster"),
    [
        ("", 'make_cluster("slurm", in_allocation=True)'),
        ("srun", 'SLURMRunner(worker_options={"memory_limit": "1 GiB", "nthreads": 1})'),
    ],
)
def test_a_cluster_inside_an_allocation_submits_nothing(tmp_path, launch, cluster):
    (tmp_path / "inside.py").write_text(INSIDE.format(cluster))
    argv = ["sbatch", "--wait", "--parsable", "-N3", "--ntasks-per-node=2", "-o", tmp_path / "out"]
    argv += ["--wrap", f"{launch} {sys.executable} {tmp_path}/inside.py"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (tmp_path / "out").read_text().endswith(f"tls 45 {' '.join(HOSTS)}\ncompleted\n")
    assert max(map(int, queues.run("squeue -h -t all -o %i").split())) == int(done.stdout)
