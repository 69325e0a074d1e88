import pytest

from jobqueue_core import make_cluster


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
