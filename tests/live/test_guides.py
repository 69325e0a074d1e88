"""Runs the examples of the manual's guides as they stand, on a Slurm of three nodes."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import queues
from login_node import Login

from jobqueue_core.testing import wait_until

ROOT = Path(__file__).parents[2]
BIN = ROOT / ".venv/guides/bin"
pytestmark = [
    pytest.mark.testbed("slurm"),
    pytest.mark.skipif(os.environ.get("TESTBED_NODES") != "3", reason="needs TESTBED_NODES=3"),
    pytest.mark.skipif(not BIN.exists(), reason="needs `scripts/setup guides`"),
]
LAB_EXTENSION = """
import asyncio, dask_labextension.manager, distributed
async def main():
    manager = dask_labextension.manager.DaskClusterManager()
    model = await manager.start_cluster()
    async with distributed.Client(model["scheduler_address"], asynchronous=True) as client:
        await client.wait_for_workers(2)
        print(await client.submit(abs, -7))
    await manager.close()
asyncio.run(main())
"""


def blocks(page, language):
    """The code of each block, after the file's name if a first comment gives one."""
    text = (ROOT / "docs" / f"{page}.md").read_text()
    return re.findall(rf"(?s)```{language}\n(?:# (\S+)\n)?(.*?)```", text)


def programs(page):
    return [code for title, code in blocks(page, "python") if "import " in code and not title]


def run(*argv):
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def python(code):
    Path("example.py").write_text(code)
    return run("python", "example.py")


def write_files(page):
    for title, text in blocks(page, r"\w+"):
        if title:
            Path(title).expanduser().parent.mkdir(parents=True, exist_ok=True)
            Path(title).expanduser().write_text(text)


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    for partition in ("gpu", "preempt"):
        queues.run(f"scontrol create PartitionName={partition} Nodes=ALL")
    yield
    wait_until(lambda: queues.count("slurm") == 0)


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("gpus", [r"The task had GPU \d"]),
        ("sweeps", ["True", "3", "4", r"0 ZeroDivisionError.*\n1"]),
        ("nodes", ["2 nodes"]),
        ("campaigns", ["", r"16000000\.0", "3"]),
        ("costs", [r"(?s).*Core-hours.*'memory': '\d+MiB'.*"]),
    ],
)
def test_the_programs_of_a_page(page, printed):
    for code, expected in zip(programs(page), printed, strict=True):
        assert re.fullmatch(expected, python(code).strip())


def test_the_commands_that_follow_a_campaign():
    python(programs("campaigns")[0])
    ((_, commands),) = blocks("campaigns", "sh")
    assert re.search(
        r"(?s)campaign: +running.* done, 0 running, 0 waiting, 0 failed", run("sh", "-ec", commands)
    )
    run("jobqueue", "stop", "campaign")


def test_a_notebook_finds_its_cluster_after_a_restart_and_ends_with_its_report():
    write_files("jupyter")
    start, end = (code for _, code in blocks("jupyter", "python"))

    def kernel(*sources):
        blank = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
        cells = [blank | {"source": source} for source in sources]
        notebook = {"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}
        Path("a.ipynb").write_text(json.dumps(notebook))
        run("jupyter", "execute", "--inplace", "a.ipynb")
        return [str(cell["outputs"]) for cell in json.loads(Path("a.ipynb").read_text())["cells"]]

    look = "print(cluster.jobs[0].id, cluster.dashboard_link)"
    first = kernel(start, look)
    second = kernel(start, look, end)
    assert first[1] == second[1]
    assert " /proxy/8787/status" in first[1]
    assert "notebook (closed)" in second[2]


def test_the_lab_extension_starts_a_cluster():
    write_files("jupyter")
    assert python(LAB_EXTENSION) == "7\n"


def test_workers_have_this_python_and_the_modules_of_the_prologue(tmp_path, monkeypatch):
    write_files("environment")
    (tmp_path / "netcdf").write_text("#%Module\nsetenv NETCDF_ROOT /apps/netcdf\n")
    (tmp_path / ".bash_profile").write_text(f"module use {tmp_path}\n")
    (code,) = programs("environment")
    code += "    print(client.submit(__import__('os').getenv, 'NETCDF_ROOT').result())\n"
    assert python(code) == f"{BIN}/python\n/apps/netcdf\n"


def test_a_batch_script_fills_its_allocation():
    write_files("nodes")
    ((_, command),) = blocks("nodes", "sh")
    job_id = run("sh", "-c", f"SBATCH_WAIT=1 {command}").split()[-1]
    assert Path(f"slurm-{job_id}.out").read_text().endswith("4 workers\n")


def test_a_laptop_reaches_its_cluster_through_ssh(tmp_path, monkeypatch):
    (tmp_path / "venv").symlink_to(BIN.parent)
    login, (code,) = Login(tmp_path), programs("remote")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    try:
        assert python(code + "print(cluster.report().pools['default'].jobs_started)") == "3\n1\n"
        assert login.logins
    finally:
        login.cut()


def test_xarray_and_joblib():
    xarray, joblib, _ = programs("tools")
    assert (python(xarray), python(joblib)) == ("365.0\n", "45\n")


@pytest.mark.timeout(900)
def test_prefect(monkeypatch):
    url = "http://10.99.0.1:4200/api"
    monkeypatch.setenv("PREFECT_API_URL", url)
    monkeypatch.setenv("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
    monkeypatch.setenv("DO_NOT_TRACK", "1")
    argv = ["prefect", "server", "start", "--host", "10.99.0.1", "--no-services", "--no-ui"]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as server:
        try:
            # Its start takes half a minute of CPU, of which a busy machine gives it a tenth.
            health = f"curl --silent --noproxy '*' {url}/health"
            wait_until(lambda: server.poll() is not None or queues.run(health), 700)
            assert python(programs("tools")[2]).endswith("14\n")
        finally:
            server.terminate()


def test_the_commands_that_do_what_dask_ctl_does():
    ((_, commands),) = blocks("tools", "sh")
    start, listing, scale, delete = (line.split() for line in commands.splitlines())
    run(*start)
    assert "mine" in run(*listing)
    run(*scale)
    wait_until(lambda: queues.count("slurm") == 1)
    run(*delete)
