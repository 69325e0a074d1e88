"""``ps``, ``logs`` and ``cleanup``: this user's clusters, as their ledgers tell of them."""

from __future__ import annotations

import contextlib
import io
import re
import socket
from pathlib import Path
from typing import Any

import click

from jobqueue_core.batch.client import BatchClient
from jobqueue_core.cli import output
from jobqueue_core.costs import find_report
from jobqueue_core.detached import cluster_logs, resting_campaigns, scheduler_jobs, tidy_up
from jobqueue_core.errors import JobqueueError, suggest
from jobqueue_core.fleet import Rejected, status_of
from jobqueue_core.host.folder import is_gone
from jobqueue_core.host.ssh import Ssh
from jobqueue_core.recovery import log_index
from jobqueue_core.recovery.ledger import Ledger
from jobqueue_core.recovery.orphans import OrphanCleanup, Survey

_COLUMNS = ["cluster", "scheduler", "host", "owner", "job", "state", "reason"]
_CONNECT_TIMEOUT = 3


@click.command()
@output.json_flag
def ps(as_json: bool) -> None:
    """List your clusters, and their jobs with states and reasons."""
    rows, clusters = [], {}
    for ledger in Ledger.all():
        cluster: dict[str, Any] = dict.fromkeys(_COLUMNS) | {"cluster": ledger.path.name}
        try:
            facts = ledger.facts()
            cluster |= {key: facts[key] for key in ("scheduler", "host")}
            cluster |= {"cluster": facts["name"], "owner": ledger.owner()}
            if cluster["owner"] != "dead" and (why := _why_stopped(facts["name"], ledger)):
                cluster |= {"owner": "stopped", "reason": why}
            rows += [
                cluster | job | {"reason": cluster["reason"] or job["reason"]}
                for job in _jobs(ledger)
            ]
            clusters[cluster["cluster"], cluster["host"], cluster["owner"]] = cluster
        except JobqueueError as error:
            rows.append(cluster | {"reason": str(error)})
    # Each pool has a ledger. A cluster gets one row without a job, if none of them has any.
    listed = {(row["cluster"], row["host"], row["owner"]) for row in rows}
    rows += [row for key, row in clusters.items() if key not in listed]
    own_jobs = [dict.fromkeys(_COLUMNS) | row for row in (*resting_campaigns(), *scheduler_jobs())]
    output.show(_COLUMNS, [*own_jobs, *rows], as_json=as_json)


def _why_stopped(name: str, ledger: Ledger) -> str:
    with contextlib.suppress(JobqueueError):  # It has had no job yet.
        report = find_report(name)
        if (
            report.state == "stopped"
            and Ledger.of(report.id).facts()["pid"] == ledger.facts()["pid"]
        ):
            return report.reason.splitlines()[0]
    return ""


def _jobs(ledger: Ledger) -> list[dict[str, Any]]:
    request, entries = ledger.request(), [entry for entry in ledger.entries() if entry.ids]
    client = BatchClient(request)
    arrays: dict[str, str] = {}
    for entry in entries:
        try:
            accepted = client.accepted(request.job(entry.tag, entry.size), entry.ids)
            arrays |= dict.fromkeys(accepted.element_ids, accepted.array_id or "")
        except JobqueueError:  # What a failed submission left.
            arrays |= dict.fromkeys(entry.ids, "")
    asked = [job_id for entry in entries for job_id in entry.ids]
    statuses = client.poll(asked) if request.plugins.has("query_status") else None
    if statuses is None or isinstance(statuses, Rejected):
        reason = statuses.message if statuses else "the plugin has no status hook"
        return [{"job": job_id, "state": "unknown", "reason": reason} for job_id in arrays]
    found = {job_id: status_of(statuses, job_id, array) for job_id, array in arrays.items()}
    return [{"job": i, "state": str(s.state), "reason": s.reason} for i, s in found.items() if s]


