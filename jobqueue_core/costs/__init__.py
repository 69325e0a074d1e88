"""What a cluster costs, and the limit on that.

The `Bill` of a live cluster takes the time that jobs have run from the fleets, and what was done in
it from a meter in the workers. From the first it keeps the budget, by giving each fleet an
allowance. From both it makes the `ClusterReport` with its advice, which is stored as it changes, so
that `find_report` has it after a close or a crash.
"""

from typing import TYPE_CHECKING

from jobqueue_core.costs.budget import SchedulerJob
from jobqueue_core.costs.grants import grant_in
from jobqueue_core.costs.history import Sample
from jobqueue_core.costs.report import ClusterReport, PoolReport, TaskReport
from jobqueue_core.costs.store import amend, find_report, report_as_json, report_from_json
from jobqueue_core.lazy import on_first_use

if TYPE_CHECKING:
    from jobqueue_core.costs.bill import Bill
else:
    __getattr__ = on_first_use(__name__, Bill="bill")

__all__ = [
    "Bill",
    "ClusterReport",
    "PoolReport",
    "Sample",
    "SchedulerJob",
    "TaskReport",
    "amend",
    "find_report",
    "grant_in",
    "report_as_json",
    "report_from_json",
]
