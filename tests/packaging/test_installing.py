"""Builds wheels, and installs them in an empty environment. It needs the package index."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel_of(project, folder):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT / project)
    return max(folder.glob("*.whl"), key=os.path.getmtime)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    venv.create(folder, symlinks=True)

    class Environment:
        python = folder / "bin/python"

        def install(self, *projects, more=()):
            wheels = [wheel_of(project, folder / "dist") for project in projects]
            run(sys.executable, "-m", "pip", "--python", self.python, "install", *wheels, *more)

        def run(self, *arguments, **variables):
            return run(self.python, *arguments, cwd=folder, env=os.environ | variables)

    empty = Environment()
    empty.install(".", "plugins/jobqueue_lsf")
    return empty


def test_the_core_and_one_plugin_give_that_scheduler_and_local_alone(environment):
    code = """if True:
        from jobqueue_core import PluginError, make_cluster
        with make_cluster("lsf", cores=2, scheduler_host="127.0.0.1") as cluster:
            print(cluster.job_script())
        try:
            make_cluster("slurm")
        except PluginError as error:
            print(error)
    """
    output = environment.run("-c", code)
    assert "#BSUB -n 2\n" in output
    assert "Installed: local, lsf. " in output


def test_a_new_four_hook_plugin_computes(environment):
    environment.install("examples/jobqueue_toy", more=["numpy"])
    output = environment.run(
        ROOT / "examples/compute.py",
        "toy",
        PATH=f"{ROOT}/examples/jobqueue_toy/bin:{os.environ['PATH']}",
        DASK_JOBQUEUE__TOY__SCHEDULER_HOST="127.0.0.1",
    )
    assert "sum: 16000000.0" in output
    assert output.count("completed, exit code 0") == 3
