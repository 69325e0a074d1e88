"""The doctor's steps for a cluster that runs elsewhere: in a ``scheduler_job``, or over ssh."""

# Client has no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import contextlib
import functools
import logging
import socket
from collections.abc import Callable, Iterator
from typing import Any, cast

from distributed import Client

from jobqueue_core import JobqueueError, make_cluster
from jobqueue_core.batch.configure import new_pool_id
from jobqueue_core.detached import RunningCluster, place_of
from jobqueue_core.host.executor import SerialExecutor


class DetachedExamination(contextlib.ExitStack):
    """Starts such a cluster under a name of its own, and runs a task in each pool."""

    def __init__(
        self,
        scheduler: str,
        options: dict[str, Any],
        pools: list[str | None],
        patience: float,
        note: Callable[[str], None],
    ) -> None:
        """``note`` is told the cluster's warnings, such as why a job waits."""
        super().__init__()
        self._name, self._pools, self._patience = f"doctor-{new_pool_id()}", pools, patience
        self._scheduler, self._options = scheduler, options | {"name": self._name}
        notes = _Notes(note)
        logging.getLogger("jobqueue").addHandler(notes)
        self.callback(logging.getLogger("jobqueue").removeHandler, notes)

    def steps(self) -> Iterator[tuple[str, Callable[[], str]]]:
        """Each must have passed before the next is taken."""
        yield "cluster", self._check_start
        for pool in self._pools:
            yield "workers", functools.partial(self._check_task, pool)
        yield "ending", self._check_ending

    def _check_start(self) -> str:
        self.callback(self._stop)
        start = functools.partial(make_cluster, self._scheduler, **self._options)
        with contextlib.closing(SerialExecutor("jobqueue doctor")) as thread:
            cluster = cast("RunningCluster | None", thread.wait_for(self._patience, start))
        if cluster is None:
            raise JobqueueError(f"It did not start within {self._patience:g} s (--wait).")
        self._cluster = cluster
        for pool in cluster._pool_scaling():
            cluster.scale(0, pool=pool)
        return f"runs on {cluster._host}, and answers here"

    def _check_task(self, pool: str | None) -> str:
        cluster = self._cluster
        with Client(cluster, set_as_default=False) as client:
            wanted = len(cluster.scheduler_info["workers"]) + 1
            cluster.scale(jobs=1, pool=pool)
            try:
                cluster.wait_for_workers(wanted, self._patience)
                while not (jobs := self._jobs_with_workers(pool)):  # That was another pool's.
                    wanted += 1
                    cluster.wait_for_workers(wanted, self._patience)
                task = client.submit(socket.gethostname, workers=jobs[0].workers, pure=False)
                node = task.result(self._patience)
            except (OSError, TimeoutError) as error:
                raise JobqueueError(f"No task finished within --wait: {error}") from None
        return f"job {jobs[0].id}{f' of pool {pool}' if pool else ''} ran a task on {node}"

    def _jobs_with_workers(self, pool: str | None) -> list[Any]:
        return [job for job in self._cluster.jobs if job.workers and pool in (None, job.pool)]

    def _check_ending(self) -> str:
        self._cluster.shutdown()
        return "it has ended, with its jobs"

    def _stop(self) -> None:
        with contextlib.suppress(JobqueueError):  # A step has met the same, and reported it.
            place_of(self._name).stop()


class _Notes(logging.Handler):
    """Passes warnings to a function."""

    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._note = note

    def emit(self, record: logging.LogRecord) -> None:
        self._note(record.getMessage())
