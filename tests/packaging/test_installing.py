"""Builds wheels, and installs them in an empty environment. It needs the package index."""

import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from standins.install import install_standin

ROOT = Path(__file__).parents[2]
INSTALL = ("install", "--no-compile")  # Only a small part of what it installs is ever imported.

pytestmark = pytest.mark.timeout(1200)  # The first test also waits for pip to install Dask.


def run(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel_of(project, folder):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT / project)
    return max(folder.glob("*.whl"), key=os.path.getmtime)


@pytest.fixture(scope="module")
def environment(tmp_path_factory, dist):
    folder = tmp_path_factory.mktemp("empty")
    venv.create(folder, symlinks=True)

    class Environment:
        python = folder / "bin/python"

        def install(self, *projects, more=()):
            wheels = [wheel_of(project, folder / "dist") for project in projects]
            run(sys.executable, "-m", "pip", "--python", self.python, *INSTALL, *wheels, *more)

        def run(self, *arguments, **variables):
            return run(self.python, *arguments, cwd=folder, env=os.environ | variables)

    empty = Environment()
    empty.install(more=[*dist.glob("jobqueue_core-*.whl"), *dist.glob("jobqueue_lsf-*.whl")])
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


@pytest.mark.parametrize("extends", [[], ["--extends", "lsf"]])
def test_a_scaffolded_plugin_installs_is_listed_and_passes_its_tests(
    environment, tmp_path, extends
):
    name, jobqueue = f"acme_{len(extends)}", environment.python.with_name("jobqueue")
    environment.run(jobqueue, "new-plugin", name, *extends, "--directory", tmp_path / "new")
    environment.install(tmp_path / "new", more=["pytest"])
    assert f'"name": "{name}"' in environment.run(jobqueue, "plugins", "--json")
    assert " passed" in environment.run("-m", "pytest", "-q", tmp_path / "new")


def test_the_tutorials_plugin_passes_its_tests_and_computes(environment, tmp_path):
    blocks = re.findall(r"(?s)```\w+\n# (\S+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text())
    for name, code in blocks:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        with (tmp_path / name).open("a") as file:
            file.write(code)
    environment.install(tmp_path, more=["pytest", "numpy"])
    assert " passed" in environment.run("-m", "pytest", "-q", tmp_path)
    variables = install_standin("cobalt", tmp_path)
    variables["DASK_JOBQUEUE__TEAL__SCHEDULER_HOST"] = "127.0.0.1"
    assert "sum: 16000000.0" in environment.run(ROOT / "examples/compute.py", "teal", **variables)
