"""Joins the subjects to one another and to the pools, once the Dask scheduler runs."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence

from distributed import Scheduler

from jobqueue_core.batch.explain import Evidence
from jobqueue_core.cluster import group
from jobqueue_core.cluster.context import ClusterContext
from jobqueue_core.cluster.histories import HISTORIES, Histories
from jobqueue_core.cluster.network import advertised
from jobqueue_core.cluster.pool import Pool
from jobqueue_core.cluster.setup import Setup
from jobqueue_core.cluster.silence import SILENCE
from jobqueue_core.cluster.waiting import Waiting
from jobqueue_core.dask_features import Features
from jobqueue_core.detached import CampaignHooks
from jobqueue_core.on_nodes import prepare_for_workers
from jobqueue_core.results import Results
from jobqueue_core.security import install_loader, protect_connections
from jobqueue_core.tasks import Tasks


class Wiring(contextlib.ExitStack):
    """The parts of a cluster that need its Dask scheduler. Close it after that has stopped."""

    def __init__(
        self,
        name: str,
        setup: Setup,
        scheduler: Scheduler,
        features: Features,
        log: Callable[[int, str], None],
        campaign: CampaignHooks | None,
    ) -> None:
        super().__init__()
        self._name, self._setup, self._scheduler = name, setup, scheduler
        self._features, self._record = features, log
        self._warn = warn = functools.partial(log, logging.WARNING)
        pools, contact = setup.pools, setup.options.contact_address or scheduler.contact_address
        self._address = advertised(scheduler.address, contact)
        evidence_of = functools.partial(_evidence_of, pools)
        self.tasks = Tasks.for_cluster(
            scheduler, features, pools, evidence_of, warn, setup.bill.task_outgrew
        )
        self.tasks.on_death(setup.bill.worker_died)
        self.results = Results(
            scheduler,
            features,
            self.tasks,
            pools[0].template,
            self._address,
            warn,
            jobs_are_wanted=lambda: any(pool.target for pool in pools),
            jobs_are_leaving=lambda: any(pool.fleet.has_leaving_jobs for pool in pools),
            store_keys=campaign.store_keys(pools[0].template) if campaign else None,
        )
        if campaign:
            campaign.before_jobs(setup.bill, [pool.fleet for pool in pools])
        self._histories = Histories(scheduler) if features.has(HISTORIES) else None
        self.enter_context(self.results)
        self.waiting = Waiting(pools, self.tasks.workload, warn)

    async def start(self, close_cluster: Callable[[], object]) -> None:
        setup, scheduler, features = self._setup, self._scheduler, self._features
        await protect_connections(scheduler, features, self)
        await self.tasks.start()  # First, so that it hears of other plugins that fail.
        await prepare_for_workers(scheduler, features, self._warn)
        await self.results.start()
        await setup.bill.start(scheduler, features, self.tasks.workload)
        context = ClusterContext(
            scheduler=scheduler,
            tasks=self.tasks,
            results=self.results,
            can_watch_silence=features.has(SILENCE),
            log=self._record,
            somebody_waits=self.somebody_waits,
            job_leaves=setup.bill.job_leaves,
            before_step=functools.partial(setup.bill.give_allowances, self._record),
            after_step=self._review,
            close_cluster=close_cluster,
        )
        for pool in setup.pools:
            await pool.start(self._name, self._address, setup.security, context)
        install_loader()

    def somebody_waits(self) -> bool:
        return self.waiting.waiters > 0

    def _review(self) -> None:
        group.review_shares(self._setup.pools)
        self.tasks.review()
        self.results.review()
        self.waiting.review()
        if self._histories:
            self._histories.review()
        self._setup.bill.review(self._name)


async def _evidence_of(pools: Sequence[Pool], key: str) -> Evidence:
    (driver,) = (pool.driver for pool in pools if key.startswith(pool.template.pool_id))
    assert driver  # It has had workers.
    return await driver.evidence(key)
