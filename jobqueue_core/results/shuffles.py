"""Decides which P2P shuffles run through the store's files, and keeps those files.

Dask's own way is the faster, but keeps its state in the workers, and starts again when one leaves.
So a shuffle goes through files if it has had to start again, if a job is about to leave, or if
one of its outputs must move to another pool.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState

from jobqueue_core.dask_features import Feature
from jobqueue_core.results.in_workers.shuffling import THROUGH_FILES
from jobqueue_core.results.parking import Parking
from jobqueue_core.results.store import Store
from jobqueue_core.results.tokens import is_barrier, tokens_of
from jobqueue_core.tasks import Tasks, stimulus

SHUFFLING = Feature(
    "a P2P shuffle starts again whenever a job leaves",
    {
        "scheduler:handlers.shuffle_get_or_create": "Patched, to send a shuffle through files.",
        "scheduler:plugins.shuffle.active_shuffles": "Those that run in Dask's own way.",
        "scheduler:plugins.shuffle._restart_shuffle": "For one whose files have failed.",
        "distributed.core:error_message": "The form of that handler's refusal.",
        "distributed.protocol.serialize:ToPickle": "Carries a shuffle's description.",
        "distributed.shuffle._arrow:concat_tables": "Joins a dataframe's pieces.",
        "distributed.shuffle._arrow:convert_shards": "Gives them the types that Dask's own would.",
        "distributed.shuffle._arrow:_INPUT_PARTITION_ID_COLUMN": "A column that it expects.",
        "distributed.shuffle._core:barrier_key": "Its task has that description.",
        "distributed.shuffle._exceptions:ShuffleClosedError": "Has a task run again.",
        "distributed.shuffle._worker_plugin:ShuffleWorkerPlugin.add_partition": "Patched.",
        "distributed.shuffle._worker_plugin:ShuffleWorkerPlugin.barrier": "Patched.",
        "distributed.shuffle._worker_plugin:ShuffleWorkerPlugin.get_output_partition": "Patched.",
    },
)

# After this many restarts for files that could not be read, it is left to Dask.
_MOST_RESTARTS = 3


@dataclass
class _Shuffle:
    """One that has begun, in either way."""

    in_files: bool = False
    may_use_files: bool = True
    restarts: int = 0
    names: list[str] = field(default_factory=list)


class Shuffles(SchedulerPlugin):
    """Knows each shuffle by the key of its barrier task, which lasts through restarts."""

    def __init__(
        self,
        scheduler: Scheduler,
        store: Store,
        parking: Parking,
        tasks: Tasks,
        insist: Callable[[Key], None],
        jobs_are_leaving: Callable[[], bool],
    ) -> None:
        self._scheduler, self._store, self._parking = scheduler, store, parking
        self._insist, self._jobs_are_leaving = insist, jobs_are_leaving
        self._given_up, self._lessons = tasks.workload.given_up, tasks.lessons
        self._p2p: Any = scheduler.plugins["shuffle"]
        self._begun: dict[Key, _Shuffle] = {}
        self._begin_p2p = scheduler.handlers["shuffle_get_or_create"]
        scheduler.handlers |= {
            "shuffle_get_or_create": self._begin,
            "jobqueue_shuffle_spec": self._spec,
            "jobqueue_shuffle_file": self._new_file,
            "jobqueue_shuffle_wrote": store.remove_if_unused,  # It may have ended meanwhile.
            "jobqueue_shuffle_failed": self._failed,
        }
        store.listeners.append(self._place_changed)
        if self._lessons:
            self._lessons.listeners.append(self._needs_changed)
        scheduler.add_plugin(self, name="jobqueue-shuffles")

    @property
    def any_in_workers(self) -> bool:
        return bool(self._p2p.active_shuffles)

    def may_use_files(self, barrier: Key) -> bool:
        return barrier not in self._begun or self._begun[barrier].may_use_files

    def files_by_barrier(self) -> dict[Key, list[str]]:
        """Of those that run through files."""
        return {key: shuffle.names for key, shuffle in self._begun.items() if shuffle.in_files}

    def adopt(self, barrier: TaskState, sizes: dict[str, int]) -> None:
        """An earlier owner has begun it, or may have. It goes on through files."""
        self._begun[barrier.key] = _Shuffle(in_files=True, names=list(sizes))
        for name, size in sizes.items():
            self._store.adopt_file(name, size)
        for ts in (barrier, *barrier.dependencies):
            self._insist(ts.key)

    def transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        if shuffle := self._begun.get(key):
            # A barrier that is only sent elsewhere passes through "released" too.
            has_gone = start == "memory" and key not in self._parking.retained
            ts = self._scheduler.tasks[key]
            has_failed = finish == "erred" and not self._given_up.is_why_it_failed(ts)
            if has_gone or has_failed or finish == "forgotten":
                self._release_files(shuffle)
            if finish == "forgotten":
                del self._begun[key]

    def _needs_changed(self, ts: TaskState | None) -> None:
        """Dask's own way keeps each output on one worker, so it could not move to another pool."""
        needs = self._lessons.of_task_itself(ts) if ts and self._lessons else None
        has_moved = needs and (needs.memory or needs.for_inputs or needs.walltime)
        for barrier in ts.dependencies if ts and has_moved else ():
            if barrier.key in self._begun:  # Not in the middle of Dask's transitions.
                self._scheduler.loop.add_callback(self._move_to_files, barrier)

    def _move_to_files(self, barrier: Any) -> None:
        shuffle, state = barrier.run_spec.spec.id, self._begun.get(barrier.key)
        if state and state.may_use_files and shuffle in self._p2p.active_shuffles:
            self._restart(shuffle, state)

    def _place_changed(self, key: Key) -> None:
        """A barrier that was retained may have been let go."""
        shuffle = self._begun.get(key)
        if (
            shuffle
            and key not in self._parking.retained
            and self._scheduler.tasks[key].state == "released"
        ):
            self._release_files(shuffle)

    def _begin(self, shuffle_id: str, key: Key, worker: str) -> Any:
        """Each input asks, unless its worker already takes part in Dask's own run."""
        from distributed.core import error_message

        barrier = self._barrier(shuffle_id)
        if barrier and shuffle_id not in self._p2p.active_shuffles:
            is_at_risk = barrier.key in self._begun or self._jobs_are_leaving()
            shuffle = self._begun.setdefault(barrier.key, _Shuffle())
            if is_at_risk and shuffle.may_use_files and not shuffle.in_files:
                shuffle.in_files = True
                # These results are only names of files, but all of those are useless without them.
                for ts in (barrier, *barrier.dependencies):
                    self._insist(ts.key)
            if shuffle.in_files:
                return error_message(RuntimeError(THROUGH_FILES))
        return self._begin_p2p(shuffle_id=shuffle_id, key=key, worker=worker)

    def _spec(self, shuffle: str) -> Any:
        from distributed.protocol.serialize import ToPickle

        barrier: Any = self._barrier(shuffle)
        return barrier and ToPickle(barrier.run_spec.spec)

    def _new_file(self, shuffle: str, size: int) -> str:
        """Empty if the input is to run again."""
        barrier = self._barrier(shuffle)
        state = self._begun.get(barrier.key) if barrier else None
        if not state or not state.in_files:
            return ""
        self._parking.give_back(size - self._store.room())
        if size > self._store.room():
            self._leave_to_dask(shuffle, state, self._store.lack_of_room)
            return ""
        state.names.append(self._store.new_file(size))
        return state.names[-1]

    def _failed(self, shuffle: str, key: Key, why: tuple[int, str]) -> bool:
        """Returns whether the task is to run again."""
        barrier, ts = self._barrier(shuffle), self._scheduler.tasks.get(key)
        state = self._begun.get(barrier.key) if barrier else None
        if not (barrier and state and ts and ts.state == "processing"):
            return True  # It has been restarted since.
        if any(each.state == "erred" for each in barrier.dependents):
            return False  # Dask would not start it again.
        if barrier.state != "memory":
            self._store.write_failed(*why)
            if state.in_files:
                self._leave_to_dask(shuffle, state, self._store.failure)
        elif state.restarts + 1 < _MOST_RESTARTS:
            trouble = f"a file in {self._store.folder} cannot be read: {why[1]}"
            self._store.say_once(f"A shuffle starts again, because {trouble}.")
            self._restart(shuffle, state)
        else:
            self._leave_to_dask(shuffle, state, f"they cannot be read: {why[1]}")
        return True

    def _leave_to_dask(self, shuffle: str, state: _Shuffle, why: str) -> None:
        self._store.say_once(
            f"A shuffle cannot keep its pieces on disk, since {why}. It starts again, and will do "
            "so whenever a job leaves."
        )
        state.in_files = state.may_use_files = False
        self._restart(shuffle, state)

    def _restart(self, shuffle: str, state: _Shuffle) -> None:
        state.restarts += 1
        if barrier := self._barrier(shuffle):
            self._parking.forget(barrier.key)  # Or it would be retained.
        self._release_files(state)
        self._p2p._restart_shuffle(shuffle, self._scheduler, stimulus_id=stimulus())
        missed = [ts for ts in tokens_of(barrier) if ts.state == "memory"] if barrier else []
        self._scheduler.transitions({ts.key: "released" for ts in missed}, stimulus())

    def _release_files(self, shuffle: _Shuffle) -> None:
        while shuffle.names:
            self._store.release(shuffle.names.pop())

    def _barrier(self, shuffle: Any) -> TaskState | None:
        from distributed.shuffle._core import barrier_key

        return self._scheduler.tasks.get(barrier_key(shuffle))


