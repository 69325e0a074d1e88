"""Keeps each cluster's latest report, so that it can be read after a close or a crash.

``$XDG_STATE_HOME/jobqueue/reports/<id>.json`` holds ``format``, which is 1, and the fields of
`ClusterReport`. A later release may add fields under the same format, so unknown ones are ignored.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import sys
import time
import types
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jobqueue_core.costs.history import Sample
from jobqueue_core.costs.report import SCHEDULER_JOB, ClusterReport, PoolReport, TaskReport
from jobqueue_core.errors import JobqueueError, suggest
from jobqueue_core.host.folder import LOGS_KEPT, is_gone, state_home, write_private
from jobqueue_core.recovery.ledger import Ledger

FORMAT = 1
_STATE_BY_OWNER = {"alive": "running", "dead": "crashed", "elsewhere": "unknown"}


def folder() -> Path:
    return state_home() / "reports"


def report_as_json(report: ClusterReport) -> dict[str, Any]:
    totals = {name: getattr(report, name) for name in ("core_hours", "gpu_hours", "peak_memory")}
    return {"format": FORMAT, **totals, **dataclasses.asdict(report)}


def save(report: ClusterReport, where: Path) -> None:
    """A full disk costs only the report."""
    with contextlib.suppress(OSError):
        where.mkdir(mode=0o700, exist_ok=True)
        write_private(where / f"{report.id}.json", json.dumps(report_as_json(report)).encode())


def amend(report_id: str, scheduler_jobs: PoolReport | None = None, **fields: Any) -> None:
    """A cluster's last report is written before its job has ended, or its campaign."""
    with contextlib.suppress(JobqueueError):
        report = dataclasses.replace(_load(folder() / f"{report_id}.json"), **fields)
        if scheduler_jobs and (own := report.pools.get(SCHEDULER_JOB)):
            used = {"cpu_hours": own.cpu_hours, "peak_memory": own.peak_memory}
            report.pools[SCHEDULER_JOB] = dataclasses.replace(scheduler_jobs, **used)  # type: ignore[arg-type]
        save(report, folder())


def prune(where: Path) -> None:
    too_old = time.time() - LOGS_KEPT.total_seconds()
    for path in where.glob("*.json"):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < too_old and is_gone(Ledger.of(path.stem).path):
                path.unlink()


def find_report(name: str | None, other_names: Iterable[str] = ()) -> ClusterReport:
    """That of the latest cluster with this name or id, or of the latest of all."""
    reports, problems = [], {}
    for path in folder().glob("*.json"):
        try:
            reports.append(_load(path))
        except JobqueueError as error:
            problems[path.stem] = str(error)
    if chosen := [report for report in reports if name in (None, report.name, report.id)]:
        return _as_it_stands(max(chosen, key=lambda report: (report.started_at, report.as_of)))
    if name in problems:
        raise JobqueueError(problems[name])
    words = "No cluster has left a report."
    if name is not None:
        hint = suggest(name, {*(report.name for report in reports), *other_names} - {name})
        words = f"No cluster named {name!r} has left a report.{hint}"
    raise JobqueueError("\n".join([words, *problems.values()]))


def _load(path: Path) -> ClusterReport:
    try:
        stored = json.loads(path.read_text())
        if stored["format"] != FORMAT:
            raise JobqueueError(
                f"{path} has format {stored['format']!r}, and this release reads {FORMAT}. "
                "Upgrade jobqueue-core."
            )
        return report_from_json(stored)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise JobqueueError(f"Cannot read {path}: {error!r}") from error


def report_from_json(stored: dict[str, Any]) -> ClusterReport:
    stored = dict(stored)
    stored["history"] = tuple(Sample(*map(_number, sample)) for sample in stored["history"])
    stored["pools"] = {
        name: PoolReport(**_known(PoolReport, pool | {"advice": tuple(pool["advice"])}))
        for name, pool in stored["pools"].items()
    }
    stored["tasks"] = {
        name: TaskReport(**_known(TaskReport, kind | {"advice": tuple(kind["advice"])}))
        for name, kind in stored.get("tasks", {}).items()
    }
    return ClusterReport(**_known(ClusterReport, stored))


def _known(kind: type, stored: dict[str, Any]) -> dict[str, Any]:
    """The fields that this release has. Raises if one cannot be what its annotation says."""
    annotations = _annotations_of(kind)
    known = {name: stored[name] for name in annotations.keys() & stored.keys()}
    for name, value in known.items():
        if not _is_a(annotations[name], value):
            raise ValueError(f"{name} is {value!r:.50}")
    return known


@functools.cache
def _annotations_of(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _is_a(annotation: Any, value: Any) -> bool:
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is types.UnionType or origin is typing.Union:
        return any(_is_a(each, value) for each in inner)
    if origin is dict:
        return isinstance(value, dict) and all(_is_a(inner[1], each) for each in value.values())
    if origin is tuple:
        return all(_is_a(inner[0], each) for each in value)
    if annotation in (int, float):
        return isinstance(value, int | float) and abs(value) <= sys.float_info.max
    return isinstance(value, annotation)


def _number(value: Any) -> Any:
    if not _is_a(float, value):
        raise ValueError(f"its history has {value!r:.50}")
    return value


def _as_it_stands(report: ClusterReport) -> ClusterReport:
    """A cluster that crashed could not say so."""
    if report.state not in ("running", "stopped"):
        return report
    try:
        state = _STATE_BY_OWNER[Ledger.of(report.id).owner()]
    except JobqueueError:  # The watchdog may have removed the ledger.
        state = "crashed" if is_gone(Ledger.of(report.id).path / "cluster.json") else "unknown"
    is_stopped = report.state == "stopped" and state != "crashed"
    return report if is_stopped else dataclasses.replace(report, state=state)
