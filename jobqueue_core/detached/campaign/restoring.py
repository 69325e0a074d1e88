"""Puts a saved campaign's tasks into a new Dask scheduler, which has no worker or client yet."""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

from dask.typing import Key
from dask.utils import stringify
from distributed.scheduler import TaskState

from jobqueue_core.detached.campaign import journal
from jobqueue_core.detached.campaign.besides import from_plain
from jobqueue_core.detached.campaign.graph import DETACHED
from jobqueue_core.detached.campaign.journal import Saved
from jobqueue_core.detached.campaign.lost_values import LOST, task_for_lost_value
from jobqueue_core.detached.files import error_named
from jobqueue_core.errors import JobqueueError
from jobqueue_core.results import PUBLISHED, Lasting, is_barrier, tokens_of
from jobqueue_core.tasks import Needs, stimulus, walk

# By this call cloudpickle rebuilds a function from its bytecode.
_BYTECODE = b"_make_function"

Description = tuple[Key, Any, Any, dict[str, Any] | None]
"""A task's key, Dask's ``Task``, its priority and its annotations."""


def refusal(saved: Saved, why: str) -> JobqueueError:
    def in_words(versions: dict[str, str]) -> str:
        return "Python {python}, dask {dask} and distributed {distributed}".format(**versions)

    return JobqueueError(
        f"The campaign cannot be resumed: {why}. It was saved with {in_words(saved.versions)}, and "
        f"this is {in_words(journal.these_versions())}. Nothing has been deleted. Resume it in the "
        "environment that started it, or discard it with `jobqueue stop`."
    )


def check_python(saved: Saved) -> None:
    """Another Python's bytecode would load, and then crash or compute anything."""
    pickles = [*(pickled for _, pickled in saved.tasks), *saved.parts.values()]
    is_other = saved.versions["python"] != journal.these_versions()["python"]
    if is_other and any(_BYTECODE in pickled for pickled in pickles):
        raise refusal(saved, "its functions were compiled by another Python")


