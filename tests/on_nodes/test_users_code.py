"""Workers find the user's modules, and a task that cannot run says why."""

import importlib
import os
import re
import sys
import time

import dask.config
import pytest
from distributed import Client, KilledWorker

from jobqueue_core import JobFailedError
from jobqueue_core.on_nodes import users_code, versions
from jobqueue_core.testing import wait_until


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Imports a new module from a folder of its own."""
    names = []

    def module(name, text="", folder="code"):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / f"{name}.py").write_text(f"{text}\ndef answer():\n    return 42\n")
        monkeypatch.syspath_prepend(tmp_path / folder)
        names.append(name)
        return importlib.import_module(name)

    yield module
    for name in names:
        del sys.modules[name]


def with_startup_code(tmp_path, code):
    """A prologue after which every Python of the job runs this code first."""
    (tmp_path / "node").mkdir()
    (tmp_path / "node/sitecustomize.py").write_text(code)
    return f"export PYTHONPATH={tmp_path}/node"


def test_workers_follow_the_import_path_and_name_what_they_lack(
    start, module, tmp_path, monkeypatch
):
    early = module("early", folder="it's $(odd): a\nfolder")
    (tmp_path / "last").mkdir()
    (tmp_path / "last/colorsys.py").write_text("raise SystemExit")
    (tmp_path / "last/appended.py").write_text("value = 7")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "last")])
    cluster = start(n_workers=1)
    with Client(cluster) as client:
        assert client.submit(early.answer).result(60) == 42
        (tmp_path / "in_cwd.py").write_text("value = 8")
        monkeypatch.chdir(tmp_path)
        found = "__import__('appended').value, __import__('in_cwd').value"
        assert client.submit(eval, found).result() == (7, 8)
        assert client.submit(eval, "__import__('colorsys').ONE_THIRD").result() == 1 / 3
        assert client.submit(module("late", folder="late").answer).result() == 42
        assert list(client.run(module("later", folder="later").answer).values()) == [42]

        unseen = module("unseen")
        os.rename(unseen.__file__, tmp_path / "unseen.txt")
        innocent = client.submit(time.sleep, 0.5)
        with pytest.raises(
            ModuleNotFoundError, match=r"named 'unseen' on .*nodes can see"
        ) as caught:
            client.submit(str, client.submit(unseen.answer)).result(30)
        assert caught.value.name == "unseen"
        assert innocent.result() is None
        os.rename(tmp_path / "unseen.txt", unseen.__file__)
        client.upload_file(unseen.__file__, load=False)
        assert client.submit(unseen.answer, pure=False).result() == 42

        early.added = lambda: None
        early.added.__module__, early.added.__qualname__ = "early", "added"
        with pytest.raises(RuntimeError, match=r"AttributeError.*'added'.*client.restart"):
            client.submit(early.added).result(30)
        assert [job.state for job in cluster.jobs] == ["running"]


def test_another_python_gets_no_paths_and_is_named(start, module, monkeypatch, caplog):
    ours = users_code.these_versions() | {"Python": "3.99"}
    for user in (users_code, versions):
        monkeypatch.setattr(user, "these_versions", lambda: ours)
    monkeypatch.setattr(users_code, "this_python", lambda: ("/elsewhere", "3.99.0"))
    answer = module("only_here").answer
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}):
        cluster = start(n_workers=1, nanny=False, replace=False)
    with Client(cluster) as client:
        assert client.submit(abs, -1).result(60) == 1
        with pytest.raises(ModuleNotFoundError, match=r"'only_here'.*lacks your sys.path"):
            client.submit(answer).result(30)
        with pytest.raises(RuntimeError, match=r"another Python.*\(yours is 3.99\). Set python="):
            client.submit(lambda: 1).result(30)
    assert caplog.text.count("(yours is 3.99), so tasks may fail") == 1


def test_a_dask_that_loads_no_task_costs_two_jobs_and_is_named(
    start, tmp_path, monkeypatch, caplog
):
    ours = users_code.these_versions() | {"dask": "2099.1.0"}
    monkeypatch.setattr(versions, "these_versions", lambda: ours)
    code = "import sys, distributed\nsys.modules['dask._task_spec'] = None"
    prologue = with_startup_code(tmp_path, code)
    cluster = start(
        n_workers=1, nanny=False, job_script_prologue=prologue, job_script_epilogue="seq 50"
    )
    with Client(cluster) as client:
        with pytest.raises(KilledWorker, match=r"had dask .* \(yours is 2099.1.0\).*Set python="):
            client.submit(abs, -1).result(90)
    assert [job.state for job in cluster.jobs].count("failed") == 2
    wait_until(lambda: "could not load what it was sent (ModuleNotFoundError" in caplog.text)
    assert re.findall(r"(?m)^    (\d+)$", caplog.text)[:20] == [str(n) for n in range(31, 51)]


def test_a_dask_that_cannot_join_is_named(start, tmp_path):
    code = """
import distributed.comm.tcp as tcp
write = tcp.TCP.write
def write_as_of_old(self, msg, *args, **keywords):
    if isinstance(msg, dict) and msg.get("op") == "register-worker":
        msg = {**msg, "types": {}, "versions": {"packages": {"distributed": "2022.1.0"}}}
    return write(self, msg, *args, **keywords)
tcp.TCP.write = write_as_of_old
"""
    prologue = with_startup_code(tmp_path, code)
    cluster = start(n_workers=1, job_script_prologue=prologue, replace=False, nanny=False)
    with pytest.raises(JobFailedError, match=r"distributed 2022.1.0 \(yours .*Set python="):
        cluster.wait_for_workers(1, timeout=60)
