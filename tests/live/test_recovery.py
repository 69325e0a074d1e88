"""No job outlives its cluster, on a real Slurm or Grid Engine."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import queues
from distributed import Client

from jobqueue_core.recovery.ledger import Ledger
from jobqueue_core.recovery.orphans import OrphanCleanup
from jobqueue_core.testing import wait_until

pytestmark = pytest.mark.testbed("slurm", "sge")
slurm_only = pytest.mark.testbed("slurm")
LATER = {"slurm": "--begin=now+1hour", "sge": "-a 203712312359"}
OWNER = """
import json, sys, time
from jobqueue_core import make_cluster
cluster = make_cluster(sys.argv[1], **json.loads(sys.argv[2]))
cluster.scale(jobs=2)
while len(cluster.jobs) < 2:
    time.sleep(0.05)
"""


@pytest.fixture
def owner(scheduler, start):
    """Runs a program that owns two jobs, and returns once it has printed a line."""
    owners = []

    def owner(code, **options):
        argv = [sys.executable, "-uc", OWNER + code, scheduler, json.dumps(options)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        owners.append(
            subprocess.Popen(argv, **pipes, start_new_session=True, preexec_fn=restore_signals)
        )
        owners[-1].said = owners[-1].stdout.readline()
        assert queues.count(scheduler) == 2
        return owners[-1]

    yield owner
    for process in owners:
        process.kill()
        process.stdin.close()
        process.stdout.close()
        process.wait()


def restore_signals():
    """As in a terminal, even if the tests run in the background or under nohup."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def watchdog_of(state_home):
    (ledger,) = state_home.glob("ledger/*")
    (watchdog,) = queues.processes_with(ledger)
    return watchdog, Ledger(ledger)


@pytest.mark.parametrize(
    "fate", ["exit", "INT", "TERM", "HUP", "KILL", "KILL with a forked child", "TERM to all"]
)
def test_jobs_end_with_their_owner(owner, scheduler, state_home, fate):
    fork = "import os\nif not os.fork():\n    os.setsid(); sys.stdin.read(); os._exit(0)\n"
    code = fork * ("fork" in fate) + "print(); sys.stdin.read()"
    process = owner(code, job_extra_directives=LATER[scheduler])
    if fate == "TERM to all":
        watchdog_of(state_home)[0].terminate()
    if fate == "exit":
        process.stdin.close()
    else:
        os.killpg(process.pid, getattr(signal, f"SIG{fate.split()[0]}"))
    wait_until(lambda: queues.count(scheduler) == 0 and not list(state_home.glob("ledger/*")))
    assert not queues.keys_under(state_home)


@slurm_only
def test_ctrl_c_in_a_computation_keeps_the_jobs_and_the_watchdog(owner, state_home):
    process = owner("""
import signal
from distributed import Client
client = Client(cluster)
client.wait_for_workers(2)
try:
    print([signal.getsignal(s) for s in (2, 1, 15)] == [signal.default_int_handler, 0, 0])
    client.submit(time.sleep, 600).result()
except KeyboardInterrupt:
    print([str(job.state) for job in cluster.jobs])
sys.stdin.read()
""")
    assert process.said == "True\n"
    os.killpg(process.pid, signal.SIGINT)
    assert process.stdout.readline() == "['running', 'running']\n"
    assert watchdog_of(state_home)[0].is_running()
    assert queues.count("slurm") == 2
    process.kill()
    wait_until(lambda: queues.count("slurm") == 0)


@slurm_only
def test_after_a_crash_a_late_job_ends_itself_and_the_ledger_finds_the_rest(owner, state_home):
    process = owner(
        "print(cluster.jobs[0].id); sys.stdin.read()",
        job_extra_directives="--hold",
        death_timeout=1,
    )
    watchdog, ledger = watchdog_of(state_home)
    watchdog.kill()
    process.kill()
    stranger = queues.run("sbatch --parsable --hold -o /dev/null --wrap true").strip()
    queues.run(f"scontrol release {process.said}")
    wait_until(lambda: queues.count("slurm") == 2)
    assert OrphanCleanup(ledger).once(verify=True)
    assert queues.run("squeue -h -o %i").split() == [stranger]
    queues.run(f"scancel {stranger}")


@slurm_only
def test_an_ordinary_close(start, state_home, tmp_path):
    stranger = queues.run(
        "sbatch --parsable --hold -J dask-worker -o /dev/null --wrap true"
    ).strip()
    cluster = start(
        gpus=2,
        processes=1,
        n_workers=4,
        job_script_epilogue=f"echo $SLURM_JOB_ID >>{tmp_path}/done",
    )
    with Client(cluster) as client:
        client.wait_for_workers(2)
        running = client.submit(time.sleep, 600)
        wait_until(lambda: any(client.processing().values()))
        cluster.close()
        del running
    first_two = ",".join(job.id for job in cluster.jobs[:2])
    assert queues.run(f"squeue -h -t all -j {first_two} -o %T").split() == ["COMPLETED"] * 2
    assert len((tmp_path / "done").read_text().split()) == 2
    assert queues.run("squeue -h -o %i").split() == [stranger]
    left = [path for path in state_home.rglob("*") if path.is_file()]
    assert {path.suffix for path in left if path.parent.name != "reports"} == {".log", ".jsonl"}
    queues.run(f"scancel {stranger}")


@pytest.mark.testbed("slurm")
def test_with_a_full_home_it_works_elsewhere_and_still_cancels_its_jobs(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    queues.run(f"mount -t tmpfs -o size=4k full {home} && head -c 9000 /dev/zero >{home}/filler")
    monkeypatch.setenv("XDG_STATE_HOME", str(home))
    code = f"""
import os, distributed, jobqueue_core
places = dict(shared_temp_directory="{tmp_path}/shared", log_directory="{tmp_path}/logs")
pools = dict(runs=dict(), waits=dict(job_extra_directives="--hold"))
cluster = jobqueue_core.make_cluster("slurm", n_workers=1, pools=pools, **places)
print(distributed.Client(cluster).submit(abs, -1).result(), flush=True)
os.kill(os.getpid(), 9)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "1\n", done.stderr
    wait_until(lambda: queues.count("slurm") == 0 and not queues.keys_under(tmp_path))
    queues.run(f"umount --lazy {home}")


@pytest.mark.testbed("slurm")
def test_a_log_that_the_user_names_is_live_and_whole(start, tmp_path):
    mine = tmp_path / "mine.log"
    directives, epilogue = [f"--output={mine}"], "wait; echo the end"
    cluster = start(n_workers=1, job_extra_directives=directives, job_script_epilogue=epilogue)
    wait_until(lambda: mine.exists() and "Start worker" in mine.read_text())
    cluster.close()
    assert mine.read_text() == cluster.jobs[0].log_path.read_text()
    assert mine.read_text().endswith("the end\n")
