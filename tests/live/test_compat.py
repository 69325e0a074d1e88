"""What worked with dask-jobqueue at a real site, on a real scheduler."""

import os
import subprocess
import sys

import pytest
import queues
from distributed import Client

from jobqueue_core import JobFailedError, make_cluster
from jobqueue_core.testing import wait_until

SUBMIT = {"slurm": "sbatch", "sge": "qsub", "htcondor": "condor_submit"}
OWNER = """
import sys, distributed, jobqueue_core
with jobqueue_core.make_cluster(sys.argv[1], n_workers=2, poll_interval=1) as cluster:
    with distributed.Client(cluster.scheduler_address) as client:
        cluster.wait_for_workers(2, timeout=120)
        print(client.submit(abs, -1).result(), cluster.jobs[-1].log_path.parents[2])
"""


@pytest.mark.testbed(*SUBMIT)
def test_the_script_can_be_submitted_by_hand(scheduler, tmp_path):
    with make_cluster(scheduler) as cluster, Client(cluster.scheduler_address) as client:
        (tmp_path / "job").write_text(cluster.job_script())
        for _ in range(2):
            subprocess.run([SUBMIT[scheduler], "job"], cwd=tmp_path, check=True)
        client.wait_for_workers(2, timeout=120)
        assert (client.submit(abs, -1).result(), cluster.jobs) == (1, [])


@pytest.mark.parametrize(
    ("on_the_nodes", "for_the_owner"),
    [
        pytest.param("true", "mount -t tmpfs home", id="unseen", marks=pytest.mark.testbed("sge")),
        pytest.param(
            "mount --bind -o ro home home",
            "umount",
            id="read-only",
            marks=pytest.mark.testbed("slurm"),
        ),
    ],
)
def test_files_move_to_the_working_directory_if_the_nodes_cannot_use_the_home(
    scheduler, tmp_path, on_the_nodes, for_the_owner
):
    home, work = tmp_path / "home", tmp_path / "work"
    home.mkdir()
    work.mkdir()
    # The nodes share the test bed's mount namespace, and the owner gets one of its own.
    subprocess.run(on_the_nodes, shell=True, cwd=tmp_path, check=True)
    mounted = ["unshare", "--mount", "sh", "-c", f'{for_the_owner} "$HOME" && exec "$@"', "sh"]
    done = subprocess.run(
        [*mounted, sys.executable, "-c", OWNER, scheduler],
        cwd=work,
        env=os.environ | {"HOME": str(home), "XDG_STATE_HOME": ""},
        capture_output=True,
        text=True,
    )
    assert done.stdout == f"1 {work}\n", done.stderr
    # A slow machine adds a line about the wait. No failure is reported.
    (warning,) = (line for line in done.stderr.splitlines() if "Waiting for workers" not in line)
    assert f"are now in {work}/jobqueue-" in warning
    assert [path.name for path in work.glob("*/*")] == ["logs"]


@pytest.mark.testbed("slurm")
def test_files_stay_where_they_are_if_only_the_log_is_missing(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    options = {"job_extra_directives": "-o /dev/null", "job_script_prologue": "exit 3"}
    with (
        make_cluster("slurm", n_workers=1, **options) as cluster,
        pytest.raises(JobFailedError, match="exit code 3"),
    ):
        cluster.wait_for_workers(1)
    assert "could not use" not in caplog.text
    assert not list(tmp_path.iterdir())


@pytest.mark.testbed("slurm")
def test_slurm_takes_the_everyday_options():
    options = {"gpus": "fake:2", "exclusive": True, "job_extra_directives": "--hold"}
    with make_cluster("slurm", **options) as cluster:
        job_id = subprocess.check_output(
            ["sbatch", "--parsable"], input=cluster.job_script().encode()
        )
    shown = queues.run(f"scontrol show job {int(job_id)}")
    queues.run(f"scancel {int(job_id)}")
    assert "gpu:fake:2" in shown
    assert "OverSubscribe=NO" in shown


@pytest.mark.testbed("slurm")
def test_workers_in_an_allocation_get_more_than_one_tasks_share(tmp_path):
    (tmp_path / "inside.py").write_text(
        "import os, distributed, jobqueue_core\n"
        "with jobqueue_core.make_cluster('slurm', in_allocation=True, processes=1) as cluster:\n"
        "    seen = distributed.Client(cluster).submit(lambda: dict(os.environ)).result()\n"
        "print(seen['SLURM_CPUS_ON_NODE'], seen['CUDA_VISIBLE_DEVICES'])\n"
    )
    # Slurm 23.11 and later hand -c down to srun like this.
    program = f"SRUN_CPUS_PER_TASK=2 {sys.executable} inside.py"
    argv = ["sbatch", "-n3", "-c2", "--gpus-per-task=1", "-o", "out", "--wrap", program]
    subprocess.run(argv, cwd=tmp_path, check=True)
    # sbatch --wait would look too seldom.
    wait_until(lambda: queues.count("slurm") == 0, timeout=120)
    assert (tmp_path / "out").read_text().endswith("6 0,1,2\n")
