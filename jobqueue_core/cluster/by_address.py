"""Users' Dask config files name ``load_security`` by this module, so it must never move."""

from jobqueue_core.security import load_security

__all__ = ["load_security"]
