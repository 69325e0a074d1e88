"""What each pool's workers have: by its options at first, and then by what they say."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import dask.config
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import WorkerState

from jobqueue_core.batch.template import JobTemplate
from jobqueue_core.errors import JobqueueError
from jobqueue_core.fleet import Fleet, JobTime, key_in
from jobqueue_core.host.clock import now
from jobqueue_core.on_nodes import add_nanny_plugin, add_worker_plugin
from jobqueue_core.options.schema import STOCK_WORKER
from jobqueue_core.tasks import in_worker
from jobqueue_core.tasks.needs import CORES, MEMORY, Offer

_PLUGIN_AS_TEXT = Path(in_worker.__file__).read_text()
_AMOUNT = r"""=["']?([0-9.]+(?:e\+?[0-9]+)?)"""
_IN_ARGUMENTS = re.compile(r"--resources[\s=]+(.*?)(?:\s-|$)")
_IN_ENVIRONMENT = re.compile(rf"DASK_DISTRIBUTED__WORKER__RESOURCES__(\w+){_AMOUNT}")
_UNREADABLE = re.compile(r"--preload|--resources.*[$`]|RESOURCES|(^|[\s;])(source|\.)\s", re.M)


class Pool(Protocol):
    """What tasks need to know of one kind of job."""

    name: str
    fleet: Fleet

    @property
    def template(self) -> JobTemplate: ...

    @property
    def can_be_asked(self) -> bool: ...

    @property
    def error(self) -> JobqueueError | None: ...


class Offers(SchedulerPlugin):
    """Also gives each worker of ours its ``MEMORY`` and ``CORES``."""

    def __init__(
        self, scheduler: Scheduler, pools: Sequence[Pool], warn: Callable[[str], None]
    ) -> None:
        self._scheduler, self.pools, self._warn = scheduler, pools, warn
        self._by_id = {pool.template.pool_id: pool for pool in pools}
        self._declared = {pool.name: declared_offer(pool.name, pool.template) for pool in pools}
        self._seen: dict[str, Offer] = {}
        self._of_worker: dict[WorkerState, Offer] = {}
        self._failures_told: set[str] = set()
        self.listeners: list[Callable[[WorkerState, bool], None]] = []
        """Each hears of a worker with a new offer, and whether its pool's has changed too."""

    async def install(self) -> None:
        scheduler: Any = self._scheduler
        add_resources = scheduler.add_resources

        def set_resources(worker: str, resources: dict[str, float] | None = None) -> Any:
            answer = add_resources(worker, resources)
            self._note(scheduler.workers[worker])
            return answer

        scheduler.handlers["set_resources"] = set_resources
        scheduler.add_plugin(self, name="jobqueue-offers")
        await add_worker_plugin(scheduler, "jobqueue-joining", _PLUGIN_AS_TEXT, "Joining")
        await add_nanny_plugin(scheduler, "jobqueue-joining", _PLUGIN_AS_TEXT, "NannyJoining")

    def of_pool(self, pool: Pool) -> Offer:
        if offer := self._seen.get(pool.name):
            return offer
        offer = self._declared[pool.name]
        plugins = self._scheduler.worker_plugins.keys() - {"shuffle"}
        if any(not name.startswith("jobqueue-") for name in plugins):  # The user's own.
            return dataclasses.replace(offer, may_have_more=True)
        return offer

    def in_use(self) -> list[Offer]:
        return [self.of_pool(pool) for pool in self.pools if pool.can_be_asked]

    def of_worker(self, ws: WorkerState) -> Offer:
        return self._of_worker[ws]

    def pool_of(self, ws: WorkerState) -> Pool | None:
        return self._by_id.get(str(ws.name).partition("-")[0])

    def time_of(self, ws: WorkerState) -> JobTime:
        pool = self.pool_of(ws)
        return pool.fleet.time_of(key_in(str(ws.name)), now()) if pool else JobTime()

    def in_same_job(self, ws: WorkerState) -> list[WorkerState]:
        """Those that share its memory on its node, itself included."""
        key = key_in(str(ws.name))
        on_host = self._scheduler.host_info[ws.host]["addresses"] if self.pool_of(ws) else ()
        workers = (self._scheduler.workers[address] for address in on_host)
        return [each for each in workers if key_in(str(each.name)) == key] or [ws]

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        ws, added = scheduler.workers[worker], {}
        if pool := self.pool_of(ws):
            own = {MEMORY: ws.memory_limit or math.inf, CORES: _cores(pool.template) or ws.nthreads}
            given = own | _given_resources(pool.template)
            added = {n: given[n] for n in given if n not in ws.resources and given[n] < math.inf}
            scheduler.add_resources(worker, added)
        scheduler.worker_send(worker, {"op": in_worker.OFFER, "resources": added})
        self._note(ws)

    def remove_worker(self, scheduler: Scheduler, worker: str, **details: Any) -> None:
        for ws in [ws for ws in self._of_worker if ws.address == worker]:
            del self._of_worker[ws]

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == in_worker.SETUP_FAILED and msg["words"] not in self._failures_told:
            self._failures_told.add(msg["words"])
            self._warn(
                f"{msg['words']} in a job that has just started: {msg['error']}. Its tasks run "
                "without that plugin. The job's log has the traceback."
            )

    def _note(self, ws: WorkerState) -> None:
        pool = self.pool_of(ws)
        offer = self._of_worker[ws] = Offer(
            pool=pool.name if pool else "",
            threads=ws.nthreads,
            memory=ws.memory_limit or math.inf,
            walltime=self._declared[pool.name].walltime if pool else math.inf,
            resources=dict(ws.resources),
        )
        before = self._seen.get(offer.pool)
        if pool:
            self._seen[pool.name] = _most_of(before or offer, offer)
        for listener in self.listeners:
            listener(ws, self._seen.get(offer.pool) != before)


def declared_offer(name: str, request: JobTemplate) -> Offer:
    job, worker, script = request.spec, request.settings.worker, request.settings.script
    is_known = job.memory and "memory" not in job.user_settings
    memory = job.memory // request.shape.processes if job.memory and is_known else math.inf
    if worker.has_flag("--memory-limit"):
        memory = math.inf
    words = "\n".join([*script.job_script_prologue, " ".join(worker.worker_extra_args)])
    return Offer(
        pool=name,
        threads=request.shape.threads or 1,
        memory=memory,
        walltime=request.policy.walltime or math.inf,
        resources={MEMORY: memory, CORES: _cores(request) or math.inf} | _given_resources(request),
        may_have_more=worker.worker_command != STOCK_WORKER
        or bool(_UNREADABLE.search(_IN_ENVIRONMENT.sub("", words)))
        or bool(dask.config.get("distributed.worker.preload", None)),
    )


def _cores(request: JobTemplate) -> int | None:
    """Of one worker, which may have fewer threads."""
    if request.settings.job.auto_cores:
        return None
    return max(1, request.spec.cores // request.shape.processes)


def _given_resources(request: JobTemplate) -> dict[str, float]:
    """In any of Dask's ways: its config, its variables, its flag, and our options."""
    script, extra = request.settings.script, " ".join(request.settings.worker.worker_extra_args)
    variables = _IN_ENVIRONMENT.findall(
        "\n".join([*script.job_script_prologue, script.python or ""])
    )
    pairs = [
        *(dask.config.get("distributed.worker.resources", None) or {}).items(),
        *variables,
        *((name.lower(), amount) for name, amount in variables),  # As Dask reads them.
        *request.shape.resources.items(),
        *re.findall(rf"""([^\s,="']+){_AMOUNT}""", " ".join(_IN_ARGUMENTS.findall(extra))),
    ]
    given = {}
    for name, amount in pairs:
        with contextlib.suppress(ValueError, TypeError):  # The worker will say what is wrong.
            given[str(name)] = float(amount)
    return given


def _most_of(one: Offer, other: Offer) -> Offer:
    """A pool's nodes may differ."""
    names = one.resources.keys() | other.resources.keys()
    return dataclasses.replace(
        one,
        threads=max(one.threads, other.threads),
        memory=max(one.memory, other.memory),
        resources={n: max(one.resources.get(n, 0), other.resources.get(n, 0)) for n in names},
    )
