"""The owner's part: it restores what was saved, and then saves each change within a second."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import secrets
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jobqueue_core.batch.request import JobRequest
from jobqueue_core.costs import Bill, report_as_json, report_from_json
from jobqueue_core.dask_features import Feature
from jobqueue_core.detached.campaign import journal, restoring
from jobqueue_core.detached.campaign.besides import Besides
from jobqueue_core.detached.campaign.graph import Graph
from jobqueue_core.detached.campaign.journal import Journal, Save
from jobqueue_core.detached.campaign.tally import Tally
from jobqueue_core.detached.files import ClusterFiles, Record
from jobqueue_core.detached.service import Served
from jobqueue_core.errors import ConfigError, JobqueueError, abbreviated
from jobqueue_core.fleet import Fleet
from jobqueue_core.host.executor import SerialExecutor
from jobqueue_core.host.folder import is_gone, make_private_folder, patiently
from jobqueue_core.results import StoreKeys

SAVING = Feature(
    "a detached cluster's work ends with its process",
    {
        "scheduler:extensions.publish.datasets": "What is published.",
        "scheduler:handlers.publish_put": "Patched, to answer once the dataset is saved.",
        "scheduler:handlers.publish_delete": "The same, or it could come back after a crash.",
        "scheduler:handlers.register_scheduler_plugin": "Patched, to keep the plugin.",
        "scheduler:handlers.variable_set": "Patched, to say that it cannot be saved.",
        "scheduler:handlers.queue_create": "The same.",
        "scheduler:extensions.events._events": "Which events are set.",
        "scheduler:handlers.set_metadata": "Patched, to hear what has changed.",
        "scheduler:task_metadata": "What that has set.",
        "scheduler:worker_plugins": "The plugins that every worker gets.",
        "scheduler:nanny_plugins": "And every nanny.",
        "scheduler:client_desires_keys": "Patched, to hear what belongs to the campaign.",
        "scheduler:new_task": "Makes a saved task anew.",
        "scheduler:_apply_annotations": "Gives it its resources, retries and restrictions.",
        "distributed.spans:SpansSchedulerExtension.observe_tasks": "Workers' metrics need a span.",
        "scheduler:generation": "Keeps later tasks behind the saved ones.",
        "distributed.protocol.serialize:Serialized": "A dataset or an error, unopened.",
        "dask._task_spec:Task": "Stands for scattered data that is lost.",
    },
)

_BETWEEN_SAVES = 0.5
# What was spent is saved after this fraction of the owner's age, within these seconds.
_SPENDING_FRACTION, _FASTEST_SPENDING, _SLOWEST_SPENDING = 0.01, 1, 60
# The journal is written anew when it has grown by this factor, and by at least these bytes.
_GROWTH, _WORTH_REPLACING = 3, 2**23
_AFTER_AN_ERROR, _TO_SAVE_A_DATASET, _BETWEEN_HISTORIES = 10, 60, 600


class Campaign:
    """There is no journal until something has been published, or given to ``fire_and_forget``."""

    def __init__(
        self, files: ClusterFiles, order: dict[str, Any], is_owner: Callable[[], bool]
    ) -> None:
        """``order`` is what a later caller needs to start it again."""
        self._files, self._order, self._is_owner = files, order, is_owner
        self._saved = None if is_gone(files.journal) else journal.read(files.journal)
        self.exists = self._saved is not None
        self._facts = dict(self._saved.facts) if self._saved else {}
        if self._saved:
            restoring.check_python(self._saved)
        self._journal, self._thread = Journal(files.journal), SerialExecutor("jobqueue campaign")
        self._graph: Graph | None = None
        self._replace_at: float = 0
        self._began = self._spending_saved_at = self._history_saved_at = time.monotonic()
        self._told: set[str] = set()
        self._is_frozen = False
        self._unused: list[str] = []
        """Files of the store that only the last save still needs."""
        self.problem = ""
        """Why the last save failed, if it did."""

    # As the cluster starts

    def store_keys(self, first_pool: JobRequest) -> StoreKeys:
        """A folder that no ledger knows of, since a watchdog would remove it."""
        store = self._facts.get("store")
        if not store or _is_anothers(Path(store["folder"])):
            folder = first_pool.park_folder.with_name(f"jobqueue-{first_pool.pool_id}-campaign")
            store = self._facts["store"] = {"folder": str(folder), "secret": secrets.token_hex(32)}
        keys = self._keys = StoreKeys(Path(store["folder"]), bytes.fromhex(store["secret"]))
        self._files.write(Record.STORE, {"folder": store["folder"]})
        return keys

    def before_jobs(self, bill: Bill, fleets: Sequence[Fleet]) -> None:
        if report := self._facts.get("report"):
            bill.go_on_from(report_from_json(report | {"history": self._facts["history"]}))
        given, in_force = self._facts.get("limit", (bill.limit, bill.limit))
        self._limit_given = given if bill.limit is None else bill.limit
        if self._limit_given == given:  # Otherwise the user has given another.
            bill.set_limit(in_force)
        for fleet in fleets if self._saved else ():
            fleet.wait_for_work()

    async def start(self, served: Served) -> None:
        self._served, scheduler = served, served.cluster.scheduler
        self._tally = Tally(scheduler, served.workload, self._facts.get("tally", {}))
        self._one_at_a_time = asyncio.Lock()
        if not served.features.has(SAVING):
            if self._saved:
                raise restoring.refusal(self._saved, "this Dask lacks what that takes")
            return
        self._graph = Graph(
            scheduler,
            served.lasting,
            served.workload,
            served.lessons,
            self._tally,
            self._cannot_save,
        )
        self._besides = Besides(scheduler, served.targets, self._cannot_save, self._saved_soon)
        files = await self._thread.run(self._files_in_store)
        self._facts["starting"] = {call[1]["pool"][0]: repr(call) for call in served.targets()}
        if saved := self._saved:
            if saved.results and not served.lasting.can_adopt:
                why = "its results cannot be read with park_limit=0, or with this Dask"
                raise restoring.refusal(saved, why)
            await self._restore(saved, files)
            self._saved = None
        await self.save()
        self._unused += files - served.lasting.files_in_use()
        self._saving = asyncio.ensure_future(self._save_forever())

    async def _restore(self, saved: journal.Saved, files: set[str]) -> None:
        served, (python, path) = self._served, saved.facts.get("path", ("", []))
        if python == sys.executable:
            sys.path[:0] = [entry for entry in path if entry not in sys.path]
        try:
            await self._besides.restore(saved.parts)
            loaded = restoring.Restoring(saved)
        except Exception as error:
            raise restoring.refusal(saved, f"it cannot be loaded ({error!r:.300})") from error
        before, now = saved.facts["starting"], self._facts["starting"]
        for method, keywords in loaded.targets:
            if any(now[pool] != before.get(pool) for pool in keywords["pool"] if pool in now):
                continue  # The user has changed n_workers.
            try:
                getattr(served.cluster, method)(**keywords)
            except ConfigError as error:  # The user has changed the pools.
                served.log.warn(f"The campaign's last {method}() no longer holds. {error}")
        for fleet in served.fleets:
            fleet.wait_for_work()
        self._tally.restored(loaded.carry_out(served.cluster.scheduler, served.lasting, files))
        if served.lessons:
            served.lessons.go_on_from(loaded.needs_of_tasks, loaded.needs_of_kinds)
        if (
            purged := {result[0] for n, result in saved.results.items() if n not in saved.forgotten}
            - files
        ):
            served.log.warn(
                f"{len(purged)} of the campaign's files in {self._keys.folder} have been deleted. "
                "What is still needed of their results is computed again."
            )

    def _files_in_store(self) -> set[str]:
        folder, store, files = self._keys.folder, self._facts["store"], set()
        try:
            files = set(patiently(lambda: os.listdir(folder)))
        except OSError as error:
            # A site that purges files takes our folder too, but leaves its own.
            is_purged = (
                isinstance(error, FileNotFoundError)
                and os.path.isdir(folder.parent)
                and store.get("mount") in (None, _mount_point_of(folder))
            )
            if self._saved and self._saved.results and not is_purged:
                raise JobqueueError(
                    f"The campaign's results cannot be read just now: {error}. Nothing has been "
                    "deleted. Try again later. If they are gone for good, run: "
                    f"mkdir -p -m 700 {shlex.quote(str(folder))}"
                ) from error
            with contextlib.suppress(OSError):  # The first write tries again, and tells.
                if self._served.options.park_limit != 0:
                    make_private_folder(folder)
        store["mount"] = _mount_point_of(folder)
        return files

    # While it runs

    def figures(self) -> dict[str, Any]:
        has_work = bool(self._graph and self._graph.has_work())
        return self._tally.figures() | {
            "has_work": has_work,
            "bytes": self._served.lasting.bytes_used,
        }

    async def freeze(self) -> None:
        """Before the close, which makes Dask let go of tasks."""
        await self.save()
        self._is_frozen = True

    def close(self) -> None:
        """After it, when all that was spent is known."""
        if self._graph and self.exists and self._replace_at:
            with contextlib.suppress(OSError):
                save = Save({"facts": self._spending()})
                self._thread.submit(self._write, save, False).result()
        self._journal.close()

    async def save(self) -> None:
        async with self._one_at_a_time:
            graph, served = self._graph, self._served
            if not graph or self._is_frozen or served.cluster.status.name != "running":
                return
            try:
                self._retry_given_up()
                self._unused += served.lasting.take_unused()
                self.exists |= graph.has_roots or self._besides.has_datasets
                has_changes = graph.has_changes or self._besides.has_changes
                if not self.exists:
                    graph.start_over()
                elif has_changes or self._spending_is_due() or not self._replace_at:
                    await self._save_changes(graph)
            except Exception as error:  # Not even a bug of ours may end the saving in silence.
                logging.getLogger("jobqueue").debug("Cannot save", exc_info=error)
                why = error if isinstance(error, OSError) else repr(error)
                self.problem = f"The campaign cannot be saved in {self._files.path}: {why}."
                self._say_once(f"{self.problem} It is tried again.")
                self._replace_at = 0
            else:
                self.problem, unused, self._unused = "", self._unused, []
                served.lasting.remove(unused)
            graph.save_has_ended()

    async def _save_changes(self, graph: Graph) -> None:
        is_whole = self._journal.size >= self._replace_at
        if is_whole:
            graph.start_over()
            self._besides.start_over()
        save = Save({"facts": {}})
        while True:  # A dataset that is saved must have all of its tasks.
            for add in graph.new_tasks(save):
                await self._thread.run(add)
            if not graph.has_roots:
                break
        self._besides.changes(save)
        for _ in graph.changes(save):
            await asyncio.sleep(0)
        kinds = self._served.lessons.of_kinds() if self._served.lessons else {}
        facts = {
            "needs": {name: needs.to_save() for name, needs in kinds.items()},
            "numbered": graph.ever_numbered,
            "store": self._facts["store"],
            "starting": self._facts["starting"],
            "tally": self._tally.to_save(),
            "path": [sys.executable, sys.path[:]],
        }
        if is_whole or self._spending_is_due():
            is_due = time.monotonic() - self._history_saved_at >= _BETWEEN_HISTORIES
            facts |= self._spending(with_history=is_whole or is_due)
        save.index["facts"] = {
            n: v for n, v in facts.items() if is_whole or v != self._facts.get(n)
        }
        self._facts |= facts
        await self._thread.run(self._write, save, is_whole)
        if is_whole:
            self._replace_at = _GROWTH * self._journal.size + _WORTH_REPLACING

    def _write(self, save: Save, is_whole: bool) -> None:
        if not self._is_owner():
            raise PermissionError("another process has taken its place")
        if is_whole:
            self._files.write(Record.SAVED_ORDER, self._order)
            self._journal.replace(save)
        else:
            self._journal.append(save)

    def _spending_is_due(self) -> bool:
        now = time.monotonic()
        pause = max(
            _FASTEST_SPENDING, min(_SPENDING_FRACTION * (now - self._began), _SLOWEST_SPENDING)
        )
        bill = self._served.bill
        has_jobs = any(fleet.summary().live_jobs for fleet in self._served.fleets)
        has_new_limit = [self._limit_given, bill.limit] != self._facts.get("limit")
        return has_new_limit or (
            now - self._spending_saved_at >= (pause if has_jobs else _SLOWEST_SPENDING)
        )

    def _spending(self, *, with_history: bool = True) -> dict[str, Any]:
        self._spending_saved_at, bill = time.monotonic(), self._served.bill
        report = report_as_json(bill.report(self._files.name))
        history = report.pop("history")  # It is most of the report.
        facts = {"report": report, "limit": [self._limit_given, bill.limit]}
        if with_history:
            facts["history"], self._history_saved_at = history, time.monotonic()
        return facts

    async def _save_forever(self) -> None:
        while self._graph and not self._is_frozen:
            await asyncio.sleep(_AFTER_AN_ERROR if self.problem else _BETWEEN_SAVES)
            await self.save()
            for ts, why in self._graph.unstorable():
                self._say_once(
                    f"Published results of {abbreviated(ts.prefix.name)} cannot be saved: "
                    f"{why}. They are computed again when the campaign resumes."
                )

    def _retry_given_up(self) -> None:
        """Nobody holds their futures, so a pool that goes on again takes them by itself."""
        served = self._served
        if served.workload.given_up and not any(f.summary().stop_reason for f in served.fleets):
            served.workload.given_up.retry(JobqueueError)

    async def _saved_soon(self) -> None:
        await asyncio.wait([asyncio.ensure_future(self.save())], timeout=_TO_SAVE_A_DATASET)

    def _cannot_save(self, what: str) -> None:
        self._say_once(
            f"{what} cannot be saved. It is lost if this cluster rests or moves to another job."
        )

    def _say_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            self._served.log.warn(message)


def _is_anothers(folder: Path) -> bool:
    """After a purge, another account could have made a folder of that name."""
    try:
        return folder.lstat().st_uid != os.getuid()
    except OSError:
        return False


def _mount_point_of(folder: Path) -> str:
    """That of a file system which is not mounted is only a folder of another."""
    return str(next(filter(os.path.ismount, folder.resolve().parents), ""))
