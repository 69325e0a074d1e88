"""Runs the job script itself, with a small program in the workers' place."""

import os
import shutil
import signal
import subprocess
import tempfile

import dask.config
import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jobqueue_core import ConfigError, Variables, hookimpl
from jobqueue_core.batch.configure import configure
from jobqueue_core.jobscript.script import Contact, _expanding
from jobqueue_core.testing import wait_until

SHELLS = [shell for shell in ("bash", "dash", "zsh") if shutil.which(shell)]
GIB = 2**30


class Job:
    def __init__(self, scheduler="slurm", edit=str, **options):
        template = configure(scheduler, {"python": "printf '%s\\n'", **options})
        self.folder, spec = template.folder, template.job()
        self.folder.create(self.folder.logs)
        self.path, self.log = self.folder.script(spec.tag), template.log_path(f"{spec.tag}-1")
        self.path.write_text(edit(template.script(spec, Contact())))
        self.path.chmod(0o700)

    def run(self, *prefix, **variables):
        done = subprocess.run([*prefix, self.path], env=os.environ | variables, capture_output=True)
        self.stdout = done.stdout.decode()
        return done.returncode

    def flag(self, name):
        words = self.log.read_text().split("\n")
        return int(words[words.index(name) + 1])

    def marks(self):
        return [
            (m.kind, m.number, m.word) for m in self.folder.take_status_files() if m.kind == "exit"
        ]


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize(("code", "passed_on"), [(0, 0), (3, 3), (99, 1), (100, 1)])
def test_the_exit_code_is_marked_and_the_epilogue_runs_even_under_strict_mode(
    shell, code, passed_on
):
    job = Job(
        shebang=f"#!/usr/bin/env {shell}",
        python=f"sh -c 'exit {code}'",
        cores="auto",
        job_script_prologue="set -eu",
        job_script_epilogue="echo epilogue",
    )
    assert job.run() == passed_on
    assert (job.marks(), job.log.read_text()) == ([("exit", code, "")], "epilogue\n")


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize("name", ["TERM", "ALRM"])
def test_a_signal_is_forwarded_and_the_workers_are_waited_for(shell, name):
    worker = "sh -c 'trap \"sleep 0.2; echo bye; exit\" TERM; echo up; while :; do sleep 0.1; done'"
    job = Job(shebang=f"#!/usr/bin/env {shell}", python=worker, job_script_epilogue="echo epilogue")
    with subprocess.Popen([job.path]) as process:
        wait_until(lambda: job.log.exists() and job.log.read_text())
        process.send_signal(getattr(signal, f"SIG{name}"))
    assert (job.marks(), job.log.read_text()) == ([("exit", 143, name)], "up\nbye\nepilogue\n")


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize("name", ["USR1", "USR2", "XCPU"])
def test_a_warning_to_every_process_is_reported_and_ends_none(shell, name, tmp_path):
    worker = f"sh -c 'echo up; until [ -e {tmp_path}/go ]; do sleep 0.1; done; exit 7'"
    job = Job(shebang=f"#!/usr/bin/env {shell}", python=worker, job_script_epilogue="echo epilogue")
    with subprocess.Popen([job.path], start_new_session=True) as process:
        try:
            wait_until(lambda: job.log.exists() and job.log.read_text())
            os.killpg(process.pid, getattr(signal, f"SIG{name}"))
            wait_until(lambda: list(job.folder.status_files.glob(f"*.warning.0.{name}")), 10)
        finally:
            (tmp_path / "go").touch()
    assert (job.marks(), job.log.read_text()) == ([("exit", 7, "")], "up\nepilogue\n")


def test_a_signal_that_the_prologue_traps_is_left_to_it():
    job = Job(job_script_prologue="trap 'echo mine' USR1", job_script_epilogue="kill -USR1 $$")
    job.run()
    assert job.log.read_text().endswith("mine\n")


def test_the_start_names_the_node():
    job = Job()
    job.run(SLURMD_NODENAME="n-1.site/x")
    assert job.folder.take_status_files()[0].word == "n-1.sitex"


