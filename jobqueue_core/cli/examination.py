"""The doctor's steps. Each returns what it found, or raises with the cause and the remedy."""

# Client has no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import contextlib
import json
import re
import shlex
import socket
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from dask.utils import format_bytes
from distributed import Client

from jobqueue_core import JobqueueError, JobRecord, make_cluster
from jobqueue_core.batch.client import BatchClient
from jobqueue_core.batch.configure import configure, pools_as_given
from jobqueue_core.batch.explain import with_log
from jobqueue_core.cli import probe
from jobqueue_core.cli.prologue import Prologue, without_report
from jobqueue_core.cluster import Explainer, addresses, scheduler_keywords
from jobqueue_core.fleet import STOPPED_UNTIL_SCALE, Cancel, Rejected
from jobqueue_core.host.clock import now
from jobqueue_core.model import Command

_Value = TypeVar("_Value")
_CHECK_INTERVAL = 0.05


class Examination(contextlib.ExitStack):
    """Holds the cluster of one pool's probe job from the first step to the last."""

    def __init__(
        self,
        scheduler: str,
        options: dict[str, Any],
        pool: str | None,
        patience: float,
        note: Callable[[str], None],
    ) -> None:
        """``note`` is told why a step takes long."""
        super().__init__()
        self._note, self._pool_name = note, pool
        self._scheduler, self._options, self._patience = scheduler, options, patience

    def steps(self) -> Iterator[tuple[str, Callable[[], str]]]:
        """Each must have passed before the next is taken."""
        yield from {
            "options": self._check_options,
            "commands": self._check_commands,
            "acceptance": self._check_acceptance,
            "start": self._check_start,
            "versions": self._check_versions,
            "shared folder": self._check_folder,
            "network": self._check_network,
            "TLS": self._check_connection,
            "resources": self._check_resources,
            "task": self._check_task,
            "cancelling": self._check_cancelling,
        }.items()
        if self._prologue.commands:  # Last, since the workers have managed all the same.
            yield "prologue", self._check_prologue

    def _check_options(self) -> str:
        draft = configure(self._scheduler, self._options, pool=self._pool_name)
        self._prologue = Prologue(draft)
        # A second port on every interface tells a blocked port from a wrong network.
        known, listen_on = addresses(), ""
        if scheduler_keywords(draft.settings)["host"] == "127.0.0.1":
            known, listen_on = {"loopback": "127.0.0.1"}, "127.0.0.1"
        spare = self.enter_context(socket.create_server((listen_on, 0))).getsockname()[1]
        self._targets = {f"{address}:{spare}": name for name, address in known.items()}
        script, variables = draft.settings.script, draft.variables(draft.job())
        python = script.python or shlex.quote(sys.executable)
        code = shlex.quote(Path(probe.__file__).read_text())
        command = [
            f'JQ_CORES="{variables.cores}" JQ_MEMORY="{variables.memory}" JQ_FOLDER="$jq_folder"',
            "export JQ_CORES JQ_MEMORY JQ_FOLDER",
            f'{python} -c {code} "${{jq_scheduler#*://}}" {" ".join(self._targets)} || exit',
        ]
        ours = {
            "job_extra_directives": draft.settings.job.job_extra_directives,
            "job_script_prologue": [*self._prologue.reporting(), *command],
            "replace": False,
        }
        if self._pool_name:  # The others stay, since the first settles where Dask listens.
            given = pools_as_given(self._scheduler, self._options)
            pools: dict[str, Any] = {name: {**own, "n_workers": 0} for name, own in given.items()}
            pools[self._pool_name] |= ours
            ours = {"pools": pools}
        ours |= {"n_workers": 0, "silence_logs": "critical"}
        cluster = make_cluster(self._scheduler, **self._options | ours)
        self._cluster = cluster
        self.callback(cluster.close)
        self._pool = cluster._pool(self._pool_name)
        self._template = self._pool.template
        self._explainer = Explainer([self._pool], self._note)
        return f"the Dask scheduler listens at {cluster.scheduler_address}"

    def _check_commands(self) -> str:
        submit = self._template.first_command(self._template.job())
        cancel, *_ = BatchClient(self._template).cancel_commands(["1"]) or [submit]
        host = self._template.settings.commands.submit_host
        where, found = f" of {host}" if host else "", []
        for option, command in (("--submit-command", submit), ("--cancel-command", cancel)):
            program = str(command.argv[0])
            search = self._template.run(Command(["/bin/sh", "-c", 'command -v "$0"', program]))
            if search.cut_short:
                raise JobqueueError(search.message)
            if search.returncode:
                place = "Name a login node in --submit-host" if host else "Run this on a login node"
                raise JobqueueError(
                    f"{program} is not on the PATH{where}. {place}, or set {option}."
                )
            found.append(search.stdout.strip())
        return ", ".join(dict.fromkeys(found)) + (f" on {host}" if host else "")

    def _check_acceptance(self) -> str:
        self._cluster.scale(jobs=1, pool=self._pool_name)
        try:
            return f"job {self._until(lambda: self._cluster.jobs, 'No job was accepted')[0].id}"
        except JobqueueError as error:
            if self._pool.fleet.summary().outage:
                raise
            advice = (
                "Check --queue, --account or the size, or drop a line with --job-directives-skip."
            )
            raise JobqueueError(f"{error}\n{advice}") from None

    def _check_start(self) -> str:
        job = self._until(lambda: self._job.started_at and self._job, "The job did not start")
        assert job
        assert job.started_at
        return f"after {(job.started_at - job.submitted_at).total_seconds():.0f} s in the queue"

    def _check_versions(self) -> str:
        try:
            self._facts = self._until(self._probe_report, "The job's Python did not report")
        except JobqueueError as error:
            lines = []
            if (log := self._read_log()) is not None:
                lines = [self._prologue.failures(log), self._prologue.unfinished(log)]
            lines += [str(error), "Check --python or --job-script-prologue."]
            raise JobqueueError("\n".join(filter(None, lines))) from None
        theirs = self._facts["versions"]
        ours = {name: probe.version(name) for name in ("dask", "distributed")}
        ours["Python"] = f"{sys.version_info[0]}.{sys.version_info[1]}"
        if differences := [
            f"{n} {theirs[n] or 'missing'} (here {v})" for n, v in ours.items() if v != theirs[n]
        ]:
            advice = "Set --python, or load the same environment with --job-script-prologue."
            try:
                self._check_prologue()
            except JobqueueError as likely_cause:
                advice += f"\n{likely_cause}"
            raise JobqueueError(f"The node has {', '.join(differences)}. {advice}")
        return ", ".join(f"{name} {version}" for name, version in theirs.items())

    def _check_folder(self) -> str:
        folder = self._template.folder.path.parent
        if self._facts["sees_folder"]:
            return f"the node sees {folder}"
        if self._template.variables(self._template.job()).inputs:
            return "none, so files are transferred"
        raise JobqueueError(f"The node cannot see {folder}. Set --shared-temp-directory.")

    def _check_network(self) -> str:
        interface, present = self._template.settings.worker.interface, self._facts["interfaces"]
        if interface and interface not in present:
            raise JobqueueError(
                f"The node has no {interface}, only {', '.join(present)}. Set --interface."
            )
        target = self._pool.contact.address.partition("://")[2]
        reached = {t: name for t, name in self._targets.items() if t in self._facts["reached"]}
        if target in self._facts["reached"]:
            names = ", ".join(reached.values()) or "none"
            return f"the node reaches {target}; other ports are open on: {names}"
        host, _, port = target.rpartition(":")
        others = [name for other, name in reached.items() if not other.startswith("127.")]
        if any(other.startswith(f"{host}:") for other in reached):
            advice = f"Port {port} is blocked, though others are open. Set --scheduler-port."
        elif others:
            advice = f"It does reach {' and '.join(others)}. Set --scheduler-interface."
        else:
            advice = (
                "Nor any other address here. Ask which ports are open, and set --scheduler-port."
            )
        raise JobqueueError(f"The node cannot reach {target}. {advice}")

    def _check_connection(self) -> str:
        workers = self._template.shape.workers
        self._until(lambda: len(self._workers) >= workers, "The workers did not connect")
        encrypted = self._cluster.security.require_encryption
        return f"{workers} connected {'with TLS' if encrypted else 'WITHOUT TLS, as asked'}"

    def _check_resources(self) -> str:
        nodes = self._template.shape.nodes
        used = {
            "cores": sum(w["nthreads"] for w in self._workers) // nodes,
            "memory": sum(w["memory_limit"] for w in self._workers) // nodes,
        }
        findings = []
        for name, show in (("cores", str), ("memory", format_bytes)):
            granted = int(self._facts[name]) if self._facts[name].isdecimal() else 0
            said = f"{show(granted)} granted" if granted else "the scheduler does not say"
            findings.append(f"{name}: {show(used[name])} used, {said}")
            if 0 < granted < used[name]:
                advice = (
                    f"Lower --{name}, or see which directive is missing with `jobqueue script`."
                )
                raise JobqueueError(f"{findings[-1]}. {advice}")
        return "; ".join(findings)

    def _check_task(self) -> str:
        try:
            with Client(self._cluster, set_as_default=False) as client:
                return f"ran on {client.submit(socket.gethostname).result(self._patience)}"
        except (OSError, TimeoutError) as error:
            advice = "This host must reach the workers too: set --interface or --worker-port."
            raise JobqueueError(f"No result came back ({error!r}). {advice}") from None

    def _check_cancelling(self) -> str:
        client, job_id = BatchClient(self._template), self._job.id
        problem = client.cancel(Cancel((job_id,)))
        if not problem and self._template.policy.can_poll:
            answer = client.poll([job_id])
            problem = answer if isinstance(answer, Rejected) else None
        if problem:
            raise JobqueueError(f"{problem.message}\nCheck that command, or set --cancel-command.")
        self._until(lambda: not self._workers, "The job outlived its cancel", needs_job=False)
        return "the job has ended"

    def _check_prologue(self) -> str:
        return self._prologue.check(self._probe_log, self._facts["python"], self._facts["prefixes"])

    @property
    def _job(self) -> JobRecord:
        return self._cluster.jobs[0]

    @property
    def _workers(self) -> list[dict[str, Any]]:
        return list(self._cluster.scheduler_info["workers"].values())

    def _read_log(self) -> str | None:
        found = self._template.folder.tail_of(self._job.log_path)
        return found[1] if found else None

    def _probe_report(self) -> dict[str, Any]:
        time.sleep(self._template.folder.least_pause)
        self._probe_log = self._read_log() or ""
        report = re.search(r"(?m)^jobqueue probe: (.*\})$", self._probe_log)
        return dict(json.loads(report[1])) if report else {}

    def _until(
        self, condition: Callable[[], _Value], failure: str, *, needs_job: bool = True
    ) -> _Value:
        """If ``needs_job``, the end of the job is the end of the wait."""
        deadline = time.monotonic() + self._patience
        while not (value := condition()):
            summary = self._pool.fleet.summary()
            if summary.outage and needs_job:
                outage = summary.outage.replace("; retrying", "")
                raise JobqueueError(f"{outage}\nTry again when it is back.")
            self._explainer.review(now(), waiting=not self._workers, has_workers=False)
            reason = summary.stop_reason if needs_job else None
            if reason and not condition():  # It may have come true just before the job ended.
                message = reason.message.removesuffix(STOPPED_UNTIL_SCALE).strip()
                if reason.log_of:
                    message = without_report(with_log(message, self._template, reason.log_of))
                raise JobqueueError(message)
            if time.monotonic() > deadline:
                message = f"{failure} within {self._patience:g} s (--wait)."
                if self._cluster.jobs:
                    job = self._job
                    message += f" It is {job.state} ({job.reason or 'no reason given'})."
                raise JobqueueError(message)
            time.sleep(_CHECK_INTERVAL)
        return value
