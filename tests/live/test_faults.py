"""What can go wrong on a real Slurm or Grid Engine, and what the user then gets."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import queues
from distributed import Client

from jobqueue_core import JobFailedError, JobState, SubmitError
from jobqueue_core.recovery.ledger import Ledger
from jobqueue_core.recovery.orphans import OrphanCleanup
from jobqueue_core.testing import wait_until

pytestmark = pytest.mark.testbed("slurm", "sge")
slurm_only = pytest.mark.testbed("slurm")

LATER = {"slurm": "--begin=now+1hour", "sge": "-a 203712312359"}
DAEMONS = {"slurm": ("slurmctld.pid", "slurmctld"), "sge": ("qmaster/qmaster.pid", "sge_qmaster")}
OWNER = """
import json, sys, time
from jobqueue_core import make_cluster
cluster = make_cluster(sys.argv[1], **json.loads(sys.argv[2]))
cluster.scale(jobs=2)
while len(cluster.jobs) < 2:
    time.sleep(0.05)
"""


class Controller:
    def __init__(self, scheduler):
        pid_file, self.program = DAEMONS[scheduler]
        self.process = psutil.Process(int(Path(os.environ["TESTBED_DIR"], pid_file).read_text()))
        self.probe = queues.LISTINGS[scheduler][0].split()

    def stop(self):
        self.process.terminate()
        wait_until(lambda: not self.process.is_running())

    def restore(self):
        if self.process.is_running():
            self.process.resume()
        elif self.program:
            subprocess.run([self.program], check=True, stdin=subprocess.DEVNULL)
            self.program = None
        wait_until(lambda: subprocess.run(self.probe, capture_output=True).returncode == 0)


@pytest.fixture
def controller(scheduler, start):
    controller = Controller(scheduler)
    yield controller
    controller.restore()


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


def warnings(caplog):
    """Whether a wait lasts long enough to be explained depends on the machine."""
    ours = (r for r in caplog.records if r.name == "jobqueue" and r.levelno >= logging.WARNING)
    return [r.message for r in ours if not r.message.startswith("Waiting for workers")]


def commands(caplog, program):
    return [r for r in caplog.records if r.getMessage().startswith(f"Running {program} ")]


def is_listed(cluster):
    return all(job.submission.listed for job in cluster._pools[0].fleet._table.live.values())


def watchdog_of(state_home):
    (ledger,) = state_home.glob("ledger/*")
    (watchdog,) = queues.processes_with(ledger)
    return watchdog, Ledger(ledger)


@slurm_only
def test_a_refusal_is_asked_once(start, caplog):
    caplog.set_level(logging.DEBUG, "jobqueue.commands")
    cluster = start(memory="9TB", arrays=False)
    cluster.adapt(minimum_jobs=50, interval="10ms")
    with (
        Client(cluster) as client,
        pytest.raises(SubmitError, match="node configuration is not avail"),
    ):
        client.submit(abs, 1).result()
    assert len(commands(caplog, "sbatch")) == 1


def test_an_outage_warns_once_keeps_jobs_and_reaches_the_target_later(start, controller, caplog):
    cluster = start(n_workers=1, command_timeout=3)
    cluster.wait_for_workers(1)
    controller.stop()
    cluster.scale(2)
    wait_until(lambda: cluster._pools[0].fleet.summary().failed_searches)
    controller.restore()
    cluster.wait_for_workers(2)
    assert [job.state for job in cluster.jobs] == [JobState.RUNNING] * 2
    assert len(warnings(caplog)) == 1


@slurm_only
def test_a_submit_to_a_frozen_controller_is_neither_doubled_nor_lost(start, controller, caplog):
    cluster = start()
    controller.process.suspend()
    cluster.scale(jobs=2)
    wait_until(lambda: "Socket timed out" in caplog.text)
    controller.restore()
    cluster.wait_for_workers(2)
    wait_until(lambda: cluster.jobs)  # Their workers can connect before the search finds them.
    assert queues.count("slurm") == len(cluster.jobs) == 2
    assert "Found job" in cluster.get_logs()["Cluster"]


def test_an_array_beyond_the_sites_maximum_is_split(start, scheduler, caplog):
    cluster = start(max_array_size=5000, job_extra_directives=LATER[scheduler])
    cluster.scale(jobs=1100)
    wait_until(lambda: len(cluster.jobs) == 1100)
    assert (queues.count(scheduler), warnings(caplog)) == (1100, [])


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


def test_an_ordinary_wait_shows_its_reason(start, scheduler, caplog):
    cluster = start(gpus=4, processes=1, n_workers=2, job_script_prologue="sleep 600")
    words = {"slurm": "Resources", "sge": "gpu"}[scheduler]
    wait_until(lambda: [j for j in cluster.jobs if j.state == "pending" and words in j.reason])
    assert not warnings(caplog)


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
        client.run(lambda dask_worker: setattr(dask_worker, "hog", b"x" * 2**29), on_error="ignore")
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


@pytest.mark.parametrize("body", ["exit 1", "echo 'It is 3 degrees outside'"])
def test_a_broken_status_command_kills_nothing(
    start, scheduler, caplog, monkeypatch, tmp_path, body
):
    caplog.set_level(logging.DEBUG, "jobqueue.commands")
    program = queues.LISTINGS[scheduler][0].split()[0]
    (tmp_path / program).write_text(f"#!/bin/sh\n{body}\n")
    (tmp_path / program).chmod(0o700)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        cluster = start(n_workers=2, job_extra_directives=LATER[scheduler], poll_interval=0.1)
        wait_until(lambda: len(commands(caplog, program)) >= 5)
    assert [job.state for job in cluster.jobs] == [JobState.PENDING] * 2
    assert (queues.count(scheduler), len(warnings(caplog))) == (2, 1)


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


def test_closing_during_an_outage_says_so_and_cancels_later(start, scheduler, controller, caplog):
    cluster = start(n_workers=2, job_extra_directives=LATER[scheduler], command_timeout=3)
    wait_until(lambda: cluster.jobs)
    controller.stop()
    cluster.close()
    assert "goes on cancelling" in warnings(caplog)[-1]
    controller.restore()
    wait_until(lambda: queues.count(scheduler) == 0)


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


@slurm_only
def test_submitting_from_inside_a_job(start, monkeypatch):
    outer = {"SLURM_MEM_PER_NODE": "99999", "SLURM_ARRAY_TASK_ID": "7", "SLURM_NTASKS": "9"}
    for name, value in {**outer, "SQUEUE_PARTITION": "short", "SBATCH_TIMELIMIT": "9-0"}.items():
        monkeypatch.setenv(name, value)
    cluster = start(n_workers=1, cores="auto", job_extra_directives=["--mem-per-cpu=500M", "-c 3"])
    cluster.wait_for_workers(1)
    (worker,) = cluster.scheduler_info["workers"].values()
    assert (worker["nthreads"], worker["memory_limit"]) == (3, 1500 * 2**20)


@slurm_only
def test_awkward_text_arrives_intact(start):
    text = "é a'b\"c#d%j$HOME\\"
    cluster = start(n_workers=1, job_name=text, job_extra_directives="--hold")
    (job,) = wait_until(lambda: cluster.jobs)
    assert queues.run(f"squeue -h -j {job.id} -o %j") == f"{text}-{cluster.name}-1\n"
    script = start(account=text[2:], job_extra_directives="--hold").job_script()
    job_id = subprocess.check_output(["sbatch", "--parsable"], input=script, text=True).strip()
    assert (
        queues.run(f"squeue -h -j {job_id} -o %a; scancel {job_id}").lower()
        == f"{text[2:].lower()}\n"
    )
