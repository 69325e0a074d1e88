"""One pool's workers, job by job, as the Dask scheduler knows them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from dask.utils import format_bytes
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import WorkerState

from jobqueue_core.fleet import key_in

# With less, a worker has hardly any room beside Python and Dask.
_LEAST_MEMORY = 200 * 2**20


class Memory(NamedTuple):
    """The memory of a pool's workers, in bytes."""

    results: int
    limit: int
    workers: int


class PoolWorkers(SchedulerPlugin):
    """Hears of each worker that joins or leaves, and finds its job by its name."""

    def __init__(
        self,
        scheduler: Scheduler,
        pool_id: str,
        on_change: Callable[[str, tuple[str, ...], bool], None],
        warn: Callable[[str], None],
        *,
        have_dashboards: bool,
    ) -> None:
        """``on_change`` gets a job's key, its workers, and whether one has just retired."""
        self._scheduler = scheduler
        self._prefix = f"{pool_id}-"
        self._on_change, self._have_dashboards = on_change, have_dashboards
        self._names: dict[str, dict[str, str]] = {}
        """For each job's key, the names of its workers by address."""
        self._key_of: dict[str, str] = {}
        self._retiring: set[str] = set()
        self._warn, self._warned_of_memory = warn, False
        scheduler.add_plugin(self, name=f"jobqueue-{pool_id}")

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        name = str(scheduler.workers[worker].name)
        if not name.startswith(self._prefix):
            return
        key = self._key_of[worker] = key_in(name)
        services = scheduler.workers[worker].services
        if not self._have_dashboards and "dashboard" in services:
            services["http"] = services.pop("dashboard")  # Or Dask would link to a page it lacks.
        self._names.setdefault(key, {})[worker] = name
        self._on_change(key, tuple(self._names[key].values()), False)
        limit = scheduler.workers[worker].memory_limit
        if limit and limit < _LEAST_MEMORY and not self._warned_of_memory:
            self._warned_of_memory = True
            self._warn(
                f"A worker has only {format_bytes(limit)} of memory, hardly enough to start. "
                "It will pause or restart rather than work. Raise memory=, or lower processes=."
            )

    def log_event(self, topic: str, msg: Any) -> None:
        """Only the event, which comes first, says whether a removal was asked for."""
        if topic in self._key_of and isinstance(msg, dict) and msg.get("expected"):
            self._retiring.add(topic)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        if key := self._key_of.pop(worker, None):
            names = self._names[key]
            del names[worker]
            if not names:
                del self._names[key]
            self._on_change(key, tuple(names.values()), worker in self._retiring)
            self._retiring.discard(worker)

    @property
    def count(self) -> int:
        return len(self._key_of)

    def of_job(self, key: str) -> list[WorkerState]:
        known = self._scheduler.workers
        return [known[address] for address in self._names.get(key, ()) if address in known]

    def all(self) -> list[tuple[str, WorkerState]]:
        """Each worker, with its job's key."""
        return [(key, ws) for key in self._names for ws in self.of_job(key)]

    def memory(self) -> Memory:
        workers = [ws for _, ws in self.all()]
        return Memory(
            results=sum(ws.nbytes for ws in workers),
            limit=sum(ws.memory_limit or 0 for ws in workers),
            workers=len(workers),
        )

    def least_busy_first(self) -> list[str]:
        """The keys of the jobs, by their actors, then their tasks, then their results."""

        def load(key: str) -> tuple[int, int, int]:
            workers = self.of_job(key)
            return (
                sum(len(ws.actors) for ws in workers),
                sum(len(ws.processing) for ws in workers),
                sum(ws.nbytes for ws in workers),
            )

        return sorted(self._names, key=load)

    def idle_jobs(self) -> list[str]:
        """Jobs with no task or actor, of which Dask would spare every worker."""
        spare = set(self._scheduler.workers_to_close(n=len(self._scheduler.workers)))

        def is_idle(ws: WorkerState) -> bool:
            return ws.address in spare and not ws.processing and not ws.actors

        return [key for key in self.least_busy_first() if all(map(is_idle, self.of_job(key)))]
