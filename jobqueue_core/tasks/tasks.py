"""Sets up the parts that follow a cluster's tasks, and is what other subjects call."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence

from distributed import Scheduler
from distributed.scheduler import WorkerState

from jobqueue_core.batch.explain import Evidence
from jobqueue_core.dask_features import Features
from jobqueue_core.fleet import Cause, StopReason
from jobqueue_core.host.clock import now
from jobqueue_core.tasks.blame import BLAMING, Blame
from jobqueue_core.tasks.deaths import Death
from jobqueue_core.tasks.hopeless import Hopeless
from jobqueue_core.tasks.lessons import Lessons, Outgrown
from jobqueue_core.tasks.lines import Lines
from jobqueue_core.tasks.locks import FREEING_LOCKS, Locks
from jobqueue_core.tasks.moves import Moves
from jobqueue_core.tasks.needs import Offer
from jobqueue_core.tasks.offers import Offers, Pool
from jobqueue_core.tasks.parents import Parents
from jobqueue_core.tasks.placement import PLACING, Placement
from jobqueue_core.tasks.queues import QUEUES, QueueWorkload
from jobqueue_core.tasks.useless import Useless
from jobqueue_core.tasks.walltimes import COUNTING_ATTEMPTS, Walltimes
from jobqueue_core.tasks.workload import Workload


class Tasks:
    """The tasks of one Dask scheduler. This class leaves them all to Dask: see `for_cluster`."""

    lessons: Lessons | None = None

    def __init__(self, workload: Workload, offers: Offers) -> None:
        self.workload, self._offers = workload, offers

    @staticmethod
    def for_cluster(
        scheduler: Scheduler,
        features: Features,
        pools: Sequence[Pool],
        evidence_of: Callable[[str], Awaitable[Evidence]],
        warn: Callable[[str], None],
        on_outgrown: Callable[[Outgrown], None],
    ) -> Tasks:
        """``evidence_of`` reads the logs of the job with a key."""
        offers = Offers(scheduler, pools, warn)
        if all(map(features.has, (QUEUES, PLACING, BLAMING, COUNTING_ATTEMPTS))):
            locks = Locks(scheduler) if features.has(FREEING_LOCKS) else None
            return _FollowedTasks(scheduler, offers, locks, evidence_of, warn, on_outgrown)
        return Tasks(Workload(scheduler), offers)

    def offer_of(self, pool: Pool) -> Offer:
        return self._offers.of_pool(pool)

    async def start(self) -> None:
        """Before any worker has joined."""

    def review(self) -> None:
        """Call it a few times a second."""

    def spare(self, pool: str, workers: Iterable[WorkerState]) -> None:
        """Of this pool, these workers get no more plain tasks, so that their jobs can go."""

    def job_ended(self, key: str, cause: Cause) -> None:
        """The tasks of its workers that ended unasked can now be judged."""

    def reach_walltime(self, workers: Sequence[WorkerState]) -> StopReason | None:
        """These are about to go. Returns why no more jobs should follow, if so."""
        return None

    def set_back(self, started_at: float, advice: str) -> StopReason | None:
        """The same, for a job that has gone at its walltime with results or unfinished tasks."""
        return None

    def has_parent(self, workers: Iterable[WorkerState]) -> bool:
        """Whether one of them runs a task that has started others."""
        return False

    def on_death(self, listener: Callable[[WorkerState, Death], None]) -> None:
        """It hears of each worker that `is_in_doubt`, once the cause is known."""

    def is_in_doubt(self, address: str) -> bool:
        return False

    def protect_results(
        self,
        is_secured: Callable[[WorkerState], bool],
        restart: Callable[[WorkerState], Awaitable[None]],
    ) -> None:
        """The first is asked before a worker gets a task that may kill it."""


class _FollowedTasks(Tasks):
    """The same in full, where Dask has every name that this takes."""

    lessons: Lessons

    def __init__(
        self,
        scheduler: Scheduler,
        offers: Offers,
        locks: Locks | None,
        evidence_of: Callable[[str], Awaitable[Evidence]],
        warn: Callable[[str], None],
        on_outgrown: Callable[[Outgrown], None],
    ) -> None:
        self._locks = locks
        self.lessons = lessons = Lessons(scheduler, offers)
        self._parents = parents = Parents(scheduler)
        lines = Lines(lessons, offers)
        self._placement = placement = Placement(scheduler, lessons, offers, lines, parents)
        workload = QueueWorkload(scheduler, lines, placement, parents, offers)
        super().__init__(workload, offers)
        self._moves = moves = Moves(workload, lessons, offers, warn, on_outgrown)
        self._walltimes = Walltimes(scheduler, lessons, offers, parents, moves, warn)
        self._blame = Blame(
            scheduler, lessons, offers, placement, parents, moves, self._walltimes, evidence_of
        )
        self._hopeless = Hopeless(scheduler, workload, lines, placement, parents, offers, warn)
        self._useless = Useless(scheduler, workload, lines, placement, parents, offers, warn)

    async def start(self) -> None:
        await self._offers.install()

    def review(self) -> None:
        self.lessons.review()
        self._blame.review()
        self._moves.review()
        self._placement.review()
        self._hopeless.review()
        self._useless.review()
        if self._locks:
            self._locks.review()

    def spare(self, pool: str, workers: Iterable[WorkerState]) -> None:
        self._placement.spare(pool, workers)

    def job_ended(self, key: str, cause: Cause) -> None:
        self._blame.job_ended(key, cause)

    def reach_walltime(self, workers: Sequence[WorkerState]) -> StopReason | None:
        return self._walltimes.count(workers)

    def set_back(self, started_at: float, advice: str) -> StopReason | None:
        return self._walltimes.progress.set_back(started_at, now(), advice)

    def has_parent(self, workers: Iterable[WorkerState]) -> bool:
        return self._parents.among(workers)

    def on_death(self, listener: Callable[[WorkerState, Death], None]) -> None:
        self._blame.listeners.append(listener)

    def is_in_doubt(self, address: str) -> bool:
        return address in self._blame.in_doubt

    def protect_results(
        self,
        is_secured: Callable[[WorkerState], bool],
        restart: Callable[[WorkerState], Awaitable[None]],
    ) -> None:
        self._placement.is_secured, self._useless.restart_worker = is_secured, restart
