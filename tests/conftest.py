import pytest

from jobqueue_core import make_cluster
from jobqueue_core.detached.files import ClusterFiles
from jobqueue_core.detached.on_this_host import OnThisHost
from jobqueue_core.testing import wait_until


@pytest.fixture
def start():
    clusters = []

    def start(scheduler="local", **options):
        defaults = {
            "poll_interval": 0.5,
            "dashboard_address": "127.0.0.1:0",
            "scheduler_host": "127.0.0.1",
        }
        clusters.append(make_cluster(scheduler, **defaults | options))
        return clusters[-1]

    yield start
    for cluster in clusters:
        cluster.close()


@pytest.fixture
def stop_campaigns(state_home):
    yield
    for files in ClusterFiles.all():
        OnThisHost(files.name).stop()
    wait_until(lambda: not list(state_home.glob("parked/*")))
