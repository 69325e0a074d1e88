"""Gives keys to the clients and workers for which Dask asks no ``security-loader``.

Those are a client with a scheduler file, and every worker. Dask has no hook for them, so they are
wrapped. The wrappers act only where Dask is about to fail for want of keys: on a ``tls://`` address
with none. They are put in place from the one entry point that every import of Dask loads, which is
``dask.sizeof``. So this module imports next to nothing.
"""

# Dask's helpers have no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from typing import Any

# `import distributed` ends with this module, so all the others are whole by then.
_LAST = "distributed.worker_client"
_ENCRYPTED = ("tls://", "wss://")


class _AfterDistributed:
    """Finds no module itself. It only follows the import of one."""

    def find_spec(self, name: str, *where: object) -> Any:
        if name != _LAST:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_wrap(module: object) -> None:
                run(module)
                _wrap()

            spec.loader.exec_module = run_and_wrap
        return spec


def register(sizeof: object) -> None:
    if _LAST in sys.modules:
        _wrap()
    else:
        sys.meta_path.insert(0, _AfterDistributed())


@functools.cache
def _wrap() -> None:
    with contextlib.suppress(KeyError, AttributeError):  # Another Dask then does without.
        client = sys.modules["distributed.client"].Client
        client._ensure_connected = _for_client(client._ensure_connected)
        for server in (
            sys.modules["distributed.worker"].Worker,
            sys.modules["distributed.nanny"].Nanny,
        ):
            server.__init__ = _for_worker(server.__init__)


def _for_client(connect: Any) -> Any:
    @functools.wraps(connect)
    async def with_keys(client: Any, *args: Any, **kwargs: Any) -> Any:
        address = str(getattr(client.scheduler, "address", ""))
        if address.startswith(_ENCRYPTED) and not client.connection_args.get("ssl_context"):
            from jobqueue_core.security import load_security

            if security := load_security({"address": address}):
                client.security = security
                client.connection_args.update(security.get_connection_args("client"))
        return await connect(client, *args, **kwargs)

    return with_keys


def _for_worker(make: Any) -> Any:
    @functools.wraps(make)
    def with_keys(server: Any, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("security") and (address := _address_in(args, kwargs)):
            from jobqueue_core.security import keys_for_worker

            kwargs["security"] = keys_for_worker(address)
        make(server, *args, **kwargs)

    return with_keys


def _address_in(args: Any, kwargs: dict[str, Any]) -> str:
    """Empty unless it needs keys that the Dask config does not have."""
    import dask.config
    from dask.utils import parse_timedelta
    from distributed.utils import json_load_robust

    if dask.config.get("distributed.comm.tls.worker.cert", None):
        return ""
    if file := kwargs.get("scheduler_file"):
        address = json_load_robust(file, timeout=parse_timedelta(kwargs.get("death_timeout")))[
            "address"
        ]
    else:
        address = args[0] if args else kwargs.get("scheduler_ip")
    address = str(address or dask.config.get("scheduler-address", ""))
    return address if address.startswith(_ENCRYPTED) else ""
