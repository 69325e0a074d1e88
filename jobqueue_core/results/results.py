"""Sets up the parts that keep a cluster's results, and says what those need of its jobs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from dask.utils import format_bytes
from distributed import Scheduler
from distributed.scheduler import TaskState

from jobqueue_core import logs
from jobqueue_core.batch.request import JobRequest
from jobqueue_core.dask_features import Features
from jobqueue_core.fleet import Demand
from jobqueue_core.on_nodes import add_worker_plugin
from jobqueue_core.results import in_workers
from jobqueue_core.results.drainer import Drainer
from jobqueue_core.results.in_workers.plugin import ACTOR_CALLS
from jobqueue_core.results.insurance import INSURING, Insurance
from jobqueue_core.results.iterators import REMAKING_ITERATORS, Iterators
from jobqueue_core.results.lasting import Lasting, StoreKeys
from jobqueue_core.results.losses import Losses, is_not_about_a_loss
from jobqueue_core.results.parking import PARKING, Parking
from jobqueue_core.results.pausing import PAUSING, PausingControl, WorkerControl
from jobqueue_core.results.resubmissions import RESUBMITTING, RescatteredValues, ResubmittedTasks
from jobqueue_core.results.serving import Serving
from jobqueue_core.results.shuffles import SHUFFLING, Shuffles, StaleInputs
from jobqueue_core.results.sources import KEEPING_SOURCES, Sources
from jobqueue_core.results.store import Store
from jobqueue_core.results.tokens import is_barrier
from jobqueue_core.tasks import Tasks, stimulus


class Results(contextlib.ExitStack):
    """The results of all pools. Close it once their jobs have ended."""

    def __init__(
        self,
        scheduler: Scheduler,
        features: Features,
        tasks: Tasks,
        first_pool: JobRequest,
        address: str,
        warn: Callable[[str], None],
        jobs_are_wanted: Callable[[], bool],
        jobs_are_leaving: Callable[[], bool],
        store_keys: StoreKeys | None,
    ) -> None:
        """``address`` is the one at which workers reach the Dask scheduler."""
        super().__init__()
        self.warn, self.jobs_are_wanted = warn, jobs_are_wanted
        iterators = Iterators(scheduler, may_patch=features.has(REMAKING_ITERATORS))
        self._losses = losses = Losses(scheduler, tasks, iterators, warn)
        self._workload = tasks.workload
        limit = first_pool.settings.cluster.park_limit
        self._scheduler, self._address, self._actor_calls = scheduler, address, 0
        folder, secret = store_keys or (first_pool.park_folder, None)
        self._store = store = Store(folder, limit, warn, secret)
        self.callback(store.close)
        self._is_possible = features.has(PARKING)
        off = "" if self._is_possible else "this version of Dask does not allow parking"
        off = "park_limit=0 turns parking off" if limit == 0 else off
        self.parking = parking = Parking(scheduler, address, store, off)
        self._insurance = self._shuffles = self._sources = None
        if not off:
            Serving(scheduler, store, parking, losses)
        if can_shuffle := features.has(SHUFFLING):
            StaleInputs(scheduler)
        if not off and features.has(INSURING):
            self._insurance = insurance = Insurance(scheduler, store, parking)
            self.callback(insurance.stop)
            if features.has(KEEPING_SOURCES):
                self._sources = Sources(scheduler, store, parking, insurance)
            if can_shuffle:
                self._shuffles = Shuffles(
                    scheduler,
                    store,
                    parking,
                    tasks,
                    insurance.insist,
                    jobs_are_leaving,
                )
        self._rescattered = None
        if not off and features.has(RESUBMITTING):
            ResubmittedTasks(scheduler, parking, self._sources)
            if self._sources:
                self._rescattered = RescatteredValues(scheduler, self._sources, store.say_once)
        if tasks.lessons:
            tasks.lessons.is_tied = self._is_tied
        self.lasting = Lasting(scheduler, store, parking, self._insurance, self._shuffles)
        control = (PausingControl if features.has(PAUSING) else WorkerControl)(scheduler)
        self.drainer = Drainer(scheduler, control, parking, self._insurance, iterators, losses)
        if not off:
            self.drainer.save_before_retiring()
        is_secured = self._insurance.is_secured if self._insurance else lambda ws: True
        tasks.protect_results(is_secured, self.drainer.restart_worker)
        for keep in (self.drainer.is_worth_logging, is_not_about_a_loss):
            self.enter_context(logs.filtered("distributed.scheduler", keep))

    async def start(self) -> None:
        """Before any worker has joined."""
        if self._is_possible:
            source = in_workers.source(
                folder=str(self._store.folder),
                secret=self._store.files.secret,
                address=self._address,
                shuffles=self._shuffles is not None,
                keeps_sources=self._rescattered is not None,
            )
            await add_worker_plugin(self._scheduler, "jobqueue-store", source, "StorePlugin")

    @property
    def parked(self) -> tuple[int, int]:
        """How many results are on disk, and in how many bytes."""
        return len(self._store.place_of), self._store.used

    def review(self) -> None:
        """Call it a few times a second."""
        self._losses.report()
        self._store.review()
        if self._sources:
            self._sources.review()
        if self._insurance:
            self._insurance.review()
        # Dask looks at its queue only after its own events, and ours can free a worker too.
        self._scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus())
        with_actors = (ws for ws in self._scheduler.workers.values() if ws.actors)
        calls = sum(ws.metrics.get(ACTOR_CALLS, 0) for ws in with_actors)
        self._workload.arrivals += calls > self._actor_calls
        self._actor_calls = calls

    def demand(self, walltime: float | None, *, busy: bool) -> Demand:
        """Of a pool with this walltime."""
        workload, obstacle, unparkable = self._workload, self.parking.obstacle(), ""
        if workload.holds_actors:
            unparkable = "Dask actors, which cannot be parked."
        elif obstacle and workload.holds_results:
            size = format_bytes(self.parking.unparked_bytes())
            unparkable = f"{size} of results, and {obstacle}."
        return Demand(
            busy=busy,
            longest_task=workload.longest_task(walltime),
            parking_seconds=None if obstacle else self.parking.seconds_needed(),
            unparkable=unparkable,
            shuffling=busy and bool(self._shuffles and self._shuffles.any_in_workers),
        )

    def _is_tied(self, ts: TaskState) -> bool:
        """Only the outputs of a shuffle through files can run on any worker."""
        barriers = (each.key for each in ts.dependencies if is_barrier(each.key))
        return any(not (self._shuffles and self._shuffles.may_use_files(key)) for key in barriers)
