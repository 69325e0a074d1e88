"""The process that a detached cluster runs in. Being ours, it may handle signals and end itself."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from jobqueue_core import logs
from jobqueue_core.batch.client import BatchClient
from jobqueue_core.batch.configure import configure
from jobqueue_core.batch.user_options import UserOptions
from jobqueue_core.costs import SchedulerJob, grant_in
from jobqueue_core.detached import order
from jobqueue_core.detached.files import ClusterFiles, Record
from jobqueue_core.detached.service import Service
from jobqueue_core.errors import ConfigError, JobqueueError, SubmitError
from jobqueue_core.fleet import Rejected
from jobqueue_core.host.ssh import Ssh
from jobqueue_core.options.sources import Config
from jobqueue_core.security import client_key_files

logger = logging.getLogger("jobqueue")

# Seconds between two looks at the signals, the files and the clocks.
_TICK = 0.25
# Before the end of its job, the cluster warns and then closes. Each comes by this fraction of the
# walltime, or by these seconds if that is less. A close with the default limits takes a minute.
_WARNING_FRACTION, _EARLIEST_WARNING = 1 / 3, 3600
_CLOSE_FRACTION, _EARLIEST_CLOSE = 1 / 6, 60
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class _ToHandles(logging.Handler):
    """Passes on what Dask logs here, which the user would see if the cluster were not detached."""

    def __init__(self, service: Service, level: int) -> None:
        super().__init__(level)
        self._service = service

    def emit(self, record: logging.LogRecord) -> None:
        self._service.tell(record.levelno, f"{record.name}: {self.format(record)}")


class Owner:
    """Starts the cluster of an order, and closes it when it should end."""

    def __init__(self, files: ClusterFiles, cluster_class: Callable[..., Any]) -> None:
        self._files, self._cluster_class = files, cluster_class
        self._began = time.time()
        self._granted = grant_in(os.environ.pop("JOBQUEUE_GRANTED", ""))
        self._job: dict[str, Any] | None = None
        """The latest that could be read of the `Record.JOB`."""
        self._used_at, self._arrivals = time.monotonic(), 0
        self._signal: signal.Signals | None = None
        self._may_not_submit = False
        for number in _SIGNALS:
            signal.signal(number, self._hear)

    def run(self) -> None:
        files = self._files
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default", FutureWarning)
            self._cluster = cluster = self._make_cluster()
        with cluster:
            self._service = Service.of(cluster)
            self._served = served = self._service.served
            served.operations["add_import_path"] = _add_import_path
            level = max(logging.WARNING, logs.level_number(served.options.silence_logs))
            logging.getLogger("distributed").addHandler(_ToHandles(self._service, level))
            self._service.keeps_unheard = True
            if self._job:
                self._watch_budget(self._job)
            files.write(
                Record.CONTACT,
                {
                    "address": cluster.scheduler_address,
                    "host": socket.gethostname(),
                    "keys": client_key_files(served.folder()),
                    "report": cluster.report().id,
                    "warnings": [str(warning.message) for warning in caught],
                },
            )
            while (reason := self._reason_to_end()) is None:
                time.sleep(_TICK)
            if reason:
                served.log.warn(f"The cluster is ending. {reason}")
            files.record_ending(reason)

    def _make_cluster(self) -> Any:
        files = self._files
        packed, job = files.read(Record.ORDER), files.read(Record.JOB)
        self._job = job
        if packed is None or files.has(Record.OWNER):  # The second run of a job that was requeued.
            raise JobqueueError(f"{files.path} holds no cluster to start.")
        files.write(Record.OWNER, {"host": socket.gethostname(), "pid": os.getpid()})
        if job is None:  # Else a monitor that takes over needs it.
            files.remove(Record.ORDER)
        tempfile.gettempdir()  # Python then keeps to this job's own, whatever becomes of $TMPDIR.
        scheduler, keywords = order.unpack(packed)
        os.environ["XDG_STATE_HOME"] = str(files.path.parents[2])
        own = UserOptions(scheduler, keywords, Config()).scheduler_job_layer()
        keywords |= {"name": files.name, "detach": False, "scheduler_job": None}
        if own is not None:
            host = own["submit_host"].value if "submit_host" in own else None
            keywords["submit_host"] = _way_to_submit(scheduler, keywords, host, job or {})
            self._may_not_submit = not keywords["submit_host"]
        return self._cluster_class(scheduler, **keywords)

    def _hear(self, number: int, frame: object) -> None:
        self._signal = signal.Signals(number)

    def _reason_to_end(self) -> str | None:
        """None while it should go on, and empty if the user has ended it."""
        if self._cluster.status.name != "running":
            return ""
        with contextlib.suppress(OSError):  # They are asked for again.
            # An ending is there if the monitor has given the job up.
            if self._files.has(Record.STOP) or self._files.has(Record.ENDING):
                return ""
            self._job = self._files.read(Record.JOB) or self._job
        job = self._job
        if self._signal and job:
            return f"Its scheduler_job, {job.get('id')}, was cancelled or ended by the site."
        if self._signal:
            return f"Its process was sent {self._signal.name}."
        if job:
            self._explain_refusals()
        return (job and (self._watch_budget(job) or self._watch_walltime(job))) or self._watch_use()

    def _watch_budget(self, job: dict[str, Any]) -> str | None:
        cores, gpus = map(max, self._granted, job.get("asked", (1, 0)))
        own = SchedulerJob(
            started_at=job.get("held_from") or job.get("started_at", self._began),
            cores=job.get("cores") or cores,
            gpus=job.get("gpus") or gpus,
            queue_seconds=job.get("queue_seconds", 0),
        )
        self._served.bill.count_scheduler_job(own)
        if self._served.bill.ends_scheduler_job():
            return f"Its scheduler_job, {job.get('id')}, has spent the rest of max_core_hours."
        return None

    def _watch_walltime(self, job: dict[str, Any]) -> str | None:
        started_at = job.get("started_at", self._began)
        deadline = job.get("deadline") or started_at + (job.get("walltime") or math.inf)
        walltime, left = deadline - started_at, deadline - time.time()
        margin = min(_CLOSE_FRACTION * walltime, _EARLIEST_CLOSE)
        if left <= margin:
            return f"Its scheduler_job, {job.get('id')}, reached its walltime."
        if left > min(_WARNING_FRACTION * walltime, _EARLIEST_WARNING):
            self._service.notice = None  # The site may have given it more time.
        elif not self._service.notice:
            self._announce(
                f"The cluster {self._files.name!r} will end in {_rounded(left - margin)}, at "
                f"{time.strftime('%H:%M:%S %Z', time.localtime(deadline - margin))}, since its "
                "scheduler_job then reaches its walltime. Save the results that you need."
            )
        return None

    def _announce(self, message: str) -> None:
        """Warn every client too, and each handle that attaches later."""
        logs.tell_user(logging.WARNING, message)
        self._service.notice = self._service.tell(logging.WARNING, message)
        # A client passes what it gets on this topic to warnings.warn.
        self._cluster.loop.add_callback(self._cluster.scheduler.log_event, "warn", message)

    def _watch_use(self) -> str | None:
        is_in_use, arrivals = self._cluster.sync(self._use)
        if is_in_use or arrivals != self._arrivals:
            self._used_at, self._arrivals = time.monotonic(), arrivals
        limit = self._served.options.idle_limit
        unused = time.monotonic() - max(self._used_at, self._service.last_call)
        if unused < limit.total_seconds():
            return None
        return f"It had no client and no task for {limit} (idle_limit)."

    async def _use(self) -> tuple[bool, int]:
        workload = self._served.workload
        is_in_use = workload.has_clients or workload.busy() or self._served.somebody_waits()
        # Published results are parked, and outside a scheduler_job they cost nothing.
        return is_in_use or (workload.has_tasks and not self._job), workload.arrivals

    def _explain_refusals(self) -> None:
        """Some sites answer a node's questions, and refuse only its submissions."""
        reasons = filter(None, (fleet.summary().stop_reason for fleet in self._served.fleets))
        if self._may_not_submit and any(reason.error is SubmitError for reason in reasons):
            self._may_not_submit = False
            if not self._cluster.jobs:
                self._served.log.warn(f"It was {socket.gethostname()} that was refused. {_ADVICE}")


