"""TLS for one cluster. Keys reach the workers as private files, and in no other way."""

from __future__ import annotations

import datetime
import json
import logging
import os
import pickle
import shlex
import ssl
import warnings
from pathlib import Path
from typing import Any

import dask.config
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed import NannyPlugin, Scheduler, WorkerPlugin
from distributed.security import Security
from tornado.iostream import StreamClosedError

from jobqueue_core.batch.folder import Folder, write_private
from jobqueue_core.cluster import tls_errors
from jobqueue_core.errors import ConfigError
from jobqueue_core.options.schema import ClusterOptions

_FLAGS = {"ca_file": "--tls-ca-file", "cert": "--tls-cert", "key": "--tls-key"}
_CLIENT_KEYS = "client.json"
_ENCRYPTED = ("tls", "wss")
_HANG_UPS = (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError, StreamClosedError)


def choose_security(options: ClusterOptions) -> tuple[Security, str]:
    """The credentials and the protocol."""
    given = options.security
    if given is None:
        given = options.scheduler_options.get("security")
    asked = options.protocol or options.scheduler_options.get("protocol")
    protocol = str(asked).removesuffix("://") if asked else None
    if given is None and protocol and protocol not in _ENCRYPTED:
        warnings.warn(
            f"protocol={asked!r} has no TLS, so anyone who can reach this cluster can run code "
            "as you. Pass security=False to accept that.",
            stacklevel=2,
        )
        given = False
    if given is False:
        security = Security(require_encryption=False)
    elif given is None and dask.config.get("distributed.comm.tls.scheduler.cert", None):
        security = Security(require_encryption=True)
    elif given is None or given is True:
        security = _made_for_this_cluster()
    elif isinstance(given, Security):
        security = given
    else:
        raise ConfigError(f"security={given!r} must be True, False or a distributed.Security.")
    authority = security.get_tls_config_for_role("client")["ca_file"]
    encrypted = given is not False and bool(security.require_encryption or authority)
    if protocol and (protocol in _ENCRYPTED) != encrypted:
        raise ConfigError(f"protocol={asked!r} does not go with security={given!r}.")
    return security, protocol or ("tls" if encrypted else "tcp")


async def shield_connections(scheduler: Scheduler) -> None:
    """Apply `tls_errors` here, and in each worker and nanny as it joins."""
    if scheduler.address.partition("://")[0] in _ENCRYPTED:
        tls_errors.clear_them_on_close()
        logging.getLogger("distributed.comm.tcp").addFilter(_is_not_a_hang_up)
        for plugin, register in (
            (WorkerPlugin(), scheduler.register_worker_plugin),
            (NannyPlugin(), scheduler.register_nanny_plugin),
        ):
            vars(plugin)["source"] = _RunsOnArrival()
            await register(None, pickle.dumps(plugin), "jobqueue-tls", idempotent=True)


def _is_not_a_hang_up(record: logging.LogRecord) -> bool:
    """A worker that ends may be halfway through a new connection, which is no fault of TLS."""
    return "TLS handshake failed" not in str(record.msg) or not any(
        isinstance(cause, _HANG_UPS) for cause in record.args or ()
    )


class _RunsOnArrival:
    """As text, since a node may lack jobqueue, or have a Python that cannot read our bytecode."""

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (Path(tls_errors.__file__).read_text(), {"__name__": "__main__"})


def worker_arguments(security: Security, protocol: str, folder: Path) -> list[str]:
    """The shell words that point a worker at its keys, which are first written out if need be."""
    arguments = ["--protocol", shlex.quote(protocol)]
    if protocol in _ENCRYPTED:
        credentials = security.get_tls_config_for_role("worker")
        for role, flag in _FLAGS.items():
            value = credentials[role]
            if value and "\n" in str(value):
                write_private(folder / f"{role}.pem", value.encode())
                arguments += [flag, f'"$jq_inputs/{role}.pem"']
            elif value:
                arguments += [flag, shlex.quote(os.path.abspath(value))]
    return arguments


def store_client_keys(security: Security, protocol: str, folder: Folder) -> None:
    """Let this user's other processes connect. Call it after `worker_arguments`."""
    paths = {}
    if protocol in _ENCRYPTED:
        client, worker = map(security.get_tls_config_for_role, ("client", "worker"))
        for role in filter(client.get, _FLAGS):
            path = client[role]
            if "\n" in str(path) and path == worker[role]:
                path = folder.inputs / f"{role}.pem"
            elif "\n" in str(path):
                write_private(path := folder.run / f"client-{role}.pem", client[role].encode())
            paths["tls_ca_file" if role == "ca_file" else f"tls_client_{role}"] = os.path.abspath(
                path
            )
    write_private(folder.run / _CLIENT_KEYS, json.dumps(paths).encode())


def load_client_keys(folder: Folder) -> Security:
    paths = json.loads((folder.run / _CLIENT_KEYS).read_bytes())
    if paths:
        tls_errors.clear_them_on_close()
    return Security(require_encryption=bool(paths), **paths)


def _made_for_this_cluster() -> Security:
    # Not Security.temporary(), whose certificate a node with a slow clock finds not yet valid.
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "jobqueue")])
    now = datetime.datetime.now(datetime.timezone.utc)
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),
        not_valid_after=now + datetime.timedelta(days=3650),
    )
    pem = serialization.Encoding.PEM
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem).decode()
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    roles = ("client", "scheduler", "worker")
    return Security(
        require_encryption=True,
        tls_ca_file=certificate,
        **{f"tls_{role}_cert": certificate for role in roles},
        **{f"tls_{role}_key": secret.decode() for role in roles},
    )
