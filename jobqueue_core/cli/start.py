"""``start``: a cluster in the foreground."""

from __future__ import annotations

import contextlib
import shlex
import time
from typing import TYPE_CHECKING, Any

import click
from rich.live import Live

from jobqueue_core import make_cluster
from jobqueue_core.cli import output
from jobqueue_core.cli.flags import ClusterCommand
from jobqueue_core.views.text import printable

if TYPE_CHECKING:
    from jobqueue_core import JobqueueCluster

_COLUMNS = ["job", "state", "workers", "reason"]
_REFRESH_INTERVAL = 0.5


@click.command(cls=ClusterCommand)
@click.option("--jobs", type=click.IntRange(0), help="Keep this many jobs. By default, one.")
@click.option("--maximum-jobs", type=click.IntRange(1), help="Adapt, up to this many jobs.")
@click.option("--minimum-jobs", type=click.IntRange(0), help="Adapt, down to this many jobs.")
def start(scheduler: str, options: dict[str, Any], jobs: int | None, **bounds: Any) -> None:
    """Run a cluster for other processes to connect to, until Ctrl-C or with --detach."""
    from jobqueue_core.detached import RunningCluster

    adapts = any(bound is not None for bound in bounds.values())
    if adapts and jobs is not None:
        raise click.UsageError("Give either --jobs, or bounds to adapt within.")
    cluster: JobqueueCluster | RunningCluster = make_cluster(scheduler, **options)
    with contextlib.closing(cluster), contextlib.suppress(KeyboardInterrupt):
        pools = cluster._pool_scaling()
        for pool in pools:
            if adapts:
                cluster.adapt(pool=pool, **bounds)
            elif jobs is not None or not any(pools.values()):
                cluster.scale(jobs=1 if jobs is None else jobs, pool=pool)
        click.echo(f"Connect with: Client(jobqueue_core.connect({cluster.name!r}))")
        if isinstance(cluster, RunningCluster):
            # Its dashboard_link may lead through this process, which is about to end.
            click.echo(f"Dashboard:    {cluster._call('dashboard_link')} on {cluster._host}")
            click.echo(f"End it with:  jobqueue stop {shlex.quote(cluster.name)}")
        else:
            click.echo(f"Dashboard:    {cluster.dashboard_link}")
            _follow(cluster)


def _follow(cluster: JobqueueCluster) -> None:
    """A live table on a terminal, and a line for each change in a pipe."""
    screen = output.console()
    before: dict[str, dict[str, Any]] = {}
    live = Live(console=screen, auto_refresh=False) if screen.is_terminal else None
    with live or contextlib.nullcontext():
        while cluster.status.name != "closed":
            rows = {
                job.id: dict(
                    zip(_COLUMNS, (job.id, job.state, len(job.workers), job.reason), strict=True)
                )
                for job in cluster.jobs
            }
            if live:
                live.update(output.table(_COLUMNS, rows.values()), refresh=True)
            else:
                for row in (row for job_id, row in rows.items() if row != before.get(job_id)):
                    line = "job {job}: {state}, {workers} workers  {reason}".format(**row)
                    click.echo(printable(line).rstrip())
            before = rows
            if all(pool.fleet.summary().stopped for pool in cluster._pools):
                cluster.wait_for_workers(1)  # Raises the cause, if no worker is left.
            time.sleep(_REFRESH_INTERVAL)
