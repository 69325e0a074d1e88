"""TLS is on, and programs that hand around an address or a scheduler file still work."""

import contextlib
import os
import socket
import subprocess
import sys
import warnings

import dask.config
import pytest
from distributed import Client, get_client, get_worker
from distributed.security import Security

from jobqueue_core import ConfigError, JobqueueError, make_cluster
from jobqueue_core.security import by_address

LOADER = "distributed.client.security-loader"
OTHER_PROCESS = """
import sys, distributed
with distributed.Client(sys.argv[1], timeout=20) as client:
    print(client.scheduler_info()["type"], client.scheduler.address[:3])
"""


def start(**options):
    return make_cluster("local", poll_interval=0.5, dashboard_address="127.0.0.1:0", **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def identify(*address, **options):
    with Client(*address, set_as_default=False, timeout=20, **options) as client:
        return client.scheduler_info()["id"]


@pytest.fixture(autouse=True)
def _own_loader_is_forgotten():
    with dask.config.set({LOADER: dask.config.get(LOADER)}):
        yield
    by_address._displaced.clear()


def test_an_address_is_enough_here_in_another_process_and_in_a_task(tmp_path):
    def in_a_task(file):
        # As prefect-dask's get_dask_client() does, on a node that has no use of our loader.
        with dask.config.set({LOADER: None}):
            with Client(get_client().scheduler.address, set_as_default=False) as by_name:
                with Client(scheduler_file=file, set_as_default=False) as by_file:
                    return by_name.scheduler_info()["id"], by_file.scheduler_info()["id"]

    file = str(tmp_path / "scheduler.json")
    with start(n_workers=1, security=True, scheduler_options={"scheduler_file": file}) as cluster:
        address, identity = cluster.scheduler_address, cluster.scheduler.id
        assert identify(address) == identity  # As dask-labextension's cell does.
        assert identify(address.replace("127.0.0.1", "localhost")) == identity
        with dask.config.set(scheduler_address=address):
            assert identify() == identity
        argv = [sys.executable, "-c", OTHER_PROCESS, address]
        assert subprocess.check_output(argv, text=True) == "Scheduler tls\n"
        with Client(cluster) as client:
            assert client.submit(in_a_task, file).result() == (identity, identity)
        (sent,) = (cluster.jobs[0].log_path.parents[1] / "run/inputs").glob("dask.yaml")
        assert "jobqueue_core" not in sent.read_text() + cluster.job_script()


def test_whoever_cannot_read_the_keys_gets_none(tmp_path, monkeypatch):
    with start() as cluster:
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
        with pytest.raises(TypeError, match="ssl_context"):
            identify(cluster.scheduler_address)


def test_a_scheduler_file_is_enough_for_a_client_or_a_worker_of_any_process(tmp_path):
    files = [str(tmp_path / name) for name in "ab"]
    first, second = (start(scheduler_options={"scheduler_file": file}) for file in files)
    with first, second, contextlib.ExitStack() as workers:
        found = [identify(scheduler_file=file) for file in files]
        assert found == [first.scheduler.id, second.scheduler.id]
        for words in (["--scheduler-file", files[0]], [first.scheduler_address, "--no-nanny"]):
            argv = [sys.executable, "-m", "distributed.cli.dask_worker", "--nthreads=1", *words]
            worker = workers.enter_context(subprocess.Popen(argv, stderr=subprocess.DEVNULL))
            workers.callback(worker.terminate)
        code = (  # Dask's own entry points are then loaded before distributed is.
            "import sys, dask.sizeof, distributed as d; c = d.Client(scheduler_file=sys.argv[1]); "
            "c.wait_for_workers(2); print(c.submit(sum, c.scatter([1, 2])).result())"
        )
        assert subprocess.check_output([sys.executable, "-c", code, files[0]], text=True) == "3\n"


def test_certificates_in_the_config_without_an_authority_are_named():
    with dask.config.set({"distributed.comm.tls.scheduler.cert": "/no/such.pem"}):
        with pytest.warns(UserWarning, match="no distributed.comm.tls.ca-file"):
            cluster = start()
        with cluster:
            assert identify(cluster.scheduler_address) == cluster.scheduler.id


def test_addresses_that_were_written_for_tcp_mean_the_same_places():
    port, own = free_port(), f"tcp://127.0.0.1:{free_port()}"
    options = {"host": f"tcp://127.0.0.1:{port}", "contact_address": f"tcp://localhost:{port}"}
    flags = ["--listen-address", own, f"--contact-address={own}"]
    with start(n_workers=1, scheduler_options=options, worker_extra_args=flags) as cluster:
        with Client(cluster.scheduler_address) as client:
            called = client.submit(lambda: get_worker().scheduler.address).result()
        assert called == f"tls://localhost:{port}"
        assert list(cluster.scheduler_info["workers"]) == [own.replace("tcp", "tls")]
        for plain in (f"tcp://localhost:{port}", f"127.0.0.1:{port}"):
            with pytest.raises(
                JobqueueError, match=f"uses TLS. Write its address as tls://.*{port}"
            ):
                Client(plain)


def test_a_cluster_behind_a_forwarded_port_is_found_by_either_address():
    with start(contact_address="127.0.0.3:1") as cluster:
        assert identify(cluster.scheduler_address) == cluster.scheduler.id
        assert by_address.load_security({"address": "tls://127.0.0.9:1"}).tls_client_key


def test_a_protocol_without_tls_is_named_wherever_it_stands():
    flags = {"worker_extra_args": "--protocol tcp://"}
    with pytest.warns(UserWarning, match="'--protocol tcp://' in worker_extra_args has no TLS"):
        cluster = start(**flags)
    with cluster:
        assert cluster.scheduler_address.startswith("tcp://")
        assert identify(cluster.scheduler_address) == cluster.scheduler.id
    with pytest.raises(ConfigError, match="in worker_extra_args does not go with security=True"):
        start(security=True, **flags)
    with pytest.raises(ConfigError, match=r"host='ucx://.*' does not go with"):
        start(security=True, scheduler_options={"host": "ucx://127.0.0.1"})


def test_the_users_own_loader_goes_on_working(tmp_path, monkeypatch):
    (tmp_path / "own_loader.py").write_text("def load(info):\n    return info['address']\n")
    monkeypatch.syspath_prepend(tmp_path)
    dask.config.set({LOADER: "own_loader.load"})
    with start() as cluster:
        assert identify(cluster.scheduler_address) == cluster.scheduler.id
        assert "SECURITY_LOADER=own_loader.load\n" in cluster.job_script()
        for address in ("tls://127.0.0.1:1", "gateway://x", "inproc://1/2/3", "tcp://[", ""):
            assert by_address.load_security({"address": address}) == address


def test_a_sites_loader_is_not_hidden_by_our_file(tmp_path):
    (tmp_path / "site_loader.py").write_text("def load(info):\n    return 'of the site'\n")
    (tmp_path / "site.yaml").write_text(
        "distributed: {client: {security-loader: site_loader.load}}"
    )
    code = f"""
import dask.config, pkgutil
name = dask.config.get("{LOADER}")
print(name.partition(".")[0], pkgutil.resolve_name(name)({{"address": "tls://127.0.0.1:1"}}))
"""
    environment = os.environ | {"DASK_ROOT_CONFIG": str(tmp_path)}
    said = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment)
    assert said == b"jobqueue_core of the site\n"


def test_a_users_own_keys_are_found_by_address_too():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        with start(security=Security.temporary()) as cluster:
            assert identify(cluster.scheduler_address) == cluster.scheduler.id
