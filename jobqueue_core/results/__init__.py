"""Keeps results when their jobs leave or die. Files are the lasting copy, and workers are caches.

There is one store, a folder that workers write and read themselves. A result is *parked* in it
for one of two reasons: as insurance, because it would cost much to make again, or because its job
must leave and no other worker can take it. A shuffle that a leaving job would restart goes through
the same folder. What is lost all the same is reported once, with its cause.

A fleet decides when a job must go, and `Departures` carries that out. `Results` holds the parts
that all pools share. The modules in ``in_workers/`` are sent to the workers as text.
"""

from jobqueue_core.results.departures import Departures
from jobqueue_core.results.insurance import PUBLISHED, after_wanting
from jobqueue_core.results.lasting import Lasting, StoreKeys
from jobqueue_core.results.parking import after_scatter
from jobqueue_core.results.results import Results
from jobqueue_core.results.tokens import is_barrier, tokens_of

__all__ = [
    "PUBLISHED",
    "Departures",
    "Lasting",
    "Results",
    "StoreKeys",
    "after_scatter",
    "after_wanting",
    "is_barrier",
    "tokens_of",
]
