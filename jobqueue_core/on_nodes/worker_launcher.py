"""Runs ``-m distributed.cli.dask_worker ...`` as Python would, but imports Dask once for the job.

Python starts its fork server and its resource tracker as new interpreters, and the fork server
then imports everything again. Here they are forked instead: after the imports, and before there is
any thread, event loop or socket. So the workers start from as clean a process as they otherwise do.

This file is copied to the job's folder, and runs where only Dask may be installed.
"""

import contextlib
import copy
import functools
import gc
import importlib
import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

# Each worker would import these by itself.
_ALSO = (
    "distributed._signals",
    "distributed.http.health",
    "distributed.http.prometheus",
    "distributed.http.statics",
    "distributed.http.worker.prometheus",
    "email.policy",
    "importlib_metadata._adapters",
    "multiprocessing.popen_forkserver",
    "multiprocessing.synchronize",
    "numpy.random",  # Each worker seeds it afresh.
    "tornado.platform.asyncio",
)
# Longer, and the fork server's socket does not fit there. short_socket.py then finds it a place.
_LONGEST_TMPDIR = 70


def main() -> None:
    _, _, name, *arguments = sys.argv
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        sys.path[0] = os.getcwd()
    gc.disable()  # Imports make little garbage, and each collection would visit all they made.
    with _yaml_in_c():
        command: Any = importlib.import_module(name)
    sys.modules["__main__"], sys.argv = command, [command.__file__, *arguments]
    # It only saves time, so a Python or a Dask that lacks one of these names does without.
    with contextlib.suppress(ImportError, AttributeError):
        _start_fork_server()
    gc.enable()
    command.main()


@contextlib.contextmanager
def _yaml_in_c() -> Iterator[None]:
    """To parse its defaults in Python would be a sixth of Dask's import."""
    yaml: Any = importlib.import_module("yaml")
    usual, loader = yaml.safe_load, getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    yaml.safe_load = functools.partial(yaml.load, Loader=loader)
    try:
        yield
    finally:
        yaml.safe_load = usual


def _start_fork_server() -> None:
    from multiprocessing import forkserver, resource_tracker, util

    from distributed.utils import get_mp_context

    has_room = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TMPDIR
    if not has_room or get_mp_context().get_start_method() != "forkserver":
        return
    for module in _ALSO:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    for prepare in (_read_versions, _read_certificates, _read_config_files):
        # These use private names, which are something else in other versions.
        with contextlib.suppress(Exception):
            prepare()
    if threading.active_count() > 1:  # A site's own start-up code may have begun one.
        return
    # Or the workers' collections would write to, and so copy, each page that they share.
    gc.freeze()
    spawn, inherited = util.spawnv_passfds, _open_files()
    modules: Any = forkserver, resource_tracker
    servers = modules[0]._forkserver, modules[1]._resource_tracker

    def fork(path: Any, args: Sequence[Any], passfds: Sequence[int]) -> int:
        code = args[list(args).index("-c") + 1]
        if pid := os.fork():
            return pid
        try:
            util.spawnv_passfds = spawn
            gc.enable()
            for server in servers:  # Their locks are held just now.
                server.__init__()
            for descriptor in _open_files() - inherited - set(passfds):
                os.close(descriptor)
            exec(code, {})
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)

    util.spawnv_passfds = fork
    try:
        forkserver.ensure_running()
    finally:
        util.spawnv_passfds = spawn


def _read_versions() -> None:
    from distributed.versions import get_versions

    get_versions()


def _read_certificates() -> None:
    """Tornado 6.6 loads all of the system's at each process's first TLS connection, in vain."""
    from tornado import netutil

    if sys.platform == "linux":  # Elsewhere, that may start threads.
        netutil._client_ssl_defaults()


def _read_config_files() -> None:
    """Each worker would parse them again."""
    import dask.config

    load = dask.config._load_config_file
    parsed = functools.cache(lambda path, changed_at: load(path))

    def load_once(path: str) -> Any:
        try:
            return copy.deepcopy(parsed(path, os.stat(path).st_ctime_ns))
        except OSError:
            return load(path)

    dask.config._load_config_file = load_once
    with _yaml_in_c():
        dask.config.collect()


def _open_files() -> set[int]:
    listed = map(int, os.listdir("/dev/fd"))
    # The listing's own descriptor is closed by now.
    return {descriptor for descriptor in listed if os.path.exists(f"/dev/fd/{descriptor}")}


if __name__ == "__main__":
    main()
