"""Sets up the parts that keep a cluster's results, and says what those need of its jobs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from dask.utils import format_bytes
from distributed import Scheduler

from jobqueue_core import logs
from jobqueue_core.batch.request import JobRequest
from jobqueue_core.dask_features import Features
from jobqueue_core.fleet import Demand
from jobqueue_core.results.drainer import Drainer
from jobqueue_core.results.losses import Losses, is_not_about_a_loss
from jobqueue_core.results.park_store import ParkStore
from jobqueue_core.results.parking import PARKING, Parking
from jobqueue_core.results.pausing import PAUSING, PausingControl, WorkerControl
from jobqueue_core.tasks import Workload


class Results(contextlib.ExitStack):
    """The results of all pools. Close it once their jobs have ended."""

    def __init__(
        self,
        scheduler: Scheduler,
        features: Features,
        first_pool: JobRequest,
        address: str,
        warn: Callable[[str], None],
        jobs_are_wanted: Callable[[], bool],
    ) -> None:
        """``address`` is the one at which workers reach the Dask scheduler."""
        super().__init__()
        self.warn, self.jobs_are_wanted = warn, jobs_are_wanted
        self._losses = losses = Losses(scheduler, warn)
        limit = first_pool.settings.cluster.park_limit
        self._store = store = ParkStore(first_pool.park_folder, limit, warn)
        self.callback(store.close)
        self.parking = Parking(scheduler, address, store, losses, is_possible=features.has(PARKING))
        control = (PausingControl if features.has(PAUSING) else WorkerControl)(scheduler)
        self.drainer = Drainer(scheduler, control, self.parking, losses)
        for keep in (self.drainer.is_worth_logging, is_not_about_a_loss):
            self.enter_context(logs.filtered("distributed.scheduler", keep))

    @property
    def parked(self) -> tuple[int, int]:
        """How many results are on disk, and in how many bytes."""
        return len(self._store.file_of), self._store.used

    def review(self) -> None:
        """Call it a few times a second."""
        self._losses.report()

    def demand(self, workload: Workload, *, busy: bool) -> Demand:
        obstacle, unparkable = self.parking.obstacle(), ""
        if workload.holds_actors:
            unparkable = "Dask actors, which cannot be parked."
        elif obstacle and workload.holds_results:
            size = format_bytes(self.parking.unparked_bytes())
            unparkable = f"{size} of results, and {obstacle}."
        return Demand(
            busy=busy,
            longest_task=workload.longest_task(),
            parking_seconds=None if obstacle else self.parking.seconds_needed(),
            unparkable=unparkable,
        )