_ADVICE = (
    "If compute nodes may not submit jobs, name a login node that they can reach with ssh, as in "
    'scheduler_job={"submit_host": "login1"}.'
)


def _way_to_submit(
    scheduler: str, keywords: dict[str, Any], host: str | None, job: dict[str, Any]
) -> str:
    """The ``submit_host`` to use from this node, or nothing. It may be a laptop's alias."""
    problems = []
    if host:
        answer = Ssh(host).shell("true")
        if not answer.returncode:
            return host
        problems.append(answer.message)
    template = configure(scheduler, keywords | {"submit_host": ""})
    program = template.first_command(template.job()).argv[0]
    if not shutil.which(program):
        problems.append(f"{program} is not on its PATH.")
    elif template.policy.can_poll and "id" in job:
        status = BatchClient(template).poll([job["id"]])
        if not isinstance(status, Rejected):
            return ""
        problems.append(status.message)
    else:
        return ""
    node = f"The scheduler_job's node, {socket.gethostname()}, cannot submit jobs."
    raise ConfigError("\n".join([node, *problems, _ADVICE]))


def _add_import_path(python: str, entries: list[str]) -> None:
    """Of a process that attaches. The workers then get them from here."""
    if python == sys.executable:
        sys.path[:0] = [entry for entry in entries if entry not in sys.path]


def _rounded(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))


def run_owner(folder: str, cluster_class: Callable[..., Any]) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logger.setLevel(logging.INFO)
    files = ClusterFiles(Path(folder))
    try:
        Owner(files, cluster_class).run()
    except JobqueueError as error:
        logger.error("%s", error)
        files.record_ending(str(error), type(error))
        sys.exit(1)
    except Exception as error:
        files.record_ending(f"The cluster's process failed: {error!r}")
        raise
