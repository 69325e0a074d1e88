"""Keeps every test away from the user's own config and state."""

import gc
import sys

import dask.config
import hypothesis
import pytest

pytest_plugins = ["pytester"]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--scheduler", help="run tests/live on this scheduler, from the PATH")
    parser.addoption("--option", action="append", default=[], help="NAME=VALUE for its clusters")
    parser.addoption("--shard", default="1/1", help="I/N: only every Nth test, from the Ith on")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    number, shards = map(int, config.getoption("--shard").split("/"))
    items[:] = items[number - 1 :: shards]
    gc.freeze()  # Or each full collection would visit every module and test.


@pytest.fixture(autouse=True)
def state_home(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(home))
    monkeypatch.delenv("SCRATCH", raising=False)
    with dask.config.set(jobqueue={}):
        yield home / "jobqueue"


@pytest.fixture
def load_config(tmp_path, monkeypatch):
    def load(text):
        (tmp_path / "jobqueue.yaml").write_bytes(text.encode())
        monkeypatch.setenv("DASK_CONFIG", str(tmp_path))
        dask.config.config["jobqueue"] = dask.config.collect([str(tmp_path)])["jobqueue"]

    return load


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(source, name="toy", distribution="acme_toy"):
        (tmp_path / f"{distribution}.py").write_text(source)
        info = tmp_path / f"{distribution}-1.2.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.2\n"
        )
        (info / "entry_points.txt").write_text(f"[jobqueue.schedulers]\n{name} = {distribution}\n")
        sys.modules.pop(distribution, None)
        monkeypatch.syspath_prepend(tmp_path)

    return install
