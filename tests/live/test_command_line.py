"""``doctor``, ``cleanup`` and ``record`` on a real Slurm."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import queues

from jobqueue_core import make_cluster
from jobqueue_core.testing import Samples, wait_until

pytestmark = pytest.mark.testbed("slurm")
JOBQUEUE = Path(sys.executable).with_name("jobqueue")


def cli(*arguments, **more):
    return subprocess.run([JOBQUEUE, *arguments], capture_output=True, text=True, **more)


def last_job_number():
    return max(map(int, queues.run("squeue -h -t all -o %F").split()), default=0)


def test_a_sound_setup_passes_with_one_job():
    before = last_job_number()
    done = cli("doctor", "slurm", "--cores", "2", "--memory", "2GiB", "--json")
    steps = json.loads(done.stdout)
    assert (done.returncode, len(steps), all(step["ok"] for step in steps)) == (0, 11, True)
    assert (last_job_number() - before, queues.count("slurm")) == (1, 0)


@pytest.fixture
def blocked_port():
    rules = "table ip t { chain c { type filter hook input priority 0; tcp dport 8799 drop; }; }"
    subprocess.run(["nft", rules], check=True)
    yield
    subprocess.run(["nft", "delete table ip t"], check=True)


@pytest.mark.parametrize(
    ("flags", "step", "words"),
    [
        (["--queue", "nope"], "acceptance", ["Invalid partition", "--queue"]),
        (["--walltime", "9d", "--poll-interval", "1"], "start", ["PartitionTimeLimit"]),
        (["--python", "/no/python"], "versions", ["No such file", "--python"]),
        (["--python", f"{sys.executable} -S"], "versions", ["dask missing", "--python"]),
        (["--interface", "ib0"], "options", ["ib0", "eth0 (10.99.0.1)"]),
        (
            ["--interface", "ib0", "--scheduler-interface", "eth0"],
            "network",
            ["no ib0, only lo", "--interface"],
        ),
        (
            ["--job-script-prologue", "echo no module; exit 3"],
            "versions",
            ["exit code 3", "no module", "prologue"],
        ),
        (
            ["--contact-address", "10.99.0.1:8799"],
            "network",
            ["Port 8799 is blocked", "--scheduler-port"],
        ),
        (["--cores", "2", "--job-directives-skip", "--cpus"], "resources", ["2 used, 1 granted"]),
    ],
)
def test_a_failure_names_its_cause(blocked_port, flags, step, words):
    done = cli("doctor", "slurm", *flags, "--json")
    last = json.loads(done.stdout)[-1]
    assert (done.returncode, last["step"], last["ok"]) == (1, step, False), last
    assert [text for text in words if text not in last["finding"]] == [], last
    assert queues.count("slurm") == 0


def test_cleanup_removes_a_dead_clusters_jobs_and_nobody_elses(state_home):
    later = "--begin=now+1hour"
    argv = [JOBQUEUE, "start", "slurm", "--jobs", "3", "--job-extra-directives", later]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as owner:
        next(line for line in owner.stdout if "BeginTime" in line)
        (ledger,) = state_home.glob("ledger/*")
        for process in queues.processes_with(ledger):
            process.kill()
        os.kill(owner.pid, signal.SIGKILL)
    # The ledger also names an id that has since gone to another job.
    stranger = queues.run(f"sbatch --parsable {later} -o /dev/null --wrap true").strip()
    (ledger / f"{ledger.name}-9.1.job").write_text(json.dumps({"ids": [stranger]}))
    with make_cluster("slurm", n_workers=1, job_extra_directives=later) as living:
        wait_until(lambda: living.jobs)
        assert {row["owner"] for row in json.loads(cli("ps", "--json").stdout)} == {"alive", "dead"}
        assert "will cancel" in cli("cleanup", "--dry-run").stdout
        assert cli("cleanup", input="n\n").returncode == 1
        assert queues.count("slurm") == 5
        assert cli("cleanup", input="y\n").returncode == 0
        assert set(queues.run("squeue -h -o %i").split()) == {stranger, living.jobs[0].id}
        assert not ledger.exists()
    queues.run(f"scancel {stranger}")


def test_a_recording_is_the_kits_samples(tmp_path):
    assert cli("record", "slurm", "-o", tmp_path / "samples.json").returncode == 0
    samples = Samples.load(tmp_path / "samples.json")
    assert samples.accepted.stdout == f"{samples.job_id}\n"
    assert all((samples.refused, samples.array, samples.alive, samples.gone))
    wait_until(lambda: queues.count("slurm") == 0)
