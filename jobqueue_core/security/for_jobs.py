"""Gives a pool's jobs their keys: the files, and the words of the script that name them."""

from __future__ import annotations

import shlex

from distributed.security import Security

from jobqueue_core.host.folder import Folder
from jobqueue_core.jobscript.script import Contact
from jobqueue_core.security.by_address import other_loader, users_authority
from jobqueue_core.security.http_ports import WITHOUT_ROUTES
from jobqueue_core.security.keys import store_client_keys, worker_key_files

_FLAGS = {"ca_file": "--tls-ca-file", "cert": "--tls-cert", "key": "--tls-key"}
_CLIENT_SETTINGS = {"ca_file": "CA_FILE", "cert": "CLIENT__CERT", "key": "CLIENT__KEY"}


def write_keys(folder: Folder, address: str, security: Security) -> Contact:
    protocol = address.partition("://")[0]
    keys = worker_key_files(security, protocol, folder.inputs)
    store_client_keys(security, protocol, folder)
    arguments = [f"--protocol {shlex.quote(protocol)}"]
    arguments += [f"{_FLAGS[role]} {word}" for role, word in keys.items()]
    return Contact(address, arguments, _for_clients_in_tasks(keys, security) | WITHOUT_ROUTES)


def _for_clients_in_tasks(keys: dict[str, str], security: Security) -> dict[str, str]:
    """A node may lack jobqueue and the ledgers, so these get the keys from Dask's own settings."""
    variables = {}
    authority = security.get_tls_config_for_role("worker")["ca_file"]
    if users_authority() in (None, authority):  # Else the user has those settings for other uses.
        for role, word in keys.items():
            variables[f"DASK_DISTRIBUTED__COMM__TLS__{_CLIENT_SETTINGS[role]}"] = word
    if loader := other_loader():
        variables["DASK_DISTRIBUTED__CLIENT__SECURITY_LOADER"] = shlex.quote(loader)
    return variables
