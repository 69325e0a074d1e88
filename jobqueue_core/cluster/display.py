"""Takes the snapshots from which the notebook view and the Jobs page are drawn."""

from __future__ import annotations

from collections.abc import Sequence

from jobqueue_core.cluster.pool import Pool
from jobqueue_core.costs import Bill
from jobqueue_core.host.clock import now
from jobqueue_core.model import JobRecord
from jobqueue_core.views.dashboard import LOG_PATH
from jobqueue_core.views.status import JOBS_SHOWN, ClusterStatus, PoolStatus


def status_of(
    name: str, pools: Sequence[Pool], bill: Bill, parked: tuple[int, int], dashboard: str
) -> ClusterStatus:
    """``parked`` is a number of results, and their bytes."""
    jobs: list[JobRecord] = []
    links = {}
    for pool in pools:
        for job in pool.fleet.jobs(most=JOBS_SHOWN):
            jobs.append(job.as_record(pool.name, pool.template.log_path(job.key)))
            links[job.id] = f"{LOG_PATH}/{job.key}"
    return ClusterStatus(
        name=name,
        as_of=now(),
        pools=tuple(_pool_status(pool, bill.core_hours_of(pool)) for pool in pools),
        jobs=tuple(jobs),
        jobs_in_all=sum(pool.fleet.summary().known_jobs for pool in pools),
        parked_results=parked[0],
        parked_bytes=parked[1],
        log_links=links,
        dashboard=dashboard,
    )


async def log_of(pools: Sequence[Pool], key: str) -> str | None:
    """The end of the log of the job with this key, if it has one."""
    for pool in pools:
        if key.startswith(f"{pool.template.pool_id}-"):
            return await pool.end_of_log(key)
    return None


def _pool_status(pool: Pool, core_hours: float) -> PoolStatus:
    summary, job = pool.fleet.summary(), pool.template.spec
    scaling = "adaptive" if pool.adaptive else "fixed"
    if pool.shared:
        scaling += f", choice {pool.group.index(pool) + 1} of {len(pool.group)}"
    return PoolStatus(
        name=pool.name,
        queue=job.user_settings.get("queue") or job.queue or "",
        scaling=scaling,
        jobs_with_workers=summary.jobs_with_workers,
        target=summary.target,
        workers=pool.driver.workers.count if pool.driver else 0,
        core_hours=core_hours,
        troubles=(summary.stop_reason.message,) if summary.stop_reason else summary.warnings,
    )
