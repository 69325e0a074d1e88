"""Keeps results when their jobs leave.

A fleet decides when a job must go, and `Departures` carries that out. The job's workers get no new
tasks, and finish those that run. Their results then move to other workers, or are *parked* in files
from which workers and clients read them later. What is lost all the same is reported once, with
its cause. `Results` holds the parts that all pools share.
"""

from jobqueue_core.results.departures import Departures
from jobqueue_core.results.results import Results

__all__ = ["Departures", "Results"]
