import os

import pytest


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