def test_a_job_that_is_no_longer_wanted_exits_at_once(tmp_path):
    job = Job(job_script_prologue="exit 9")
    job.path = shutil.copy(job.path, tmp_path)
    job.folder.revoke_all()
    assert job.run() == 0
    assert "no longer wants" in job.log.read_text()


def test_a_job_that_cannot_look_at_its_script_goes_on(tmp_path):
    job = Job(job_script_prologue="exit 9")
    script, job.path = job.path, shutil.copy(job.path, tmp_path)
    script.unlink()
    script.symlink_to(script)  # An error other than "no such file", even for root.
    assert job.run() == 9


def test_a_users_own_output_file_gets_the_log_too():
    job = Job(job_extra_directives="-o mine.out", job_script_prologue="echo hello")
    job.run()
    assert job.stdout == job.log.read_text()
    assert "hello" in job.stdout


@pytest.mark.parametrize(
    ("options", "variables", "threads", "memory"),
    [
        ({"cores": 2}, {"SLURM_MEM_PER_NODE": "4096"}, 1, 2 * GIB),
        (
            {"cores": "auto", "processes": 2},
            {"SLURM_CPUS_ON_NODE": "12", "SLURM_MEM_PER_CPU": "1024"},
            6,
            6 * GIB,
        ),
        (
            {"memory": "12GiB", "job_extra_directives": "--mem-per-cpu=512M"},
            {"SLURM_MEM_PER_CPU": "512"},
            1,
            GIB // 2,
        ),
        (
            {"memory": "1GiB", "job_extra_directives": "--mem=9G"},
            {"SLURM_MEM_PER_NODE": "9216"},
            1,
            GIB,
        ),
        ({"memory": "16GiB", "job_mem": "1G"}, {"SLURM_MEM_PER_NODE": "1024"}, 1, GIB),
        ({"job_script_prologue": "ulimit -v 1048576"}, {"SLURM_MEM_PER_NODE": "9216"}, 1, GIB),
    ],
)
def test_workers_take_what_the_scheduler_granted(options, variables, threads, memory):
    job = Job(**options)
    job.run(**variables)
    assert (job.flag("--nthreads"), job.flag("--memory-limit")) == (threads, memory)


