import asyncio
import contextlib
import getpass
import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import queues
from click.testing import CliRunner
from distributed import Client
from importlib_metadata import entry_points

import jobqueue_core
from jobqueue_core import JobqueueError, connect, make_cluster
from jobqueue_core.cli.main import main
from jobqueue_core.cli.record import anonymous
from jobqueue_core.recovery.ledger import Ledger
from jobqueue_core.testing import wait_until

BIN = Path(sys.executable).parent


def cli(*arguments, code=0, **more):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False, **more)
    assert result.exit_code == code, result.output
    assert "\x1b" not in result.output
    return result.output


@pytest.mark.parametrize("arguments", [["--help"], ["plugins"], ["script", "slurm", "--help"]])
def test_quick_answers_do_not_import_distributed(arguments, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")  # Detection would call this machine's schedulers.
    argv = [sys.executable, "-X", "importtime", BIN / "jobqueue", *arguments]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert " jobqueue_core" in done.stderr
    assert " distributed" not in done.stderr


def test_it_is_mounted_in_dasks_command():
    output = subprocess.check_output([BIN / "dask", "jobqueue", "--version"], text=True)
    assert jobqueue_core.__version__ in output


def test_plugins_says_why_one_is_broken(install, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    install("import not_there")
    rows = {row["name"]: row for row in json.loads(cli("plugins", "--json"))}
    assert rows["slurm"]["capabilities"] == ["status", "find", "retry", "arrays"]
    assert (rows["toy"]["version"], "not_there" in rows["toy"]["problem"]) == ("1.2", True)


def test_every_option_is_a_flag():
    flags = ["--queue", "a b", "--lsf-units", "gb", "--memory=8GiB", "--no-nanny"]
    flags += ["--job-extra-directives", "-x", "--job-extra-directives", "-B"]
    output = cli("script", "lsf", *flags, "--scheduler-options", "{port: 1}")
    wanted = ['#BSUB -q "a b"', "#BSUB -M 8\n", "--no-nanny", "#BSUB -x\n#BSUB -B", "with: bsub -J"]
    assert [text for text in wanted if text not in output] == []
    assert "--use-stdin / --no-use-stdin" in cli("script", "lsf", "--help")


def test_explain_names_each_source(load_config, monkeypatch):
    monkeypatch.setenv("DASK_JOBQUEUE__SLURM__ACCOUNT", "a")
    load_config("jobqueue: {slurm: {queue: '[red]b'}}")
    rows = json.loads(cli("script", "slurm", "--cores", "2", "--explain", "--json"))
    origins = {row["option"]: row["from"] for row in rows}
    assert origins["queue"].endswith("jobqueue.yaml")
    assert [origins[name] for name in ("cores", "account", "walltime", "gpus")] == [
        "the command line",
        "$DASK_JOBQUEUE__SLURM__ACCOUNT",
        "the defaults of jobqueue_slurm",
        "the defaults",
    ]
    assert "[red]b" in cli("script", "slurm", "--explain")


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("script slrum", 1, "Did you mean 'slurm'"),
        ("script slurm --memory 4", 1, "give a unit"),
        ("script slurm --memroy 4", 2, "--memory"),
        ("script slurm --scheduler-options {", 2, "write a mapping"),
        ("start local --jobs 1 --maximum-jobs 2", 2, "either"),
        ("start local --python /no/python", 1, "Set python="),
        ("logs 12", 1, "No job or cluster 12 is on record"),
        ("new-plugin My-Site", 2, "lower-case"),
        ("new-plugin slurm", 1, "installed already"),
        ("new-plugin acme --directory /", 1, "File exists"),
        (
            "doctor lsf --submit-command nosub --scheduler-host 127.0.0.1",
            1,
            "nosub is not on the PATH",
        ),
    ],
)
def test_mistakes_get_a_message_and_a_code(arguments, code, words):
    assert words in cli(*arguments.split(), code=code)