class Restoring:
    """Loads everything first, so that a refusal changes nothing."""

    def __init__(self, saved: Saved) -> None:
        self._saved = saved
        self._described: dict[Key, tuple[int, Description]] = {}
        ends = [*(first for first, _ in saved.tasks[1:]), saved.facts.get("numbered")]
        for (first, pickled), end in zip(saved.tasks, ends, strict=False):
            if end and saved.forgotten.issuperset(range(first, end)):
                continue  # They may need a module that the user has since deleted.
            for number, description in enumerate(pickle.loads(pickled), first):
                key, spec = description[:2]
                if spec is not None and not isinstance(spec.dependencies, frozenset | set):
                    raise TypeError(f"this Dask misreads the task {key!r}")
                if number not in saved.forgotten:
                    self._described[key] = number, description
        names = (name for name in saved.parts if name.startswith("datasets/"))
        self._datasets = [pickle.loads(saved.parts[name]) for name in names]
        self.targets = pickle.loads(saved.parts["targets"]) if "targets" in saved.parts else []
        self.needs_of_tasks = {
            key: Needs.from_saved(saved.needs[number])
            for key, (number, _) in self._described.items()
            if number in saved.needs
        }
        kinds = saved.facts.get("needs", {})
        self.needs_of_kinds = {name: Needs.from_saved(each) for name, each in kinds.items()}

    def carry_out(
        self, scheduler: Any, lasting: Lasting, files: Collection[str]
    ) -> list[TaskState]:
        """``files`` are those that the store still has. Returns the tasks that have failed."""
        saved, described = self._saved, self._described
        wanted = {DETACHED: [key for key, (n, _) in described.items() if n in saved.detached]}
        for name, keys, value in self._datasets:
            scheduler.extensions["publish"].datasets[name] = {
                "data": from_plain(value),
                "keys": keys,
            }
            wanted[PUBLISHED + stringify(name)] = [key for key in keys if key in described]
        roots = {key for keys in wanted.values() for key in keys}
        tasks = self._make_tasks(scheduler, roots, files)
        stored = self._stored(tasks, files)
        wanted_tasks, failed = [tasks[key] for key in roots], []
        needed = _behind(wanted_tasks, lambda ts: ts in stored or bool(self._failure_of(ts)))
        for_a_retry = _behind(wanted_tasks, stored.__contains__) if saved.failed else needed
        for ts in tasks.values():
            if ts not in needed:
                ts.set_nbytes(0)  # It has been done.
            if ts in for_a_retry and ts in stored:
                lasting.adopt(ts, stored[ts])
                continue
            is_lost = ts.run_spec is None
            if is_lost:
                ts.run_spec = task_for_lost_value(ts.key)
            error = {"text": LOST, "class": "JobFailedError"} if is_lost else self._failure_of(ts)
            if ts in needed and error:
                failed.append(_blamed(ts, error))
        for ts in for_a_retry:
            if is_barrier(ts.key):
                sizes = saved.shuffles.get(described[ts.key][0], {})
                is_used = any(token in stored for token in tokens_of(ts))
                lasting.adopt_shuffle(ts, {n: sizes[n] for n in sizes if is_used and n in files})
        for client, keys in wanted.items():
            scheduler.client_desires_keys(keys, client)
        scheduler.transitions({ts.key: "erred" for ts in failed}, stimulus())
        to_run = [tasks[key] for key in roots if tasks[key].state == "released"]
        to_run.sort(key=lambda ts: ts.priority or (), reverse=True)
        scheduler.transitions({ts.key: "waiting" for ts in to_run}, stimulus())
        return failed

    def _make_tasks(
        self, scheduler: Any, roots: Iterable[Key], files: Collection[str]
    ) -> dict[Key, TaskState]:
        tasks: dict[Key, TaskState] = {}
        annotations: dict[str, dict[Key, Any]] = defaultdict(dict)
        inputs: dict[TaskState, Collection[Key]] = {}
        ahead = list(roots)
        while ahead:
            if (key := ahead.pop()) not in tasks:
                _, (_, spec, priority, notes) = self._described.get(
                    key, (0, (key, None, None, None))
                )
                ts = tasks[key] = scheduler.new_task(key, spec, "released")
                ts.priority = priority or (0, 0, 0)
                scheduler.generation = max(scheduler.generation, int(ts.priority[1]))
                for name, value in (notes or {}).items():
                    annotations[name][key] = value
                inputs[ts] = spec.dependencies if spec else ()
                if self._result_of(key, files):  # Dask may have forgotten what it was made from.
                    known = [each for each in inputs[ts] if each in self._described]
                    ts.has_lost_dependencies, inputs[ts] = len(known) < len(inputs[ts]), known
                ahead += inputs[ts]
        for ts, keys in inputs.items():
            for key in keys:
                ts.add_dependency(tasks[key])
        scheduler._apply_annotations(tasks.values(), annotations)
        if spans := scheduler.extensions.get("spans"):
            spans.observe_tasks(tasks.values(), code=(), span_metadata={})
        return tasks

    def _result_of(self, key: Key, files: Collection[str]) -> Any:
        result = key in self._described and self._saved.results.get(self._described[key][0])
        return result if result and result[0] in files else None

    def _stored(self, tasks: dict[Key, TaskState], files: Collection[str]) -> dict[TaskState, Any]:
        saved = self._saved
        stored = {
            ts: result for key, ts in tasks.items() if (result := self._result_of(key, files))
        }
        for ts in (ts for ts in tasks.values() if is_barrier(ts.key)):
            # A killed input leaves a name with no file. If one is needed, its reader will say so.
            names = saved.shuffles.get(self._described[ts.key][0], ())
            if not any(name in files for name in names):  # It must start again.
                for each in tokens_of(ts):
                    stored.pop(each, None)
        return stored

    def _failure_of(self, ts: TaskState) -> dict[str, Any] | None:
        return (
            self._saved.failed.get(self._described[ts.key][0])
            if ts.key in self._described
            else None
        )


def _behind(roots: Iterable[TaskState], is_last: Callable[[TaskState], bool]) -> set[TaskState]:
    """These and all that they depend on, but nothing beyond one that ``is_last``."""
    return set(walk(roots, lambda ts: () if is_last(ts) else ts.dependencies))


def _blamed(ts: TaskState, error: dict[str, Any]) -> TaskState:
    ts.exception_blame, ts.exception_text = ts, error["text"]
    if error.get("pickle"):
        ts.exception, ts.traceback = map(from_plain, pickle.loads(error["pickle"]))
    else:
        ts.exception = pickle.dumps(error_named(error["class"], error["text"]))  # type: ignore[assignment]
    return ts
