"""A cluster's pools and jobs at one moment, and their tables. Nothing here is live."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from jobqueue_core.model import JobRecord
from jobqueue_core.views import html, text

# No table shows more jobs than this. Those that run come first.
JOBS_SHOWN = 100
_HEADINGS = ("Job", "Pool", "State", "Reason", "Node", "Waited", "Expected start", "Time left")


@dataclass(frozen=True, kw_only=True)
class PoolStatus:
    """One pool's row."""

    name: str
    queue: str
    scaling: str
    """In words."""
    jobs_with_workers: int
    target: int
    workers: int
    core_hours: float
    troubles: tuple[str, ...] = ()
    """What keeps jobs from coming, such as a refused submission."""


@dataclass(frozen=True, kw_only=True)
class ClusterStatus:
    """All that the notebook view shows. It costs the same however many jobs there are."""

    name: str
    as_of: float
    pools: tuple[PoolStatus, ...]
    jobs: tuple[JobRecord, ...]
    """Some of each pool's, from which those to show are chosen."""
    jobs_in_all: int
    parked_results: int = 0
    parked_bytes: int = 0
    log_links: Mapping[str, str] = field(default_factory=dict)
    """By job id, relative to the dashboard."""
    dashboard: str = ""
    """Its address, with no page and no final slash."""

    def tables(self, *, with_jobs: bool) -> str:
        return html.render("status", **self._values(with_jobs), link_base=f"{self.dashboard}/")

    def page(self, report: object, menu: Sequence[str]) -> str:
        """``report`` is the cluster's, and ``menu`` names the dashboard's other pages."""
        values = self._values(with_jobs=True)
        return html.render("page", **values, report=report, menu=menu, timeline=True, link_base="")

    def _values(self, with_jobs: bool) -> dict[str, Any]:
        jobs = _worth_showing(self.jobs) if with_jobs else []
        start = jobs[0].submitted_at.timestamp() if jobs else self.as_of
        queues = {pool.name: pool.queue for pool in self.pools}
        rows = [
            {
                "cells": [*_cells(job, self.as_of), queues[job.pool]],
                "log": self.log_links.get(job.id) if job.started_at else None,
                "log_path": job.log_path,
                "bars": list(_bars(job, start, self.as_of)),
            }
            for job in jobs
        ]
        return {
            "status": self,
            "headings": [*_HEADINGS, "Queue"],
            "jobs": rows,
            "hidden": self.jobs_in_all - len(jobs),
            "span": self.as_of - start,
        }


class JobList(list[JobRecord]):
    """What ``cluster.jobs`` is: a list that prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "[]"
        now, jobs = time.time(), _worth_showing(self)
        lines = text.table([_HEADINGS, *(_cells(job, now) for job in jobs)])
        return f"{lines}\nAnd {len(self) - len(jobs)} more." if len(self) > len(jobs) else lines

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython would otherwise print it as any list."""
        printer.text(repr(self))

    def _repr_html_(self) -> str | None:
        now = time.time()
        rows = [{"cells": _cells(job, now)} for job in _worth_showing(self)]
        hidden = len(self) - len(rows)
        return html.render("jobs", headings=_HEADINGS, jobs=rows, hidden=hidden) if self else None


def _worth_showing(jobs: Sequence[JobRecord]) -> list[JobRecord]:
    """Those that run, then those that wait, then the last to end. They are shown oldest first."""

    def rank(job: JobRecord) -> tuple[bool, float]:
        if job.ended_at:
            return True, -job.ended_at.timestamp()
        return False, job.started_at is None

    chosen = {id(job) for job in sorted(jobs, key=rank)[:JOBS_SHOWN]}
    return sorted((job for job in jobs if id(job) in chosen), key=lambda job: job.submitted_at)


def _cells(job: JobRecord, now: float) -> list[str]:
    def at(moment: datetime | None) -> float:
        return moment.timestamp() if moment else now

    return [
        job.id,
        job.pool,
        str(job.state),
        job.reason,
        job.node,
        text.duration(at(job.started_at or job.ended_at) - at(job.submitted_at)),
        text.moment(job.expected_start, now) if job.expected_start else "",
        text.duration(at(job.deadline) - now) if job.deadline and not job.ended_at else "",
    ]


def _bars(job: JobRecord, start: float, now: float) -> Iterator[dict[str, Any]]:
    moments = {"queued": job.submitted_at, "running": job.started_at, "draining": job.draining_at}
    steps = [(phase, moment.timestamp()) for phase, moment in moments.items() if moment]
    steps.append(("", job.ended_at.timestamp() if job.ended_at else now))
    scale = 100 / max(now - start, 1e-9)
    for (phase, begin), (_, end) in itertools.pairwise(steps):
        yield {"phase": phase, "left": (begin - start) * scale, "width": (end - begin) * scale}
