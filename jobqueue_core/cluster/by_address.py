"""Users' Dask config files name ``load_security`` by this module, so it must never move."""

from jobqueue_core.security.by_address import load_security

__all__ = ["load_security"]
