import os

import pytest
import queues

from jobqueue_core import make_cluster
from jobqueue_core.testing import wait_until


def pytest_collection_modifyitems(config, items):
    """A test marked with schedulers runs only on the test bed of one of them."""
    chosen = config.getoption("--scheduler") if "TESTBED_DIR" in os.environ else None
    elsewhere = [
        item
        for item in items
        if any(chosen not in mark.args for mark in item.iter_markers("testbed"))
    ]
    config.hook.pytest_deselected(items=elsewhere)
    items[:] = [item for item in items if item not in elsewhere]


@pytest.fixture
def scheduler(request):
    return request.config.getoption("--scheduler") or "local"


@pytest.fixture
def start(scheduler):
    clusters = []

    def start(**options):
        clusters.append(make_cluster(scheduler, **{"poll_interval": 1} | options))
        return clusters[-1]

    yield start
    for cluster in clusters:
        cluster.close()
    wait_until(lambda: queues.count(scheduler) == 0)