@pytest.fixture
def in_cgroup(tmp_path):
    """A job that reads a made-up cgroup tree, on a node of 16 CPUs of which it may use 8."""

    def make(membership, files, **options):
        (tmp_path / "cgroup").write_text(membership)
        for name, text in files.items():
            (tmp_path / "fs/cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "fs/cgroup" / name).write_text(f"{text}\n")

        def edit(text):
            text = text.replace("/proc/self/cgroup", f"{tmp_path}/cgroup")
            text = text.replace("$(getconf _NPROCESSORS_ONLN)", "16").replace("nproc", "echo 8")
            return text.replace("/sys/fs", f"{tmp_path}/fs")

        job = Job(edit=edit, processes=1, **options)
        job.run(SLURM_JOB_ID="77")
        return job.flag("--nthreads"), job.flag("--memory-limit")

    return make


def test_a_cgroup_of_the_jobs_own_is_its_budget(in_cgroup):
    files = {
        "job_77/memory.max": GIB,
        "job_77/step/memory.max": "max",
        "job_77/cpu.max": "300000 100000",
    }
    assert in_cgroup("0::/job_77/step\n", files, cores="auto") == (3, GIB)


def test_a_shared_cgroup_is_shared_out(in_cgroup):
    files = {"memory/box/memory.limit_in_bytes": GIB}
    assert in_cgroup("4:memory:/box\n2:cpu,cpuacct:/\n", files, cores=2) == (2, GIB // 4)


def test_with_no_word_from_anybody_the_node_is_shared_out(in_cgroup):
    assert in_cgroup("0::/\n", {}, cores="auto") == (8, psutil.virtual_memory().total // 2)


@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
def test_auto_cores_follow_the_affinity():
    job = Job("local", cores="auto")
    job.run("taskset", "-c", str(min(os.sched_getaffinity(0))), OMP_NUM_THREADS="64")
    assert job.flag("--nthreads") == 1


def test_several_workers_start_from_a_fork_server():
    job = Job(cores=2, python="printenv DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD; :")
    job.run()
    assert job.log.read_text().strip() == "forkserver"


def test_a_nanny_never_forks_its_worker():
    with dask.config.set({"distributed.worker.multiprocessing-method": "fork"}):
        job = Job(python="printenv DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD; :")
        job.run()
    assert job.log.read_text().strip() == "forkserver"
    with pytest.raises(ConfigError, match="start_method='fork': write 'spawn' or 'forkserver'"):
        Job(start_method="fork")


def echo(word):
    environment = {"HOME": "/home/a b", "USER": "ann"}
    return subprocess.check_output(["sh", "-c", f"printf %s {word}"], env=environment).decode()


def test_variables_in_the_local_directory_expand_on_the_node():
    assert (
        echo(_expanding("~/$USER/${USER}x/${NO:-/tmp}/$(id)`id`"))
        == "/home/a b/ann/annx//tmp/$(id)`id`"
    )


@settings(max_examples=50, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("é '\"\\`$(){};&|#%*!1", min_size=1).map("/".__add__))
def test_any_other_text_in_it_stays_text(path):
    assert echo(_expanding(path)) == path


@pytest.mark.parametrize(
    ("own", "streams"),
    [(["-e e"], "stderr"), (["-o o", "-e e"], "stdout stderr"), (["-o o", "-e o"], "stdout")],
)
def test_each_file_that_the_user_named_gets_the_log(own, streams):
    job = Job(job_extra_directives=own)
    done = subprocess.run([job.path], capture_output=True, text=True)
    assert [s for s in ("stdout", "stderr") if "--nthreads" in getattr(done, s)] == streams.split()


def test_a_job_under_another_account_is_not_taken_for_revoked():
    """HTCondor may run it as nobody, with copies of its inputs in a scratch folder."""
    with tempfile.TemporaryDirectory() as shared:
        os.chmod(shared, 0o755)
        job = Job("htcondor", shared_temp_directory=shared, python="echo $jq_inputs")
        text = job.path.read_text()
        job.folder.path.chmod(0o600)
        said = subprocess.check_output(
            ["bash", "-c", text],
            user="nobody" if os.getuid() == 0 else None,
            cwd="/",
            env={"_CONDOR_SCRATCH_DIR": "/scratch"},
            text=True,
        )
        job.folder.path.chmod(0o700)
    assert said.startswith("/scratch -m distributed.cli.dask_worker")


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize(
    ("variables", "cores"),
    [
        ({"SLURM_CPUS_ON_NODE": "64"}, 64),
        ({"SLURM_CPUS_ON_NODE": "64", "SLURM_JOB_NUM_NODES": "3"}, 192),
        ({"SLURM_CPUS_ON_NODE": "many"}, 0),
        ({}, 0),
    ],
)
def test_the_start_says_what_was_granted(shell, variables, cores):
    job = Job(shebang=f"#!/usr/bin/env {shell}")
    job.run(**variables)
    start, _ = job.folder.take_status_files()
    assert (start.cores, start.gpus) == (cores, 0)


def test_the_workers_get_the_gpus_that_were_granted():
    class Site:
        @hookimpl
        def job_variables(self):
            return Variables(gpu_ids="$GIVEN")

    job = Job(plugins=Site(), python="printenv CUDA_VISIBLE_DEVICES; :")
    job.run(GIVEN="2,3", CUDA_VISIBLE_DEVICES="0")
    assert (job.log.read_text(), job.folder.take_status_files()[0].gpus) == ("2,3\n", 2)


@pytest.mark.parametrize(
    ("given", "shown", "devices"),
    [("gpu2 gpu3", 4, "2,3"), ("2, 3", 2, "0,1"), ("GPU-1a,GPU-22", 2, "GPU-1a,GPU-22")],
)
def test_gpus_are_named_as_cuda_on_that_node_names_them(tmp_path, given, shown, devices):
    class Site:
        @hookimpl
        def job_variables(self):
            return Variables(gpu_ids="$GIVEN")

    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "echo GPU 0: A100\n" * shown)
    (tmp_path / "nvidia-smi").chmod(0o700)
    job = Job(plugins=Site(), python="printenv CUDA_VISIBLE_DEVICES; :")
    job.run(GIVEN=given, PATH=f"{tmp_path}:{os.defpath}")
    assert job.log.read_text() == f"{devices}\n"