class StaleInputs(SchedulerPlugin):
    """Has a shuffle's barrier and inputs made again if they are from a run that has ended.

    Dask's restart can miss some. It ends a run with no restart when its barrier is taken off a
    worker, as a drain does, and when a worker leaves after an output has failed.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler: Any = scheduler
        self._passed: set[Key] = set()
        """The barriers in memory."""
        scheduler.add_plugin(self, name="jobqueue-stale-inputs")

    def transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        if is_barrier(key):
            (self._passed.add if finish == "memory" else self._passed.discard)(key)
            if finish == "processing":
                self._scheduler.loop.add_callback(self._check, self._scheduler.tasks[key])

    def remove_worker(self, scheduler: Scheduler, worker: str, **details: Any) -> None:
        """Dask's own plugin has had its turn."""
        barriers = [scheduler.tasks[key] for key in self._passed]
        self._release({ts for ts in barriers if _is_of_dask(ts) and not self._is_active(ts)})

    def _check(self, barrier: TaskState) -> None:
        of_dask = set(filter(_is_of_dask, barrier.dependencies))
        if barrier.state == "processing" and of_dask:
            if not self._is_active(barrier):
                self._release(of_dask)
            elif of_dask != barrier.dependencies:
                self._release(barrier.dependencies)

    def _is_active(self, barrier: Any) -> bool:
        return barrier.run_spec.spec.id in self._scheduler.plugins["shuffle"].active_shuffles

    def _release(self, stale: set[TaskState]) -> None:
        self._scheduler.transitions({ts.key: "released" for ts in stale}, stimulus())


def _is_of_dask(token: TaskState) -> bool:
    """Dask's own give the number of their run."""
    return token.type == "int"
