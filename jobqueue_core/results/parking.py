"""Has workers write results into the store, and makes Dask count on them there.

When the last worker that holds a parked result goes, for whatever reason, a stand-in takes its
place among the result's holders, so that Dask neither computes it again nor fails it. When a worker
has fetched it, the stand-in steps back. The file stays until Dask releases the result, so it is
written once, however many jobs come and go.

A result that Dask has released is *retained* for as long as what was made from it is not safe. If
Dask needs it to make that again, it is back at once. So a long chain of steps never starts from its
beginning.

The stand-in is never among the Dask scheduler's workers: nothing counts it, shows it, or sends it a
task, a plugin or a shuffle. Its address is the Dask scheduler's own, which every node can reach.
"""

from __future__ import annotations

import math
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from jobqueue_core.dask_features import Feature
from jobqueue_core.results.in_workers.scattering import UNUSED
from jobqueue_core.results.in_workers.writing import FAILED, NO_ROOM, UNPICKLABLE
from jobqueue_core.results.store import Store
from jobqueue_core.results.tokens import is_barrier, is_token
from jobqueue_core.tasks import stimulus

PARKING = Feature(
    "results are lost when no other job can take them",
    {
        "scheduler:add_replica": "Patched, so that a worker takes a result over from the disk.",
        "scheduler:remove_replica": "Patched, so that the disk takes it over from the last worker.",
        "scheduler:update_data": "Patched, since scattering can give a key a new value.",
        "scheduler:handlers.update_data": "The same.",
        "scheduler:handlers.gather": "Patched, to give parked results to clients.",
        "scheduler:_TRANSITIONS_TABLE": "Patched, to bring back a result that was retained.",
        "scheduler:_add_to_memory": "Tells those who wait for it.",
        "scheduler:handlers.retire_workers": "Patched, to park what no other worker can take.",
        "scheduler:rpc": "Asks a worker to write.",
        "scheduler:transitions": "Releases a result whose file is damaged.",
        "distributed.worker:get_data_from_worker": "Patched, so that workers read the files.",
        "distributed.protocol.core:dumps": "Gives a result's frames.",
        "distributed.protocol.core:loads": "Reads them, and can leave the result serialized.",
        "distributed.protocol.utils:pack_frames_prelude": "Notes their lengths.",
        "distributed.protocol.utils:unpack_frames": "Splits a record into its frames.",
        "distributed.utils:ensure_memoryview": "Gives a frame as flat bytes.",
    },
)

# For one request. The worker holds that much in memory meanwhile, even if it had spilled it.
_BATCH_BYTES, _BATCH_KEYS = 2**26, 1000
# Low guesses in bytes per second, for planning: through the owner, from a node, and from all.
_OWNER_RATE, NODE_RATE, _DISK_RATE = 50e6, 100e6, 1e9
_SLOWEST_RATE = 10e6
# Seconds since the last heartbeat.
_SILENT_AFTER = 10