@click.command()
@click.argument("job", required=False)
@click.option("--path", is_flag=True, help="Print only where it is, as for tail -f.")
def logs(job: str | None, path: bool) -> None:
    """Print the log of a job, by default of your latest, or of a detached cluster by its name."""
    known = log_index.logs()
    job = job or next(reversed(known), "")
    for name, where in cluster_logs().items():
        known.setdefault(
            name,
            (where, None) if isinstance(where, Path) else known.get(where, (Path(where), None)),
        )
    if job not in known:
        what = f"job or cluster {job} " if job else "job "
        raise JobqueueError(f"No {what}is on record.{suggest(job, known)}")
    first, host = known[job]
    try:
        if host and path:
            click.echo(f"{host}:{first}")
        elif host:
            output.show_log(io.BytesIO(Ssh(host).read(first)))
        elif not (found := [p for p in (first, first.with_suffix(".out")) if not is_gone(p)]):
            raise JobqueueError(f"Job {job} has no log at {first}. It may not have started.")
        elif path:
            click.echo(found[0])
        else:
            with found[0].open("rb") as file:
                output.show_log(file)
    except BrokenPipeError:  # As after `| head`. Click ends quietly.
        raise
    except OSError as error:
        raise JobqueueError(f"Cannot read the log of job {job}: {error}") from error


@click.command()
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--dry-run", is_flag=True, help="Only show what would be done.")
@click.option("--crashed", metavar="HOST", multiple=True, help="Vouch that this host went down.")
def cleanup(yes: bool, dry_run: bool, crashed: tuple[str, ...]) -> None:
    """Cancel the jobs that dead clusters left behind."""
    plans, clean = [], True
    if not dry_run:
        tidy_up()
    for ledger in Ledger.all():
        try:
            if plan := _plan(ledger, crashed):
                plans.append(plan)
        except JobqueueError as error:
            click.echo(f"Skipping {ledger.path.name}: {error}", err=True)
            clean = False
    if not plans:
        click.echo("Nothing to clean up.")
    elif not dry_run:
        if not yes:
            click.confirm("Go ahead?", abort=True)
        for orphans, survey in plans:
            clean &= orphans.carry_out(survey)
        click.echo("Done." if clean else "Some jobs are left. Try again later.")
    if not clean:
        raise click.exceptions.Exit(1)


def _plan(ledger: Ledger, crashed: tuple[str, ...]) -> tuple[OrphanCleanup, Survey] | None:
    facts, owner = ledger.facts(), ledger.owner()
    name, host = facts["name"], facts["host"]
    vouched_for = owner == "elsewhere" and host in crashed
    if owner == "alive" or (vouched_for and _answers(facts["address"])):
        click.echo(f"{name}: alive, left alone.")
        return None
    if owner == "elsewhere" and host not in crashed:
        click.echo(
            f"{name}: started on {host}, left alone. Run this there, or add --crashed {host}."
        )
        return None
    orphans = OrphanCleanup(ledger)
    survey = orphans.survey(verify=True)
    ids = " ".join(i for found in survey.values() if isinstance(found, tuple) for i in found)
    if ids and not orphans.can_search:
        survey = dict.fromkeys(survey, ())
        plan = f"cannot tell whether {ids} are still its jobs. Cancel them yourself, or let them "
        plan += "exit as they start"
    elif any(isinstance(found, Rejected) for found in survey.values()):
        plan = "the scheduler does not answer"
    else:
        plan = f"will cancel {ids}" if ids else "no jobs are left"
    click.echo(f"{name}: dead; {plan}. Its keys will be removed.")
    return orphans, survey


def _answers(address: str) -> bool:
    if where := re.fullmatch(r"\w+://(.+):(\d+)", address):
        target = where[1], int(where[2])
        with contextlib.suppress(OSError), socket.create_connection(target, _CONNECT_TIMEOUT):
            return True
    return False
