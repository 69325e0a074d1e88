"""The decisions about one pool's jobs: what to submit, drain and cancel, and when to stop.

Nothing here does I/O or reads a clock. The rest of the core imports only the names below: it
tells a `Fleet` what happened, carries out the actions that it returns, and reads its snapshots.
Start with ``states.py``.
"""

from jobqueue_core.fleet.actions import (
    Accepted,
    Action,
    AskHistory,
    Cancel,
    Cause,
    Confirm,
    Dismiss,
    Drain,
    Evict,
    Forget,
    Poll,
    Rejected,
    Report,
    Request,
    Revoke,
    Search,
    Submit,
    ids_in,
    key_in,
    status_of,
)
from jobqueue_core.fleet.adapting import Estimate
from jobqueue_core.fleet.allowance import Allowance, Cutoff, Spending
from jobqueue_core.fleet.cancelling import UNCHECKED_CANCEL_ATTEMPTS
from jobqueue_core.fleet.clocks import clock_offset
from jobqueue_core.fleet.failures import STOPPED_UNTIL_SCALE, StopReason
from jobqueue_core.fleet.fleet import Fleet
from jobqueue_core.fleet.nodes import Nodes
from jobqueue_core.fleet.policy import MAX_JOBS, Policy
from jobqueue_core.fleet.scaling import Demand
from jobqueue_core.fleet.sharing import Member, SharedTarget
from jobqueue_core.fleet.snapshots import JobSnapshot, JobTime, Summary, WaitingJobs

__all__ = [
    "MAX_JOBS",
    "STOPPED_UNTIL_SCALE",
    "UNCHECKED_CANCEL_ATTEMPTS",
    "Accepted",
    "Action",
    "Allowance",
    "AskHistory",
    "Cancel",
    "Cause",
    "Confirm",
    "Cutoff",
    "Demand",
    "Dismiss",
    "Drain",
    "Estimate",
    "Evict",
    "Fleet",
    "Forget",
    "JobSnapshot",
    "JobTime",
    "Member",
    "Nodes",
    "Policy",
    "Poll",
    "Rejected",
    "Report",
    "Request",
    "Revoke",
    "Search",
    "SharedTarget",
    "Spending",
    "StopReason",
    "Submit",
    "Summary",
    "WaitingJobs",
    "clock_offset",
    "ids_in",
    "key_in",
    "status_of",
]