class Parking(SchedulerPlugin):
    """Parks the results of all pools."""

    def __init__(self, scheduler: Scheduler, address: str, store: Store, off: str) -> None:
        """Workers reach the Dask scheduler at ``address``. ``off`` is why nothing is parked."""
        self._scheduler, self._store, self._off = scheduler, store, off
        self._nbytes: dict[Key, int] = {}
        self._parked_nbytes = 0
        """By Dask's count, as `WorkerState.nbytes` is."""
        self.refused: dict[Key, str] = {}
        self.given_back: set[Key] = set()
        """To be written again once there is room. Whoever does that empties it."""
        self.retained: OrderedDict[Key, float] = OrderedDict()
        """With the time at which to see whether each is still needed."""
        self._is_direct = False
        """Whether the last worker to write saw the folder."""
        self.stand_in = None if off else self._install(address)

    def has(self, ts: TaskState) -> bool:
        return ts.key in self._store.place_of

    def has_or_will(self, ts: TaskState) -> bool:
        return self.has(ts) or self._store.is_arriving(ts.key)

    def obstacle(self) -> str:
        """Why not all that the workers hold could be parked now. Empty if it could."""
        if self._off or self._store.failure:
            return self._off or self._store.failure
        if self.unparked_bytes() > self._store.room():
            return self._store.lack_of_room
        return next(iter(self.refused.values()), "")

    def unparked_bytes(self) -> int:
        on_workers = sum(ws.nbytes for ws in self._scheduler.workers.values())
        only_on_disk = self.stand_in.nbytes if self.stand_in else 0
        return max(0, on_workers - (self._parked_nbytes - only_on_disk))

    def seconds_needed(self) -> float:
        unparked = self.unparked_bytes()
        if not self._is_direct or not unparked:
            return unparked / _OWNER_RATE
        on_nodes: Counter[str] = Counter()
        for ws in self._scheduler.workers.values():
            on_nodes[ws.host] += ws.nbytes
        return max(min(unparked, max(on_nodes.values())) / NODE_RATE, unparked / _DISK_RATE)

    async def park(self, address: str, results: Collection[TaskState]) -> bool:
        """For a worker that must leave. Returns whether another attempt could park more."""
        if self._off:
            return False
        # What cannot be computed again goes first, and then as many as possible.
        results = sorted(results, key=lambda ts: (not cannot_be_made_again(ts), ts.get_nbytes()))
        self.give_back(sum(ts.get_nbytes() for ts in results) - self._store.room())
        again = any(self._store.is_arriving(ts.key) for ts in results)
        return bool(await self.write(address, results)) or again

    async def write(
        self,
        address: str,
        results: Sequence[TaskState],
        worth: Callable[[TaskState], float] | None = None,
    ) -> list[TaskState]:
        """Write what fits. Returns those that the worker failed to answer for.

        For insurance, ``worth`` gives the most bytes that each is worth writing.
        """
        store, unanswered = self._store, []
        for batch in _batches(results):
            is_optional = worth is not None and all(worth(ts) < math.inf for ts in batch)
            room = store.room(for_insurance=is_optional)
            if not (batch := self._still_to_park(batch, room)):
                continue
            wanted = {ts: worth(ts) if worth else math.inf for ts in batch}
            codes = await self._ask_to_write(address, wanted, room)
            if codes is None:
                return [ts for ts in results if not self.has(ts)]
            unanswered += [ts for ts in batch if ts.key not in codes]
            self._note_refusals(batch, codes, is_insurance=worth is not None)
            if FAILED in codes.values():
                freed = self.give_back(-store.room(for_insurance=True))
                return [ts for ts in results if not self.has(ts)] if freed else []
        return unanswered

    async def _ask_to_write(
        self, address: str, worth: dict[TaskState, float], room: float
    ) -> dict[Key, int] | None:
        """How it went for each result that the worker has. None if there was no answer."""
        store, outcomes = self._store, None
        estimate = sum(ts.get_nbytes() for ts in worth)
        wanted = [(ts.key, most) for ts, most in worth.items()]
        unique = [ts.key for ts in worth if cannot_be_made_again(ts)]
        write = store.begin(address, [ts.key for ts in worth], estimate, room)
        try:
            with store.telling_if_slow(estimate / _SLOWEST_RATE, lambda: self._is_alive(address)):
                worker = self._scheduler.rpc(address)
                reply = await worker.jobqueue_park(wanted=wanted, unique=unique, **write.terms)
            outcomes, self._is_direct = reply["outcomes"], reply["is_direct"]
        except Exception:  # It has gone, or has only just joined and lacks our plugin.
            return None
        finally:
            for key in store.finish(write, outcomes):
                if key not in self.retained:
                    self.count_as_parked(self._scheduler.tasks[key])
        return {key: code for key, (code, *_) in outcomes}

    def _note_refusals(
        self, batch: Sequence[TaskState], codes: dict[Key, int], *, is_insurance: bool
    ) -> None:
        for ts in batch:
            if ts.state == "memory" and codes.get(ts.key) == UNPICKLABLE:
                self.refused[ts.key] = "some of them cannot be pickled"
            elif ts.state == "memory" and codes.get(ts.key) == NO_ROOM and not is_insurance:
                self.refused[ts.key] = self._store.lack_of_room  # It is larger than Dask thinks.

    def give_back(self, nbytes: float) -> bool:
        """Delete insurance until that much room has been made. Returns whether any has."""
        store, tasks, staying = self._store, self._scheduler.tasks, self._scheduler.running
        if nbytes <= 0:
            return False
        used, keys = (
            store.used,
            sorted(store.place_of, key=lambda k: cannot_be_made_again(tasks[k])),
        )
        for key in [*self.retained, *keys]:
            if used - store.used >= nbytes:
                break
            if key in self.retained or not staying.isdisjoint(tasks[key].who_has or ()):
                self.forget(key)
                self.given_back.add(key)
        return store.used < used

    def forget(self, key: Key) -> None:
        self.refused.pop(key, None)
        self.retained.pop(key, None)
        self._parked_nbytes -= self._nbytes.pop(key, 0)
        self._store.drop(key)

    def count_as_parked(self, ts: TaskState) -> None:
        self._nbytes[ts.key] = ts.get_nbytes()
        self._parked_nbytes += ts.get_nbytes()

    def _is_alive(self, address: str) -> bool:
        """One that is suspended, or whose task holds the GIL, is slow whatever the disk does."""
        ws = self._scheduler.workers.get(address)
        return ws is not None and time.time() - ws.last_seen < _SILENT_AFTER

    def _still_to_park(self, batch: Sequence[TaskState], room: float) -> list[TaskState]:
        chosen = []
        for ts in batch:
            taken = self.has_or_will(ts) or ts.key in self.refused
            if ts.state == "memory" and not taken and ts.get_nbytes() <= room:
                room -= ts.get_nbytes()
                chosen.append(ts)
        return chosen

    # Following the Dask scheduler

    def _install(self, address: str) -> WorkerState:
        scheduler: Any = self._scheduler
        stand_in = WorkerState(
            address=address,
            status=Status.paused,
            pid=0,
            name="parked on disk",
            memory_limit=0,
            local_directory=str(self._store.folder),
            nanny=None,
            server_id=stimulus(),
            scheduler=scheduler,
        )
        stand_in.metrics = {"memory": 0}  # The dashboard's page of a task shows its holders.
        add, remove = scheduler.add_replica, scheduler.remove_replica
        table = scheduler._TRANSITIONS_TABLE
        to_waiting = table["released", "waiting"]

        def add_replica(ts: TaskState, ws: WorkerState) -> None:
            add(ts, ws)
            if ws is not stand_in and stand_in in (ts.who_has or ()):
                remove(ts, stand_in)

        def remove_replica(ts: TaskState, ws: WorkerState) -> None:
            if self.has(ts) and ts.who_has == {ws}:
                add(ts, stand_in)
            remove(ts, ws)

        def released_to_waiting(state: Any, key: Key, cause: str) -> Any:
            if key not in self.retained or key not in self._store.place_of:
                return to_waiting(state, key, cause)
            del self.retained[key]
            ts, next_steps, to_clients = scheduler.tasks[key], {}, {}  # type: ignore[var-annotated]
            ts.waiters = {each for each in ts.dependents if each.state == "waiting"}
            scheduler._add_to_memory(ts, stand_in, next_steps, to_clients, None, ts.type)
            self.count_as_parked(ts)
            for source in ts.dependencies:
                if source.state == "released":  # Dask may be about to compute it for another.
                    next_steps.pop(source.key, None)
            return next_steps, to_clients, {}

        scheduler.add_replica, scheduler.remove_replica = add_replica, remove_replica
        scheduler._TRANSITIONS_TABLE = table | {("released", "waiting"): released_to_waiting}
        after_scatter(scheduler, self.forget)  # Under a name that is in use, it may be a new value.
        scheduler.add_plugin(self, name="jobqueue-parking")
        return stand_in

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if start == "memory" and finish == "released" and self._is_worth_retaining(key):
            self._parked_nbytes -= self._nbytes.pop(key, 0)
            self.retained[key] = time.monotonic()
        elif (start == "memory" and finish != "memory") or key in self.retained:
            self.forget(key)

    def _is_worth_retaining(self, key: Key) -> bool:
        """If it is released although it is wanted, it is meant to be computed again."""
        ts = self._scheduler.tasks[key]
        is_consumed = ts.dependents and not (ts.waiters or ts.who_wants)
        stands_for_files = is_barrier(key) and ts.type != "int"
        is_whole = stands_for_files or not is_token(ts)
        return bool(
            self.has_or_will(ts) and is_consumed and is_whole and not cannot_be_made_again(ts)
        )

    def remove_worker(self, scheduler: Scheduler, worker: str, **details: Any) -> None:
        self._store.writer_left(worker)


def cannot_be_made_again(ts: TaskState) -> bool:
    return not ts.run_spec or ts.has_lost_dependencies


def free_on_worker(scheduler: Scheduler, ws: WorkerState, key: Key) -> None:
    """For a copy that Dask no longer counts, and so would never tell the worker to drop."""
    order = {"op": "free-keys", "keys": [key], "stimulus_id": UNUSED + stimulus()}
    scheduler.worker_send(ws.address, order)


def after_scatter(scheduler: Any, then: Callable[[Key], None]) -> None:
    update = scheduler.update_data

    def update_data(**scattered: Any) -> None:
        update(**scattered)
        for key in scattered["who_has"]:
            then(key)

    scheduler.update_data = scheduler.handlers["update_data"] = update_data


def _batches(results: Sequence[TaskState]) -> Iterator[list[TaskState]]:
    batch: list[TaskState] = []
    size = 0
    for ts in results:
        if batch and (size + ts.get_nbytes() > _BATCH_BYTES or len(batch) >= _BATCH_KEYS):
            yield batch
            batch, size = [], 0
        batch.append(ts)
        size += ts.get_nbytes()
    yield batch
