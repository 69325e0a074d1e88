"""TLS for one cluster. Keys reach the workers as private files, and in no other way."""

from __future__ import annotations

import datetime
import json
import os
import re
import shlex
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import dask.config
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed.security import Security

from jobqueue_core.errors import ConfigError
from jobqueue_core.host.folder import Folder, write_private
from jobqueue_core.options.schema import ClusterOptions
from jobqueue_core.options.settings import Settings

ENCRYPTED_PROTOCOLS = ("tls", "wss")

_ROLES = ("ca_file", "cert", "key")
_CERTIFICATES = {role: f"{role}.cert" for role in ("scheduler", "worker", "client")}
_IN_CONFIG = ("ca-file", *_CERTIFICATES.values())
_CLIENT_KEYS = "client.json"
# A node's clock may be behind, and a cluster may run for long.
_VALID_BEFORE, _VALID_AFTER = datetime.timedelta(days=1), datetime.timedelta(days=3650)


def choose_security(pools: Sequence[Settings]) -> tuple[Security, str]:
    """The credentials and the protocol."""
    options = pools[0].cluster
    given = options.security
    if given is None:
        given = options.scheduler_options.get("security")
    protocol, setting = _protocol_asked(options)
    plain = next(filter(None, map(_plain_worker_flag, pools)), None)
    if protocol and protocol not in ENCRYPTED_PROTOCOLS:
        plain = setting
    if plain and given is None:
        warnings.warn(
            f"{plain} has no TLS, so anyone who can reach this cluster can run code as you. "
            "Pass security=False to accept that.",
            stacklevel=2,
        )
        given = False
    if given is False:
        security = Security(require_encryption=False)
    elif given is None and _config_has_keys():
        security = Security(require_encryption=True)
    elif given is None or given is True:
        security = _made_for_this_cluster()
    elif isinstance(given, Security):
        security = given
    else:
        raise ConfigError(f"security={given!r} must be True, False or a distributed.Security.")
    authority = security.get_tls_config_for_role("client")["ca_file"]
    encrypted = given is not False and bool(security.require_encryption or authority)
    if (encrypted and plain) or (not encrypted and protocol in ENCRYPTED_PROTOCOLS):
        raise ConfigError(f"{plain if encrypted else setting} does not go with security={given!r}.")
    if encrypted and not authority:
        raise ConfigError("security= has no tls_ca_file, without which Dask cannot use TLS.")
    return security, protocol or ("tls" if encrypted else "tcp")


def _protocol_asked(options: ClusterOptions) -> tuple[str | None, str]:
    """The protocol, and the setting that asks for it. The tcp:// of an address asks for none."""
    if asked := options.protocol or options.scheduler_options.get("protocol"):
        return str(asked).removesuffix("://"), f"protocol={asked!r}"
    host = str(options.scheduler_options.get("host") or options.scheduler_host)
    scheme = host.partition("://")[0]
    return (None if scheme in (host, "tcp") else scheme), f"host={host!r}"


def _plain_worker_flag(settings: Settings) -> str | None:
    words = " ".join(settings.worker.worker_extra_args)
    flag = re.search(r"""(?<!\S)--protocol[\s=]+["']?(\w+)\S*""", words)
    if flag and flag[1] not in ENCRYPTED_PROTOCOLS:
        return f"{flag[0]!r} in worker_extra_args"
    return None


def _config_has_keys() -> bool:
    missing = [
        name for name in _IN_CONFIG if not dask.config.get(f"distributed.comm.tls.{name}", None)
    ]
    if missing and _CERTIFICATES["scheduler"] not in missing:
        warnings.warn(
            f"The Dask config has certificates, but no distributed.comm.tls.{missing[0]}. So this "
            "cluster has keys of its own instead.",
            stacklevel=3,
        )
    return not missing


def worker_key_files(security: Security, protocol: str, folder: Path) -> dict[str, str]:
    """By role, a shell word for each file of a worker's keys, which is written out if need be."""
    words = {}
    if protocol in ENCRYPTED_PROTOCOLS:
        credentials = security.get_tls_config_for_role("worker")
        for role in filter(credentials.get, _ROLES):
            if _is_in_memory(credentials[role]):
                write_private(folder / f"{role}.pem", credentials[role].encode())
                words[role] = f'"$jq_inputs/{role}.pem"'
            else:
                words[role] = shlex.quote(os.path.abspath(credentials[role]))
    return words


def store_client_keys(security: Security, protocol: str, folder: Folder) -> None:
    """Let this user's other processes connect. Call it after `worker_key_files`."""
    paths = {}
    if protocol in ENCRYPTED_PROTOCOLS:
        client, worker = map(security.get_tls_config_for_role, ("client", "worker"))
        for role in filter(client.get, _ROLES):
            path = client[role]
            if _is_in_memory(client[role]) and client[role] == worker[role]:
                path = folder.inputs / f"{role}.pem"
            elif _is_in_memory(client[role]):
                path = folder.run / f"client-{role}.pem"
                write_private(path, client[role].encode())
            keyword = "tls_ca_file" if role == "ca_file" else f"tls_client_{role}"
            paths[keyword] = os.path.abspath(path)
    write_private(folder.run / _CLIENT_KEYS, json.dumps(paths).encode())


def folder_of(pool_id: str, facts: Mapping[str, Any]) -> Folder:
    """Where this host has the keys of the pool whose ledger holds ``facts``."""
    options = facts["options"]
    shared = None if options.get("submit_host") else Path(options["shared_temp_directory"])
    return Folder.of(pool_id, shared)


def client_key_files(folder: Folder) -> dict[str, str]:
    """By the keywords of `Security`. Without TLS, there are none."""
    paths: dict[str, str] = json.loads((folder.run / _CLIENT_KEYS).read_bytes())
    return paths


def load_client_keys(folder: Folder) -> Security:
    paths = client_key_files(folder)
    return Security(require_encryption=bool(paths), **paths)


def _is_in_memory(credential: object) -> bool:
    """Dask holds either a file's path or its text."""
    return "\n" in str(credential)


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
        not_valid_before=now - _VALID_BEFORE,
        not_valid_after=now + _VALID_AFTER,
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
