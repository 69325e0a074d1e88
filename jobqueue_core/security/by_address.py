"""Gives a client that has only an address the keys of this user's cluster.

Dask asks one function for them, named in its config. ``jobqueue-core.yaml`` is installed where
Dask reads it, and names `load_security`. So that runs for every ``Client(address)`` of the
environment, and must leave all other addresses as they were.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import socket
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import dask.config
from distributed.security import Security

from jobqueue_core.errors import JobqueueError
from jobqueue_core.recovery.ledger import Ledger
from jobqueue_core.security.keys import (
    ENCRYPTED_PROTOCOLS,
    folder_of,
    load_client_keys,
)

_LOADER = "distributed.client.security-loader"
_OURS = "jobqueue_core.cluster.by_address.load_security"

_displaced: list[str] = []
"""The loader, if any, whose place ours has taken in this process."""
_tunnelled: dict[str, Security] = {}
"""By address, the keys of the clusters that this process reaches through ssh."""


def load_security(info: Mapping[str, Any]) -> Security | None:
    """The keys for ``info["address"]``. None leaves it to Dask's own settings."""
    address = str(info["address"])
    if address in _tunnelled:
        return _tunnelled[address]
    scheme, host, port = _split(address)
    same_port = [each for each in _encrypted_clusters() if each[1] == port]
    same_host = [ledger for named, _, ledger in same_port if _is_same_host(named, host)]
    for ledger in same_host:
        with contextlib.suppress(OSError, ValueError, LookupError):
            if scheme in ENCRYPTED_PROTOCOLS:
                return load_client_keys(folder_of(ledger.path.name, ledger.facts()))
            if ledger.owner() == "alive":  # Else the port may have passed to somebody else.
                raise JobqueueError(
                    f"The cluster at {address} uses TLS. Write its address as tls://{host}:{port}, "
                    "or make the cluster with security=False."
                )
    if other := other_loader():
        found: Security | None = pkgutil.resolve_name(other)(info)
        if found is not None:
            return found
    # A tunnel or an alias hides the host. With no other keys to try, a wrong guess loses nothing.
    if scheme in ENCRYPTED_PROTOCOLS and not users_authority():
        for _, _, ledger in same_port:
            with contextlib.suppress(OSError, ValueError, LookupError):
                return load_client_keys(folder_of(ledger.path.name, ledger.facts()))
    return None


def other_loader() -> str | None:
    """The loader that Dask would call if it were not for ours."""
    named = [*_loaders_in_files(), *_displaced, dask.config.get(_LOADER, None)]
    return next((name for name in reversed(named) if name and name != _OURS), None)


def users_authority() -> str | None:
    authority: str | None = dask.config.get("distributed.comm.tls.ca-file", None)
    return authority


def install_loader() -> None:
    """For this process, where the file may be unread, or be overruled by the user's own loader."""
    if (current := dask.config.get(_LOADER, None)) != _OURS:
        _displaced[:] = [current] if current else []
        dask.config.set({_LOADER: _OURS})


@contextlib.contextmanager
def keys_for(address: str, security: Security) -> Iterator[None]:
    """For the near end of a tunnel, of which no ledger knows."""
    install_loader()
    _tunnelled[address] = security
    try:
        yield
    finally:
        del _tunnelled[address]


def keys_for_worker(address: str) -> Security | None:
    """For one that the user starts by hand. It has the keys of a client."""
    if security := load_security({"address": address}):
        keys = security.get_tls_config_for_role("client")
        own = {
            f"tls_{role}_{part}": keys[part]
            for role in ("client", "worker")
            for part in ("cert", "key")
        }
        return Security(require_encryption=True, tls_ca_file=keys["ca_file"], **own)
    return None


def _encrypted_clusters() -> Iterator[tuple[str, int | None, Ledger]]:
    """Each host and port at which one is reached, newest first."""
    try:
        ledgers = Ledger.all()
    except (OSError, RuntimeError):  # A client of any other cluster works without a usable home.
        return
    for ledger in reversed(ledgers):
        with contextlib.suppress(JobqueueError):
            facts = ledger.facts()
            for address in (facts["address"], str(facts.get("listening", ""))):
                scheme, host, port = _split(address)
                if scheme in ENCRYPTED_PROTOCOLS and ledger.owner() != "dead":
                    yield host, port, ledger


def _split(address: str) -> tuple[str, str, int | None]:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        return parts.scheme, parts.hostname or "", parts.port
    except ValueError:
        return "", "", None


def _is_same_host(one: str, other: str) -> bool:
    try:
        return one == other or socket.gethostbyname(one) == socket.gethostbyname(other)
    except (OSError, UnicodeError):
        return False


@functools.cache
def _loaders_in_files() -> list[str | None]:
    """Dask reads a site's /etc/dask before our file, which would then hide the site's loader."""
    configs = dask.config.collect_yaml(dask.config.paths)
    return [dask.config.get(_LOADER, None, config=config) for config in configs]
