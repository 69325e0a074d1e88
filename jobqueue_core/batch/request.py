"""What a pool asks of the batch scheduler, and how that scheduler is reached."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

from jobqueue_core.errors import ConfigError
from jobqueue_core.fleet import Submit
from jobqueue_core.host import transport
from jobqueue_core.host.folder import Folder, home_is_full, state_home
from jobqueue_core.host.remote_folder import RemoteFolder
from jobqueue_core.host.ssh import Ssh
from jobqueue_core.jobscript import header
from jobqueue_core.model import Command, JobSpec, Result, Syntax, Variables
from jobqueue_core.options.old_names import hoist_directives
from jobqueue_core.options.settings import Settings
from jobqueue_core.options.units import is_unlimited
from jobqueue_core.plugins.calling import Runner
from jobqueue_core.plugins.chain import Plugins

Executor = Callable[[Command, float], Result]
"""Runs a command within a number of seconds."""


class _WouldRun(BaseException):
    """Stops a hook at a command. It is no `Exception`, so that no wrapper takes it."""

    def __init__(self, command: Command) -> None:
        self.command = command


@dataclass(frozen=True, kw_only=True)
class JobRequest:
    """Enough to ask a site questions, and to find and cancel jobs. A `JobTemplate` has more."""

    pool_id: str
    plugins: Plugins
    settings: Settings
    syntax: Syntax | None
    folder: Folder
    execute: Executor
    spec: JobSpec

    def run(self, command: Command, timeout: float | None = None) -> Result:
        limit = self.settings.commands.command_timeout.total_seconds()
        return self.execute(command, min(limit, timeout or limit))

    def job(self, tag: str | None = None, size: int = 1, excluded: tuple[str, ...] = ()) -> JobSpec:
        """The spec of one submission. By default, of the pool's first, as a single job."""
        tag = tag or f"{self.pool_id}-1"
        return dataclasses.replace(self.spec, tag=tag, array_size=size, excluded_nodes=excluded)

    def job_for(self, order: Submit) -> JobSpec:
        job = self.job(order.tag, order.size, order.excluded_nodes)
        if order.walltime is None:
            return job
        return dataclasses.replace(job, walltime=timedelta(seconds=order.walltime))

    def header(self, job: JobSpec) -> list[str]:
        return header.compose(self.plugins, job, self.settings.job, self.syntax)

    def variables(self, job: JobSpec) -> Variables:
        return self.plugins.ask("job_variables", job=job) or Variables()

    def submit_command(self, job: JobSpec, script_text: str, run: Runner) -> Command:
        """``run`` is for the commands that the hook needs first."""
        script, lines = self.folder.script(job.tag), self.header(job)
        command = self.plugins.require(
            "submit_command", run, job=job, script=script, header=lines, script_text=script_text
        )
        values = (job.queue, job.project, job.account, job.name)
        return self.settings.commands.customised(command, "submit", values)

    def first_command(self, job: JobSpec, script_text: str = "#!/bin/sh\n") -> Command:
        """The submit command, or the first that the hook needs before it. Nothing is run."""

        def stop(command: Command) -> NoReturn:
            raise _WouldRun(command)

        try:
            return self.submit_command(job, script_text, stop)
        except _WouldRun as stopped:
            return stopped.command

    @functools.cached_property
    def instead_of_home(self) -> Path | None:
        """Where the ledger and the results go, if the home is full and there is another place."""
        commands = self.settings.commands
        shared = None if commands.submit_host else commands.shared_temp_directory
        return shared if shared and home_is_full() else None

    @functools.cached_property
    def park_folder(self) -> Path:
        """Where the cluster parks results, if this is its first pool."""
        scratch = Path(os.environ.get("SCRATCH", ""))
        has_scratch = (
            scratch.is_absolute() and os.path.isdir(scratch) and os.access(scratch, os.W_OK)
        )
        default = scratch if has_scratch else self.instead_of_home or state_home() / "parked"
        parent = self.settings.cluster.park_directory or default
        return parent / f"jobqueue-{self.pool_id}-parked"

    def log_path(self, key: str) -> Path:
        tag, _, index = key.rpartition("-")
        return Path(f"{self.job(tag).log_stem}-{index}.log")


def request_for(
    pool_id: str, plugins: Plugins, settings: Settings, execute: Executor | None = None
) -> JobRequest:
    """What the options ask for. ``execute`` takes the place of really running commands."""
    syntax = plugins.syntax()
    settings = hoist_directives(settings, syntax.prefix if syntax else "")
    folder = Folder.of(pool_id, settings.commands.shared_temp_directory)
    if host := settings.commands.submit_host:
        ssh = Ssh(host)
        folder = RemoteFolder(folder.path, ssh, Folder.of(pool_id, None))
        execute = execute or ssh.run
    return JobRequest(
        pool_id=pool_id,
        plugins=plugins,
        settings=settings,
        syntax=syntax,
        folder=folder,
        execute=execute or transport.run,
        spec=_spec_of(pool_id, settings, syntax, folder),
    )


def _spec_of(pool_id: str, settings: Settings, syntax: Syntax | None, folder: Folder) -> JobSpec:
    options, worker = settings.job, settings.worker
    directives = header.users_directives(options, syntax.prefix) if syntax else []
    user_settings = header.settings_in(directives, syntax)
    if "array" in user_settings:
        raise ConfigError(
            "job_extra_directives cannot ask for an array. Use scale(jobs=), which submits one."
        )
    if is_unlimited(settings.origins["walltime"].value):
        user_settings.setdefault("walltime", "unlimited")
    fewest_cores = (worker.processes or options.gpus or 1) * (worker.threads_per_worker or 1)
    spec = JobSpec(
        name=user_settings.get("name") or options.job_name,
        tag=f"{pool_id}-1",
        cores=fewest_cores if options.cores == "auto" else options.cores,
        memory=options.memory,
        walltime=options.walltime,
        queue=options.queue,
        project=options.project,
        account=options.account,
        gpus=int(options.gpus),
        gpu_type=options.gpus.type,
        nodes=options.nodes,
        log_directory=options.log_directory or folder.logs,
        working_directory=folder.path if settings.commands.submit_host else Path.cwd(),
        inputs=folder.inputs,
        shell=settings.script.shell,
        user_settings=user_settings,
        options=settings.declared,
    )
    return dataclasses.replace(spec, _from_directives=header.as_job_fields(spec, syntax))
