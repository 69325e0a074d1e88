"""For live stories that mostly wait, and so run at the same time."""

import contextlib
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from jobqueue_core.testing import wait_until

# All the stories start their jobs at once, on two cores.
LONG = 240


def stories_fixture(*, with_scheduler=False):
    """It runs every chosen ``story`` of its module, and maps each to its future."""

    @pytest.fixture(scope="module")
    def runs(request, tmp_path_factory):
        chosen = [
            i.callspec.params["story"] for i in request.session.items if i.module is request.module
        ]
        # All end here, before any test's own fixtures change the environment under them.
        with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(len(chosen)) as pool:
            patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
            first = [request.config.getoption("--scheduler")] * with_scheduler
            return {s: pool.submit(s, *first, tmp_path_factory.mktemp("story")) for s in chosen}

    return runs


@contextlib.contextmanager
def mounted(folder):
    """A folder, and a function that makes it hang."""
    (real := folder / "real").mkdir()
    (seen := folder / "seen").mkdir()
    with subprocess.Popen(["bindfs", "-f", real, seen]) as server:
        try:
            wait_until(seen.is_mount)
            yield seen, lambda: server.send_signal(signal.SIGSTOP)
        finally:
            server.send_signal(signal.SIGCONT)
            wait_until(lambda: not list(real.glob("*/run")), LONG)  # The watchdog's last work.
            subprocess.run(["umount", "--lazy", seen], check=True)
            server.terminate()
