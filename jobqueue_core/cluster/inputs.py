"""Writes the files that a pool's workers read: keys, Dask settings and two small programs."""

from __future__ import annotations

import shlex
from pathlib import Path

from distributed.security import Security

from jobqueue_core import on_nodes
from jobqueue_core.batch.template import JobTemplate
from jobqueue_core.host.folder import PRELOAD, WORKER_LAUNCHER, write_private
from jobqueue_core.jobscript.script import Contact
from jobqueue_core.jobscript.worker_config import worker_environment
from jobqueue_core.security.by_address import other_loader, users_authority
from jobqueue_core.security.keys import store_client_keys, worker_key_files

_PROGRAMS = {
    name: Path(on_nodes.__file__).with_name(source).read_bytes()
    for name, source in ((PRELOAD, "nanny_preload.py"), (WORKER_LAUNCHER, "worker_launcher.py"))
}
_FLAGS = {"ca_file": "--tls-ca-file", "cert": "--tls-cert", "key": "--tls-key"}
_CLIENT_SETTINGS = {"ca_file": "CA_FILE", "cert": "CLIENT__CERT", "key": "CLIENT__KEY"}


def write_inputs(template: JobTemplate, address: str, security: Security) -> Contact:
    folder, protocol = template.folder.local, address.partition("://")[0]
    for name, text in _PROGRAMS.items():
        write_private(folder.inputs / name, text)
    keys = worker_key_files(security, protocol, folder.inputs)
    store_client_keys(security, protocol, folder)
    arguments = [f"--protocol {shlex.quote(protocol)}"]
    arguments += [f"{_FLAGS[role]} {word}" for role, word in keys.items()]
    variables = worker_environment(template.settings.worker, folder.inputs)
    environment = {name: shlex.quote(value) for name, value in variables.items()}
    return Contact(address, arguments, environment | _for_clients_in_tasks(keys, security))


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
