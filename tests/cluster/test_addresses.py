"""Where the Dask scheduler listens, and what the workers call."""

import socket

import pytest
from distributed import Client

from jobqueue_core import ConfigError
from jobqueue_core.cluster import network


@pytest.mark.parametrize(
    ("route", "named", "expected"),
    [
        ("ib0 00000000", "10.0.0.1", "10.1.0.1"),
        ("", "10.1.0.1", "10.1.0.1"),
        ("", "127.0.1.1", "10.0.0.1"),
    ],
)
def test_the_default_address_needs_no_route_to_the_internet(monkeypatch, route, named, expected):
    addresses = {"lo": "127.0.0.1", "eth0": "10.0.0.1", "ib0": "10.1.0.1"}
    monkeypatch.setattr(network, "addresses", lambda: addresses)
    monkeypatch.setattr(network.Path, "read_text", lambda _: f"Iface Destination\n{route}")
    monkeypatch.setattr(socket, "gethostbyname", lambda _: named)
    assert network.default_address() == expected


@pytest.mark.parametrize(
    "own", [{"scheduler_interface": "lo"}, {"scheduler_options": {"interface": "lo"}}]
)
def test_the_nodes_may_have_an_interface_that_this_host_lacks(start, own):
    cluster = start("slurm", interface="ib0", scheduler_host=None, **own)
    assert cluster.scheduler_address.startswith("tls://127.0.0.1:")
    assert "--interface ib0" in cluster.job_script()


def test_port_ranges_and_an_advertised_address(start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        low = taken.getsockname()[1]
        with pytest.raises(ConfigError, match="is free"):
            start(scheduler_port=low)
        ports = f"{low}:{low + 50}"
        cluster = start(
            scheduler_port=ports, worker_port=ports, contact_address="localhost", n_workers=1
        )
        with Client(cluster) as client:
            client.wait_for_workers(1)
            ((address, called),) = client.run(
                lambda dask_worker: dask_worker.scheduler.address
            ).items()
    assert called == f"tls://localhost:{cluster.scheduler.port}"
    assert low < cluster.scheduler.port < int(address.rpartition(":")[2]) <= low + 50
