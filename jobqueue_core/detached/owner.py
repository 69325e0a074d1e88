"""The process that a detached cluster runs in. Being ours, it may handle signals and end itself."""

from __future__ import annotations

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
from datetime import timedelta
from pathlib import Path
from typing import Any

from jobqueue_core import logs
from jobqueue_core.batch.client import BatchClient
from jobqueue_core.batch.configure import configure
from jobqueue_core.batch.user_options import UserOptions
from jobqueue_core.cluster.cluster import JobqueueCluster
from jobqueue_core.detached import order
from jobqueue_core.detached.files import ClusterFiles, Record
from jobqueue_core.errors import ConfigError, JobqueueError, SubmitError
from jobqueue_core.fleet import Rejected
from jobqueue_core.host.ssh import Ssh
from jobqueue_core.options.sources import Config
from jobqueue_core.security.keys import client_key_files

logger = logging.getLogger("jobqueue")

# Seconds between two looks at the signals, the files and the clocks.
_TICK = 0.25
# Before the end of its job, the cluster warns and then closes. Each comes by this fraction of the
# walltime, or by these seconds if that is less. A close with the default limits takes a minute.
_WARNING_FRACTION, _EARLIEST_WARNING = 1 / 3, 3600
_CLOSE_FRACTION, _EARLIEST_CLOSE = 1 / 6, 60
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class DetachedCluster(JobqueueCluster):
    """The same cluster, whose user is at a handle and not at this process's output."""

    def __init__(self, scheduler: str, keywords: dict[str, Any]) -> None:
        super().__init__(scheduler, **keywords)
        silenced = logs.level_number(self._setup.result().options.silence_logs)
        level = max(logging.WARNING, silenced)
        logging.getLogger("distributed").addHandler(_ToHandles(self, level))

    def add_import_path(self, python: str, entries: list[str]) -> None:
        """Of a process that attaches. The workers then get them from here."""
        if python == sys.executable:
            sys.path[:0] = [entry for entry in entries if entry not in sys.path]


class _ToHandles(logging.Handler):
    """Passes on what Dask logs here, which the user would see if the cluster were not detached."""

    def __init__(self, cluster: JobqueueCluster, level: int) -> None:
        super().__init__(level)
        self._cluster = cluster

    def emit(self, record: logging.LogRecord) -> None:
        self._cluster._service.tell(record.levelno, f"{record.name}: {self.format(record)}")


class Owner:
    """Starts the cluster of an order, and closes it when it should end."""

    def __init__(self, files: ClusterFiles) -> None:
        self._files = files
        self._began = time.time()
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
            cluster._service.keeps_unheard = True
            files.write(
                Record.CONTACT,
                {
                    "address": cluster.scheduler_address,
                    "host": socket.gethostname(),
                    "keys": client_key_files(cluster._pools[0].template.folder.local),
                    "warnings": [str(warning.message) for warning in caught],
                },
            )
            while (reason := self._reason_to_end()) is None:
                time.sleep(_TICK)
            if reason:
                cluster._warn(f"The cluster is ending. {reason}")
            files.record_ending(reason)

    def _make_cluster(self) -> DetachedCluster:
        files = self._files
        packed, job = files.read(Record.ORDER), files.read(Record.JOB)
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
        return DetachedCluster(scheduler, keywords)

    def _hear(self, number: int, frame: object) -> None:
        self._signal = signal.Signals(number)

    def _reason_to_end(self) -> str | None:
        """None while it should go on, and empty if the user has ended it."""
        if self._files.has(Record.STOP) or self._cluster.status.name != "running":
            return ""
        if self._files.has(Record.ENDING):  # The monitor has given the job up.
            return ""
        job = self._files.read(Record.JOB)
        if self._signal and job:
            return f"Its scheduler_job, {job.get('id')}, was cancelled or ended by the site."
        if self._signal:
            return f"Its process was sent {self._signal.name}."
        if job:
            self._explain_refusals()
        return (job and self._watch_walltime(job)) or self._watch_use()

    def _watch_walltime(self, job: dict[str, Any]) -> str | None:
        started_at = job.get("started_at", self._began)
        deadline = job.get("deadline") or started_at + (job.get("walltime") or math.inf)
        walltime, left = deadline - started_at, deadline - time.time()
        margin = min(_CLOSE_FRACTION * walltime, _EARLIEST_CLOSE)
        if left <= margin:
            return f"Its scheduler_job, {job.get('id')}, reached its walltime."
        if left > min(_WARNING_FRACTION * walltime, _EARLIEST_WARNING):
            self._cluster._service.notice = None  # The site may have given it more time.
        elif not self._cluster._service.notice:
            self._cluster._announce(
                f"The cluster {self._files.name!r} will end in {_rounded(left - margin)}, at "
                f"{time.strftime('%H:%M:%S %Z', time.localtime(deadline - margin))}, since its "
                "scheduler_job then reaches its walltime. Save the results that you need."
            )
        return None

    def _watch_use(self) -> str | None:
        cluster = self._cluster
        is_in_use, arrivals = cluster.sync(self._use)  # type: ignore[no-untyped-call]
        if is_in_use or arrivals != self._arrivals:
            self._used_at, self._arrivals = time.monotonic(), arrivals
        limit = cluster._setup.result().options.idle_limit
        unused = time.monotonic() - max(self._used_at, cluster._service.last_call)
        if unused < limit.total_seconds():
            return None
        return f"It had no client and no task for {limit} (idle_limit)."

    async def _use(self) -> tuple[bool, int]:
        driver, waiting = self._cluster._pools[0].driver, self._cluster._waiting
        assert driver
        assert waiting
        workload = driver.workload
        return workload.has_clients or workload.busy() or waiting.waiters > 0, workload.arrivals

    def _explain_refusals(self) -> None:
        """Some sites answer a node's questions, and refuse only its submissions."""
        pools = self._cluster._pools
        reasons = filter(None, (pool.fleet.summary().stop_reason for pool in pools))
        if self._may_not_submit and any(reason.error is SubmitError for reason in reasons):
            self._may_not_submit = False
            if not self._cluster.jobs:
                self._cluster._warn(f"It was {socket.gethostname()} that was refused. {_ADVICE}")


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


def _rounded(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))


def main(folder: str) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logger.setLevel(logging.INFO)
    files = ClusterFiles(Path(folder))
    try:
        Owner(files).run()
    except JobqueueError as error:
        logger.error("%s", error)
        files.record_ending(str(error), type(error))
        sys.exit(1)
    except Exception as error:
        files.record_ending(f"The cluster's process failed: {error!r}")
        raise


if __name__ == "__main__":
    main(sys.argv[1])
