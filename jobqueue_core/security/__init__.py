"""Keeps a cluster closed to everybody but its user.

Each cluster has TLS keys of its own, unless the user gives others. They reach the jobs as private
files. The user's other processes find them through the ledgers, by the cluster's address. HTTP has
no keys, so a server on loopback asks whose connection it is, and refuses all but this user's.
"""

from jobqueue_core.security.by_address import (
    install_loader,
    keys_for,
    keys_for_worker,
    load_security,
)
from jobqueue_core.security.for_jobs import write_keys
from jobqueue_core.security.http_guard import refuse
from jobqueue_core.security.http_ports import guard_dashboard, guard_workers
from jobqueue_core.security.keys import (
    choose_security,
    client_key_files,
    folder_of,
    load_client_keys,
)
from jobqueue_core.security.peers import is_from_this_user
from jobqueue_core.security.tls import protect_connections, protect_this_process

__all__ = [
    "choose_security",
    "client_key_files",
    "folder_of",
    "guard_dashboard",
    "guard_workers",
    "install_loader",
    "is_from_this_user",
    "keys_for",
    "keys_for_worker",
    "load_client_keys",
    "load_security",
    "protect_connections",
    "protect_this_process",
    "refuse",
    "write_keys",
]
