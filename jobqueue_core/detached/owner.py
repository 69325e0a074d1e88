"""The process that a detached cluster runs in. Being ours, it may handle signals and end itself."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import socket
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jobqueue_core import logs
from jobqueue_core.batch.user_options import UserOptions
from jobqueue_core.costs import grant_in
from jobqueue_core.detached import order
from jobqueue_core.detached.campaign import remains
from jobqueue_core.detached.campaign.campaign import Campaign
from jobqueue_core.detached.campaign.restarts import keep_through_restarts
from jobqueue_core.detached.files import ClusterFiles, Record
from jobqueue_core.detached.lifetime import End, Lifetime, Then
from jobqueue_core.detached.on_this_host import OnThisHost
from jobqueue_core.detached.over_ssh import OverSsh
from jobqueue_core.detached.scheduler_job.submitting import ADVICE, way_to_submit
from jobqueue_core.detached.service import Service
from jobqueue_core.detached.users_modules import UsersModules
from jobqueue_core.errors import JobqueueError, SubmitError
from jobqueue_core.fleet import Cutoff
from jobqueue_core.options.sources import Config
from jobqueue_core.security import client_key_files

logger = logging.getLogger("jobqueue")

# Seconds between two looks at the signals, the files and the clocks.
_TICK = 0.25
# The status is written after this fraction of the owner's age, within these seconds.
_STATUS_FRACTION, _FASTEST_STATUS, _SLOWEST_STATUS = 0.005, 1, 15
_BETWEEN_LOOKS_FOR_THE_MONITOR = 20
_TO_EXIT, _TO_SUBMIT_THE_NEXT = 5, 5
# A new status is written at once if one of these has changed.
_NEWS = ("has_work", "is_busy", "stopped", "is_spent")


class _ToHandles(logging.Handler):
    """Passes on what Dask logs here, which the user would see if the cluster were not detached."""

    def __init__(self, service: Service, level: int) -> None:
        super().__init__(level)
        self._service = service

    def emit(self, record: logging.LogRecord) -> None:
        self._service.tell(record.levelno, f"{record.name}: {self.format(record)}")


class Owner:
    """Starts the cluster of an order, and closes it when it should end."""

    def __init__(
        self, files: ClusterFiles, pool_id: str, cluster_class: Callable[..., Any]
    ) -> None:
        """``pool_id`` is that of its scheduler_job, if it has one."""
        self._files, self._pool_id, self._cluster_class = files, pool_id, cluster_class
        self._identity: dict[str, Any] = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "at": time.time(),
        }
        self._lifetime = Lifetime(
            files, self.is_owner, grant_in(os.environ.pop("JOBQUEUE_GRANTED", ""))
        )
        self._may_not_submit = False
        self._status: dict[str, Any] = {}
        self._warning = ""

    def is_owner(self) -> bool:
        """Raises `OSError` if that cannot be told."""
        files = self._files
        return files.read(Record.OWNER) == self._identity or not os.path.isdir(files.path)

    def run(self) -> None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default", FutureWarning)
            self._cluster = cluster = self._make_cluster()
        with cluster:
            self._serve([str(warning.message) for warning in caught])
            while (end := self._lifetime.reason_to_end(self._review())) is None:
                time.sleep(_TICK)
            self._wind_down(end)
        self._campaign.close()
        if self._is_planned(end) and not self._last_figures["stopped"]:
            self._wait_for_the_next_job()
        if end.then is not Then.ANOTHER_OWNERS:
            self._leave(end)

    def _is_planned(self, end: End) -> bool:
        return end.then is Then.UP_TO_THE_MONITOR and not self._lifetime.signal

    def _wait_for_the_next_job(self) -> None:
        """A monitor that was started from this job ends with it."""
        until = time.monotonic() + _TO_SUBMIT_THE_NEXT
        with contextlib.suppress(OSError):
            while self._last_figures["has_work"] and time.monotonic() < until:
                if "id" in (self._files.read(Record.NEXT) or {}) or self._is_stopped():
                    return
                time.sleep(_TICK)

    def _make_cluster(self) -> Any:
        files = self._files
        if (packed := files.read(Record.ORDER)) is None:
            raise _NotItsTurnError(f"{files.path} holds no cluster to start.")
        tempfile.gettempdir()  # Python then keeps to this job's own, whatever becomes of $TMPDIR.
        scheduler, keywords = order.unpack(packed)
        os.environ["XDG_STATE_HOME"] = str(files.path.parents[2])
        own = UserOptions(scheduler, keywords, Config()).scheduler_job_layer()
        keywords |= {"name": files.name, "detach": False, "scheduler_job": None}
        self._lacks_its_job = own is not None and not self._pool_id
        if self._pool_id:
            host = own["submit_host"].value if own and "submit_host" in own else None
            job = {"id": self._own_job().get("id")}
            keywords["submit_host"] = host = way_to_submit(
                scheduler, keywords, host, job if job["id"] else {}
            )
            self._may_not_submit = not host
            threading.Thread(target=self._keep_monitor, args=[host], daemon=True).start()
        self._take_turn()
        for cleanup in remains.cancel_jobs_left(files):
            threading.Thread(target=cleanup.until_done, daemon=True).start()
        remains.note_owner(files)
        to_resume = {"order": packed, "options": files.read(Record.OPTIONS)}
        self._campaign = Campaign(files, to_resume, self.is_owner)
        return self._cluster_class(scheduler, _campaign=self._campaign, **keywords)

    def _own_job(self) -> dict[str, Any]:
        """The monitor may be moving it from the one record to the other."""
        for record in (Record.NEXT, Record.JOB):
            if (job := self._files.read(record) or {}).get("pool_id") == self._pool_id:
                return job | {"is_next": record is Record.NEXT}
        raise _NotItsTurnError("The cluster no longer wants this job.")

    def _take_turn(self) -> None:
        """A job that is to take over waits until the monitor has seen the last one end."""
        files = self._files
        while self._pool_id and (job := self._own_job())["is_next"]:
            if self._lifetime.signal or files.lacks(Record.ORDER):
                raise _NotItsTurnError("The cluster no longer wants this job.")
            time.sleep(_TICK)
        if files.has(Record.OWNER):
            raise _NotItsTurnError("This job was requeued, and is replaced by another.")
        files.write(Record.OWNER, self._identity)
        if self._pool_id:
            self._lifetime.job = job
        else:  # Else a monitor that takes over needs it.
            files.remove(Record.ORDER)

    def _keep_monitor(self, submit_host: str) -> None:
        """Its host may be restarted, and without it no job would follow this one."""
        name = self._files.name
        while True:
            time.sleep(_BETWEEN_LOOKS_FOR_THE_MONITOR)
            with contextlib.suppress(OSError, JobqueueError):
                if self._status.get("has_work", True) and not OnThisHost(name).has_process():
                    (OverSsh(name, submit_host, None) if submit_host else OnThisHost(name)).revive()

    def _serve(self, warned: list[str]) -> None:
        cluster = self._cluster
        self._service = service = Service.of(cluster)
        self._served = served = service.served
        modules = UsersModules(self._identity["at"], served.log.warn)
        served.operations["add_import_path"] = modules.add_import_path
        keep_through_restarts(served, modules.add_new_names)
        level = max(logging.WARNING, logs.level_number(served.options.silence_logs))
        logging.getLogger("distributed").addHandler(_ToHandles(service, level))
        service.keeps_unheard = True
        served.log.listeners.append(self._note_warning)
        self._lifetime.begin(service)
        cluster.sync(self._campaign.start, served)
        self._report_id = cluster.report().id
        self._review()
        contact = {
            "address": cluster.scheduler_address,
            "host": socket.gethostname(),
            "keys": client_key_files(served.folder()),
            "report": self._report_id,
            "warnings": warned,
        }
        self._files.write(Record.CONTACT, contact)

    def _note_warning(self, level: int, message: str) -> None:
        if level >= logging.WARNING:
            self._warning = f"At {time.strftime('%a %H:%M')}: {message}"

    def _review(self) -> dict[str, Any]:
        """Returns the figures, and writes them down if it is time."""
        figures: dict[str, Any] = self._cluster.sync(self._figures)
        age = time.time() - self._identity["at"]
        pause = max(_FASTEST_STATUS, min(_STATUS_FRACTION * age, _SLOWEST_STATUS))
        if self._lacks_its_job and self._status.get("is_spent") and not figures["is_spent"]:
            self._served.log.warn(
                f"The work goes on from {socket.gethostname()}, since no scheduler_job is asked "
                "for while the budget is spent. `jobqueue budget` would move it into one."
            )
        has_news = any(figures[name] != self._status.get(name) for name in _NEWS)
        if has_news or time.time() - self._status["as_of"] >= pause:
            self._write_status(figures)
        if self._may_not_submit:
            self._explain_refusals()
        return figures

    async def _figures(self) -> dict[str, Any]:
        served, workload = self._served, self._served.workload
        has_clients = workload.has_clients or served.somebody_waits()
        return self._campaign.figures() | {
            "has_clients": has_clients,
            "is_busy": workload.busy(),
            "is_in_use": has_clients or workload.busy(),
            "arrivals": workload.arrivals,
            "longest_task": workload.longest_task(None),
            "workers_walltime": max(fleet.policy.walltime or 0 for fleet in served.fleets),
            "parking_seconds": served.lasting.seconds_to_park(),
            "stopped": served.bill.why_stopped,
            "is_spent": served.bill.is_spent,
        }

    def _write_status(self, figures: dict[str, Any], **more: Any) -> None:
        report = self._cluster.report()
        jobs = Counter(str(job.state) for job in self._cluster.jobs if not job.ended_at)
        self._status = figures | more
        self._status |= {
            "as_of": time.time(),
            "jobs": dict(jobs),
            "had_workers": any(job.started_at for job in self._cluster.jobs),
            "core_hours": report.core_hours,
            "max_core_hours": report.max_core_hours,
            "report": self._report_id,
            "warning": self._warning,
            "in_job": (self._lifetime.job or {}).get("id"),
        }
        with contextlib.suppress(OSError):  # A full disk must not end the cluster.
            if self.is_owner():
                self._files.write(Record.STATUS, self._status)

    def _explain_refusals(self) -> None:
        """Some sites answer a node's questions, and refuse only its submissions."""
        reasons = filter(None, (fleet.summary().stop_reason for fleet in self._served.fleets))
        if any(reason.error is SubmitError for reason in reasons):
            self._may_not_submit = False
            if not self._cluster.jobs:
                self._served.log.warn(f"It was {socket.gethostname()} that was refused. {ADVICE}")

    def _wind_down(self, end: End) -> None:
        """Let the jobs finish their tasks and park their results, and save that."""
        files, served = self._files, self._served
        is_kept = end.then in (Then.RESTS, Then.UP_TO_THE_MONITOR)
        if is_kept:
            self._cluster.sync(self._campaign.save)
        is_kept &= self._campaign.exists
        if is_kept and (problem := self._campaign.problem):
            end = end._replace(
                message=f"{end.message} {problem} What is newer may be lost.".strip()
            )
        if end.message:
            is_saved = is_kept and not self._campaign.problem
            what = "is ending, and its campaign is saved" if is_saved else "is ending"
            served.log.warn(f"The cluster {what}. {end.message}")
        if end.then is Then.ANOTHER_OWNERS:
            return
        self._last_figures = self._review()
        with contextlib.suppress(OSError):  # Callers wait from here on, and do not attach.
            if end.then is Then.UP_TO_THE_MONITOR:
                files.write(
                    Record.LEFT, {"message": end.message, "is_planned": self._is_planned(end)}
                )
                files.remove(Record.CONTACT)
            else:
                files.record_ending(end.message)
        leave_by = math.inf
        while is_kept and not all(fleet.summary().empty for fleet in served.fleets):
            if (latest := min(end.leave_by, self._lifetime.latest_leave())) < leave_by:
                leave_by = latest
                for fleet in served.fleets:
                    fleet.wind_down(
                        Cutoff(min(end.finish_by, leave_by), leave_by, leave_by + _TO_EXIT)
                    )
            if time.time() >= leave_by or not served.workload.workers or self._is_stopped():
                break
            time.sleep(_TICK)
            self._last_figures = self._review()
        if is_kept and self._cluster.status.name == "running":
            self._cluster.sync(self._campaign.freeze)
            self._last_figures = self._review()
        served.bill.why_it_rests = (
            (end.message or "Its scheduler_job has ended.") if is_kept else ""
        )

    def _is_stopped(self) -> bool:
        with contextlib.suppress(OSError):
            return self._files.has(Record.STOP)
        return False

    def _leave(self, end: End) -> None:
        figures = self._last_figures
        to_do = {
            "running": 0,
            "waiting": figures["running"] + figures["waiting"],
            "seconds_left": None,
        }
        self._write_status(figures | to_do, rests=bool(self._served.bill.why_it_rests))
        if end.then is Then.DISCARDED or not self._campaign.exists:
            with contextlib.suppress(OSError):  # Whoever starts or stops it next does so.
                remains.discard(self._files)


class _NotItsTurnError(JobqueueError):
    """This process is not the one that is to run the cluster, and must leave its files alone."""


def run_owner(cluster_class: Callable[..., Any], folder: str, pool_id: str = "") -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logger.setLevel(logging.INFO)
    files = ClusterFiles(Path(folder))
    owner = Owner(files, pool_id, cluster_class)
    try:
        owner.run()
    except _NotItsTurnError as error:
        sys.exit(str(error))
    except JobqueueError as error:
        logger.error("%s", error)
        job = (pool_id and files.read(Record.JOB)) or {}
        # The cause may pass. The monitor tries another job after one that was itself a successor.
        if not pool_id or (job.get("pool_id") == pool_id and not job.get("follows")):
            files.record_ending(str(error), type(error))
        sys.exit(1)
    except Exception as error:
        if not pool_id:  # Otherwise the monitor tells, and may try another job.
            files.record_ending(f"The cluster's process failed: {error!r}")
        raise
