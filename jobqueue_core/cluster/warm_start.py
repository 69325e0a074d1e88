"""A nanny preload. It is copied to the job's folder, and runs where only Dask may be installed.

Dask's fork server imports its big libraries once for all workers. This adds what each worker
would still import by itself.
"""

from distributed.utils import get_mp_context
from distributed.versions import optional_packages, required_packages

_ALSO = [
    "distributed._signals",
    "distributed.cli.utils",
    "distributed.http.prometheus",
    "email.policy",
    "importlib_metadata._adapters",
    "multiprocessing.popen_forkserver",
    "multiprocessing.synchronize",
    "numpy.random",  # Each worker seeds it afresh.
    "tornado.platform.asyncio",
]

if (_context := get_mp_context()).get_start_method() == "forkserver":
    _context.set_forkserver_preload(["distributed", *required_packages, *optional_packages, *_ALSO])
