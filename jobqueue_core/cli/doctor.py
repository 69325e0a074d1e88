"""``doctor``: runs the examination, and reports each step."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from jobqueue_core.batch.configure import pools_as_given
from jobqueue_core.cli import output
from jobqueue_core.cli.flags import ClusterCommand
from jobqueue_core.detached import options_if_detached
from jobqueue_core.errors import ConfigError, JobqueueError
from jobqueue_core.logs import as_text

if TYPE_CHECKING:
    from jobqueue_core.cli.detached_examination import DetachedExamination
    from jobqueue_core.cli.examination import Examination


@click.command(cls=ClusterCommand)
@click.option("--wait", default=600.0, show_default=True, help="Seconds that a step may take.")
@click.option("--pool", help="Only this pool. Unset, each in turn.")
@output.json_flag
def doctor(
    scheduler: str, options: dict[str, Any], wait: float, pool: str | None, as_json: bool
) -> None:
    """Send one probe job for each pool, and check each step to a finished task."""
    logging.getLogger("jobqueue").addHandler(logging.NullHandler())  # The steps say it all.
    rows = []
    for title, name, examination in _examinations(scheduler, options, pool, wait):
        if title and not as_json:
            click.echo(title)
        for step, ok, finding in _examine(examination):
            rows.append({"step": step, "ok": ok, "finding": finding, "pool": name})
            if not as_json:
                mark = click.style("ok  ", "green") if ok else click.style("FAIL", "red")
                click.echo(f"{mark} {step:14}" + finding.replace("\n", "\n" + " " * 19))
    if as_json:
        output.show([], rows, as_json=True)
    if not all(row["ok"] for row in rows):
        raise click.exceptions.Exit(1)


def _chosen_pools(scheduler: str, options: dict[str, Any], pool: str | None) -> list[str | None]:
    """None stands for the only pool of a cluster that names none."""
    try:
        names = list(pools_as_given(scheduler, options))
    except JobqueueError:
        return [None]  # Its first step meets the same error, and reports it.
    if pool and pool not in names:
        raise ConfigError(
            f"There is no pool {pool!r}. The pools are: {', '.join(names) or 'none'}."
        )
    return [pool] if pool else [*names] or [None]


def _examinations(
    scheduler: str, options: dict[str, Any], pool: str | None, wait: float
) -> Iterator[tuple[str, str | None, Examination | DetachedExamination]]:
    """Each with its heading, and its pool if it is of one."""
    from jobqueue_core.cli.detached_examination import DetachedExamination
    from jobqueue_core.cli.examination import Examination

    pools, in_a_job, over_ssh = _chosen_pools(scheduler, options, pool), False, False
    detached = None
    with contextlib.suppress(JobqueueError):  # The first step meets it too.
        if detached := options_if_detached(scheduler, options):
            in_a_job = detached.core_value("scheduler_job") is not None
            over_ssh = bool(detached.core_value("submit_host"))
    if not over_ssh:  # Else the nodes need not reach this host, as these probes would have to.
        here = options | {"detach": False, "scheduler_job": None} if detached else options
        for name in pools:
            title = f"Pool {name}" if name else ""
            yield title, name or "default", Examination(scheduler, here, name, wait, _note)
    if in_a_job or over_ssh:
        title = "In its scheduler_job" if in_a_job else "Detached on its submit_host"
        yield title, None, DetachedExamination(scheduler, options, pools, wait, _note)


def _examine(examination: Examination | DetachedExamination) -> Iterator[tuple[str, bool, str]]:
    """Each step up to the first failure, whether it passed, and what it found."""
    with examination:
        for name, step in examination.steps():
            try:
                yield name, True, as_text(step())
            except JobqueueError as error:
                yield name, False, str(error)
                return


def _note(message: str) -> None:
    click.echo(f"...  {as_text(message)}", err=True)
