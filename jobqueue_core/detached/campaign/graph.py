"""Follows the campaign's tasks in the Dask scheduler, and tells what has changed about them."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

import cloudpickle
from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState

from jobqueue_core.detached.campaign.besides import as_plain
from jobqueue_core.detached.campaign.journal import Save
from jobqueue_core.detached.campaign.lost_values import stands_for_lost_value
from jobqueue_core.detached.campaign.tally import Tally
from jobqueue_core.results import PUBLISHED, Lasting, after_scatter, after_wanting
from jobqueue_core.tasks import Lessons, Workload

DETACHED = "fire-and-forget"
KEEPER = "jobqueue-campaign"
"""It wants what that client does. Dask's own lets go of a task that fails for want of a job."""

_TASKS_PER_PICKLE, _CHANGES_PER_SLICE = 1000, 5000
# Dask's own notes on a task, which mean nothing to another Dask scheduler.
_NOT_SAVED = {"span", "shuffle_original_restrictions"}
_TOPICS = ("results", "failed", "detached", "needs")
_OUR_ERRORS = (b"jobqueue_core.errors", b"jobqueue_core.tasks")


class Graph(SchedulerPlugin):
    """A task belongs to the campaign once a dataset or ``fire_and_forget`` rests on it."""

    def __init__(
        self,
        scheduler: Scheduler,
        lasting: Lasting,
        workload: Workload,
        lessons: Lessons | None,
        tally: Tally,
        cannot_save: Callable[[str], None],
    ) -> None:
        self._scheduler, self._lasting, self._workload = scheduler, lasting, workload
        self._lessons, self._tally, self._cannot_save = lessons, tally, cannot_save
        self.numbers: dict[TaskState, int] = {}
        self.ever_numbered = 0
        self._roots: list[TaskState] = []
        """Those whose graphs have yet to be looked at."""
        self._changed: set[TaskState] = set()
        self._being_saved: set[TaskState] = set()
        self._forgotten: list[int] = []
        self._ended: list[Key] = []
        self._may_have_work = True
        self._shuffles: dict[Key, dict[str, int]] = {}
        self._said: dict[str, set[int]] = {topic: set() for topic in _TOPICS}
        if lessons:
            lessons.listeners.append(self._needs_changed)
        lasting.follow(self._result_changed)
        after_wanting(scheduler, self._wanted)
        after_scatter(scheduler, self._scattered)
        scheduler.client_desires_keys([], KEEPER)
        scheduler.add_plugin(self, name="jobqueue-campaign")

    @property
    def has_changes(self) -> bool:
        return bool(self._roots or self._changed or self._forgotten)

    @property
    def has_roots(self) -> bool:
        return bool(self._roots)

    def has_work(self) -> bool:
        """Whether a new owner would have any task to run, if this one died now."""
        if self._may_have_work:
            self._may_have_work = any(map(self._is_left_to_do, self._wanted_tasks()))
        return self._may_have_work

    def start_over(self) -> None:
        """The next changes are to say all."""
        self.numbers, self.ever_numbered, self._shuffles = {}, 0, {}
        self._roots, self._changed, self._forgotten = list(self._wanted_tasks()), set(), []
        self._said = {name: set() for name in self._said}

    def new_tasks(self, save: Save) -> Iterator[Callable[[], None]]:
        """Each of these adds some tasks to the save. Call it off the event loop."""
        ahead, self._roots = self._roots, []
        while ahead:
            first = self.ever_numbered
            batch: list[tuple[Any, ...]] = []
            while ahead and len(batch) < _TASKS_PER_PICKLE:
                ts = ahead.pop()
                if ts not in self.numbers and ts.state != "forgotten":
                    self.numbers[ts], self.ever_numbered = (
                        self.ever_numbered,
                        self.ever_numbered + 1,
                    )
                    ahead += ts.dependencies
                    batch.append(_description_of(ts))
                    has_ended = ts.state in ("memory", "erred", "released")
                    if has_ended or ts.who_wants or ts.actor or self._needs_of(ts):
                        self._changed.add(ts)
            if batch:
                yield _adding(save, first, batch)

    def changes(self, save: Save) -> Iterator[None]:
        """Adds them to the save, and yields wherever the event loop may go on."""
        self._being_saved, self._changed = self._changed, set()
        changed = iter(self._being_saved)
        while part := list(itertools.islice(changed, _CHANGES_PER_SLICE)):
            for ts in part:
                if (number := self.numbers.get(ts)) is not None:
                    self._say(save, "results", number, self._lasting.describe(ts))
                    self._say(save, "failed", number, self._failure_of(ts, save))
                    self._say(save, "detached", number, self._is_detached(ts))
                    self._say(save, "needs", number, self._needs_of(ts))
            yield
        shuffles, tasks = self._lasting.shuffle_files(), self._scheduler.tasks
        shuffles = {key: files for key, files in shuffles.items() if tasks[key] in self.numbers}
        for key in shuffles.keys() | self._shuffles.keys():
            if shuffles.get(key) != self._shuffles.get(key) and tasks.get(key) in self.numbers:
                save.index.setdefault("shuffles", {})[self.numbers[tasks[key]]] = shuffles.get(key)
        self._shuffles = shuffles
        save.index["forgotten"], self._forgotten = self._forgotten, []

    def save_has_ended(self) -> None:
        """Also if it has failed: another owner could save no better."""
        self._being_saved = set()

    def unstorable(self) -> Iterator[tuple[TaskState, str]]:
        """Published results that only a worker holds, and why."""
        for key, why in self._lasting.refusals().items():
            ts = self._scheduler.tasks[key]
            if any(each.client_key.startswith(PUBLISHED) for each in ts.who_wants or ()):
                yield ts, why

    def update_graph(self, scheduler: Scheduler, *, keys: Collection[Key], **details: Any) -> None:
        if actor := next((key for key in keys if scheduler.tasks[key].actor), None):
            self._cannot_save(f"An actor, such as {scheduler.tasks[actor].prefix.name},")

    def transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        if start == "released":
            self._tally.passed_over.discard(key)
        elif finish == "released" and self._scheduler.tasks[key].nbytes < 0:
            self._tally.passed_over.add(key)
        if not self._may_have_work and start in ("memory", "erred"):
            self._may_have_work = bool(self._scheduler.tasks[key].who_wants)
        if finish not in ("memory", "erred", "forgotten") and start != "erred":
            return
        ts = self._scheduler.tasks[key]
        if finish == "forgotten":
            if (number := self.numbers.pop(ts, None)) is not None:
                self._forgotten.append(number)
                for said in self._said.values():
                    said.discard(number)
            self._tally.forgotten(ts)
        elif "erred" in (start, finish):
            self._changed.add(ts)
            is_failure = finish == "erred" and ts.exception_blame is ts
            if is_failure and not self._only_lacked_a_job(ts):
                self._tally.failed(ts, time.time())
            elif start == "erred" and (ts.who_wants or key not in self._tally.let_go):
                self._tally.retried(ts)
        if finish in ("memory", "erred") and self._is_detached(ts):
            self._release_soon([key])

    def _wanted(self, keys: Collection[Key], client: str) -> None:
        if client == DETACHED or client.startswith(PUBLISHED):
            tasks = [ts for key in keys if (ts := self._scheduler.tasks.get(key))]
            self._roots += tasks
            self._may_have_work = True
            if client == DETACHED:
                self._scheduler.client_desires_keys([ts.key for ts in tasks], KEEPER)
                self._changed.update(tasks)
                self._release_soon([ts.key for ts in tasks if ts.state in ("memory", "erred")])

    def _release_soon(self, ended: list[Key]) -> None:
        """Before a client can submit them again, but not in the middle of Dask's transitions."""
        if ended and not self._ended:
            self._scheduler.loop.add_callback(self._release_ended)
        self._ended += ended

    def _release_ended(self) -> None:
        keys, self._ended = self._ended, []
        tasks, keeper = self._scheduler.tasks, self._scheduler.clients[KEEPER]
        ended = [ts for key in keys if (ts := tasks.get(key)) in keeper.wants_what and ts]
        ended = [ts for ts in ended if ts.state in ("memory", "erred")]  # Or it has been retried.
        if ended := [ts for ts in ended if not self._only_lacked_a_job(ts)]:
            self._changed.update(ended)
            self._tally.let_go.update(ts.exception_blame.key for ts in ended if ts.exception_blame)
            for client in (DETACHED, KEEPER):  # Dask's keeps one that failed for a dependency.
                self._scheduler.client_releases_keys([ts.key for ts in ended], client)

    def _scattered(self, key: Key) -> None:
        """The value that a resume found to be lost may be back. Dask would keep its error."""
        ts = self._scheduler.tasks[key]
        if stands_for_lost_value(ts.run_spec):
            failed = [each.key for each in ts.dependents if each.exception_blame is ts]
            self._scheduler.stimulus_retry(failed)
            ts.run_spec = ts.exception_blame = ts.exception = None
            self._tally.retried(ts)
            self._result_changed(key)

    def _wanted_tasks(self) -> Iterator[TaskState]:
        for name, client in self._scheduler.clients.items():
            if name == KEEPER or name.startswith(PUBLISHED):
                yield from client.wants_what

    def _is_left_to_do(self, ts: TaskState) -> bool:
        if ts.state == "erred":
            return self._only_lacked_a_job(ts)
        is_unsaved = ts in self._changed or ts in self._being_saved or self._is_detached(ts)
        return ts.state != "memory" or is_unsaved or self._lasting.is_being_stored(ts)

    def _result_changed(self, key: Key) -> None:
        if (ts := self._scheduler.tasks.get(key)) in self.numbers and ts:
            self._changed.add(ts)

    def _needs_changed(self, ts: TaskState | None) -> None:
        if ts and ts in self.numbers:
            self._changed.add(ts)

    def _needs_of(self, ts: TaskState) -> dict[str, float] | None:
        needs = self._lessons.of_task_itself(ts) if self._lessons else None
        return (needs and needs.to_save()) or None

    def _is_detached(self, ts: TaskState) -> bool:
        return ts in self._scheduler.clients[KEEPER].wants_what

    def _only_lacked_a_job(self, ts: TaskState) -> bool:
        return self._workload.given_up.is_why_it_failed(ts)

    def _failure_of(self, ts: TaskState, save: Save) -> dict[str, Any] | None:
        if ts.actor:  # To make it anew would give a wrong state.
            return {
                "text": "This actor was lost when its cluster rested.",
                "class": "JobFailedError",
            }
        if ts.state != "erred" or ts.exception_blame is not ts or self._only_lacked_a_job(ts):
            return None
        text = ts.exception_text or ""
        error: object = ts.exception  # Only one that the owner made is a bare pickle.
        if isinstance(error, bytes) and any(module in error for module in _OUR_ERRORS):
            return {"text": str(cloudpickle.loads(error)), "class": "JobFailedError"}
        pickled = cloudpickle.dumps([as_plain(ts.exception), as_plain(ts.traceback)])
        return {"text": text, "pickle": save.attach(pickled)}

    def _say(self, save: Save, topic: str, number: int, value: object) -> None:
        if value or number in self._said[topic]:
            save.index.setdefault(topic, {})[number] = value
            (self._said[topic].add if value else self._said[topic].discard)(number)


def _description_of(ts: TaskState) -> tuple[Any, ...]:
    notes = ts.annotations and {k: v for k, v in ts.annotations.items() if k not in _NOT_SAVED}
    if notes and "retries" in notes:
        notes["retries"] = ts.retries
    spec = None if stands_for_lost_value(ts.run_spec) else ts.run_spec
    return ts.key, spec, ts.priority, notes or None


def _adding(save: Save, first: int, batch: list[tuple[Any, ...]]) -> Callable[[], None]:
    def add() -> None:
        try:
            pickled = cloudpickle.dumps(batch)
        except Exception:  # Such a task cannot be sent to a worker either.
            pickled = cloudpickle.dumps(list(map(_what_pickles, batch)))
        save.index.setdefault("tasks", []).append([first, save.attach(pickled)])

    return add


def _what_pickles(description: tuple[Any, ...]) -> tuple[Any, ...]:
    try:
        cloudpickle.dumps(description)
    except Exception:
        return description[0], None, description[2], None
    return description