def test_a_started_cluster_is_listed_joined_by_name_and_ends_on_ctrl_c(state_home):
    argv = [BIN / "jobqueue", "start", "local", "--name", "mine"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, preexec_fn=restore) as owner:
        try:
            next(line for line in owner.stdout if "running, 1 workers" in line)
            (row,) = json.loads(cli("ps", "--json"))
            assert (row["cluster"], row["owner"], row["state"]) == ("mine", "alive", "running")
            assert "Start worker" in cli("logs", row["job"]) == cli("logs")
            assert "alive, left alone" in cli("cleanup", "--yes")
            handle = connect("mine")
            with Client(handle) as client:
                handle.scale(2)
                client.wait_for_workers(2)
                assert client.submit(abs, -1).result() == 1
        finally:
            owner.send_signal(signal.SIGINT)
    assert owner.returncode == 0
    assert cli("ps", "--json") == "[]\n"
    with pytest.raises(JobqueueError, match="No cluster named 'mine'"):
        connect("mine")


def test_a_pool_without_jobs_adds_no_row():
    with make_cluster("local", name="mine", pools={"a": {}, "b": {}}) as cluster:
        assert [(r["cluster"], r["job"]) for r in json.loads(cli("ps", "--json"))] == [
            ("mine", None)
        ]
        cluster.scale(1, pool="b")
        cluster.wait_for_workers(1)
        assert [row["job"] for row in json.loads(cli("ps", "--json"))] == [cluster.jobs[0].id]


def test_as_dask_ctl_finds_and_deletes_it():
    async def find():
        discover = entry_points(group="dask_cluster_discovery")["jobqueue"].load()
        return [kind.from_name(name) async for name, kind in discover()]

    with make_cluster("local", name="mine") as cluster:
        (found,) = asyncio.run(find())
        assert (found.name, found.scheduler_address) == ("mine", cluster.scheduler_address)
        assert found.scheduler_info["workers"] == {}
        found.close()
        wait_until(lambda: cluster.status.name == "closed")


def test_a_cluster_on_another_host_is_never_cleaned_up_while_it_answers():
    with make_cluster("local", n_workers=1) as cluster:
        cluster.wait_for_workers(1)
        path = Ledger.all()[0].path / "cluster.json"
        path.write_text(
            json.dumps(json.loads(path.read_text()) | {"host": "login2", "pid": 2**22 + 1})
        )
        assert "started on login2, left alone" in cli("cleanup", "--yes")
        assert "alive, left alone" in cli("cleanup", "--yes", "--crashed", "login2")
        assert cluster.jobs[0].workers


def test_a_damaged_ledger_is_named(state_home):
    (state_home / "ledger/0000aaaa").mkdir(parents=True)
    (state_home / "ledger/0000aaaa/cluster.json").write_text("{")
    assert "cannot be read" in cli("ps")
    assert "cannot be read" in cli("cleanup", code=1)


def test_a_recording_names_no_user_or_host(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ann")
    monkeypatch.setattr(socket, "gethostname", lambda: "login1")
    monkeypatch.setattr(socket, "getfqdn", lambda: "login1.uni.edu")
    text = json.dumps("ann@login1.uni.edu\nann cannot run on n7.uni.edu from login1")
    assert json.loads(anonymous(text)) == "user@host\nuser cannot run on n7.example.org from host"


def test_doctor_says_that_the_scheduler_is_down_and_fails(tmp_path, state_home, monkeypatch):
    words = "Batch job submission failed: Unable to contact slurm controller (connect failure)"
    (down := tmp_path / "down").write_text(f"#!/bin/sh\necho 'sbatch: error: {words}' >&2; exit 1")
    down.chmod(0o700)
    (tmp_path / "squeue").symlink_to(down)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    flags = [f"--submit-command={down}", "--cancel-command=true", "--scheduler-host=127.0.0.1"]
    output = cli("doctor", "slurm", *flags, "--close-timeout=1", code=1)
    assert "FAIL acceptance    The scheduler does not answer." in output
    assert words in output
    for watchdog in wait_until(lambda: queues.processes_with(f"{state_home}/ledger/")):
        with contextlib.suppress(psutil.NoSuchProcess):
            watchdog.kill()  # It would look for the job for hours.
