"""What is known of one scheduler_job, in a file that its owner and later monitors read."""

from __future__ import annotations

import logging
import math
import time
from typing import Any

from jobqueue_core.batch.configure import new_pool_id
from jobqueue_core.costs import PoolReport
from jobqueue_core.detached.files import ClusterFiles, Record
from jobqueue_core.detached.scheduler_job.clock import deadline_of
from jobqueue_core.detached.scheduler_job.walltimes import Walltimes

logger = logging.getLogger("jobqueue")


class JobRecord:
    """Of the present job, or of the next."""

    def __init__(self, files: ClusterFiles, record: Record, walltimes: Walltimes | None) -> None:
        """``walltimes`` are for a job that has no record yet."""
        self._files, self._record = files, record
        fresh = {"pool_id": new_pool_id(), "walltimes": (walltimes or Walltimes())._asdict()}
        self.known: dict[str, Any] = files.read(record) or fresh

    @property
    def walltimes(self) -> Walltimes:
        return Walltimes.of(self.known)

    @property
    def seconds_left(self) -> float:
        """Until its walltime, by our own clock."""
        known = self.known
        if "started_at" not in known:
            return math.inf
        walltime = deadline_of(known, 0) - known["started_at"]
        return float(known.get("heard_at", known["started_at"]) + walltime - time.time())

    def note(self, **facts: Any) -> None:
        if not facts.items() <= self.known.items():
            self.known |= facts
            try:
                self._files.write(self._record, self.known)
            except OSError as error:
                if "id" not in self.known:  # Nothing is submitted that is not written down.
                    raise
                logger.warning("Cannot write down the job's state: %s", error)

    def promote(self) -> None:
        """From the next job to the present one."""
        self._files.write(Record.JOB, self.known)
        self._files.remove(Record.NEXT)
        self._record = Record.JOB

    def cost(self, last_sign: float) -> PoolReport:
        """Once it has ended. ``last_sign`` of its owner serves if nothing tells when that was."""
        known = self.known
        if "started_at" not in known:
            return PoolReport(jobs_submitted=int("id" in known))
        heard_at = known.get("heard_at", known["started_at"])
        seconds = (
            known.get("seconds") or max(known.get("alive_at", 0), last_sign, heard_at) - heard_at
        )
        cores, gpus = known.get("asked", (1, 0))
        return PoolReport(
            jobs_submitted=1,
            jobs_started=1,
            core_hours=(known.get("cores") or cores) * seconds / 3600,
            gpu_hours=(known.get("gpus") or gpus) * seconds / 3600,
            queue_seconds=known.get("queue_seconds", 0),
            longest_queue_seconds=known.get("queue_seconds", 0),
        )
