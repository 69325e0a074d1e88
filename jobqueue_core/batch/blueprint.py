"""From checked options to each submission's JobSpec, script and submit command."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path

from jobqueue_core.batch import header, transport
from jobqueue_core.batch.folder import Folder
from jobqueue_core.batch.plugins import Plugins
from jobqueue_core.batch.remote import RemoteFolder, Ssh
from jobqueue_core.batch.script import Contact, Script
from jobqueue_core.errors import ConfigError, PluginError
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.model import Command, JobSpec, Result, Syntax, Variables
from jobqueue_core.options.old_names import hoist_directives
from jobqueue_core.options.settings import Schema
from jobqueue_core.options.shape import Shape, shape_of
from jobqueue_core.options.sources import Layer
from jobqueue_core.options.units import parse_walltime

Executor = Callable[[Command, float], Result]


class Blueprint:
    """All that is settled about a cluster's jobs before the first is submitted."""

    def __init__(
        self,
        plugins: Plugins,
        layers: Sequence[Layer],
        cluster_id: str,
        execute: Executor = transport.run,
        detected: Layer | None = None,
    ) -> None:
        self.plugins, self.cluster_id, self._execute = plugins, cluster_id, execute
        self.syntax: Syntax | None = plugins.call("directive_syntax", Syntax | None)
        settings = schema_of(plugins).resolve(layers, detected or {})
        self.settings = hoist_directives(settings, self.syntax.prefix if self.syntax else "")
        self.folder = Folder.of(cluster_id, self.settings.commands.shared_temp_directory)
        if host := self.settings.commands.submit_host:
            ssh = Ssh(host)
            self.folder = RemoteFolder(self.folder.path, ssh, Folder.of(cluster_id, None))
            self._execute = ssh.run if execute is transport.run else execute
        self._job = self.requested = self._request()

    def check(self) -> None:
        """Let the plugins adjust the job, and try every hook that builds it."""
        for adjust in reversed(list(self.plugins.each("adjust_job", JobSpec | None))):
            self._job = adjust(job=self._job) or self._job
        job = self._job
        if job.nodes > 1 and not self.settings.script.launcher:
            raise ConfigError(
                f"nodes={job.nodes}, but {self.plugins.name} has no way to start a command on "
                "every node. If your site has one, give it as launcher=."
            )
        _ = self.policy, self.submit_command(job)
        asked = header.settings_in(self.header(job), self.syntax).get("cores", "")
        if asked.isdecimal() and int(asked) < job.cores:
            message = (
                f"The directives ask for {asked} cores, but the workers use cores={job.cores}."
            )
            warnings.warn(message, stacklevel=2)

    def run(self, command: Command, timeout: float | None = None) -> Result:
        limit = self.settings.commands.command_timeout.total_seconds()
        return self._execute(command, min(limit, timeout or limit))

    def job(self, tag: str | None = None, size: int = 1) -> JobSpec:
        tag = tag or f"{self.cluster_id}-1"
        return dataclasses.replace(self._job, tag=tag, array_size=size)

    def header(self, job: JobSpec) -> list[str]:
        return header.compose(self.plugins, job, self.settings.job, self.syntax)

    def script(self, job: JobSpec, contact: Contact) -> str:
        script = Script(self.settings, self.shape, self.folder, job, self.variables(job), contact)
        return script.render([] if self.syntax and not self.syntax.prefix else self.header(job))

    def submit_command(self, job: JobSpec) -> Command:
        script, lines = self.folder.script(job.tag), self.header(job)
        command = self.plugins.call("submit_command", Command, job=job, script=script, header=lines)
        return self.settings.commands.customised(command, "submit")

    def shown(self, contact: Contact) -> str:
        """All the text that the scheduler gets for one job."""
        description, script = (
            self.submit_command(self.job()).stdin,
            self.script(self.job(), contact),
        )
        return f"{description.rstrip()}\n\n{script}" if isinstance(description, str) else script

    def log_path(self, key: str) -> Path:
        tag, _, index = key.rpartition("-")
        return Path(f"{self.job(tag).log_stem}-{index}.log")

    @functools.cached_property
    def shape(self) -> Shape:
        return shape_of(self._job, self.settings.worker, auto_cores=self.settings.job.auto_cores)

    @functools.cached_property
    def policy(self) -> Policy:
        commands, lifetime = self.settings.commands, self.settings.lifetime
        arrays = commands.arrays and self.variables(self.job()).array_index
        walltime = self._true_walltime()
        return Policy(
            workers_per_job=self.shape.workers,
            max_array_size=commands.max_array_size if arrays else 1,
            max_queued_jobs=commands.max_queued_jobs,
            can_poll=self.plugins.has("query_status"),
            can_search=self.plugins.has("find_submission"),
            poll_interval=commands.poll_interval.total_seconds(),
            startup_timeout=lifetime.startup_timeout.total_seconds(),
            close_timeout=lifetime.close_timeout.total_seconds(),
            walltime=_seconds(walltime),
            replace=lifetime.replace,
            drain=self._drains(walltime),
            drain_margin=_seconds(lifetime.drain_margin),
            drain_stagger=_seconds(lifetime.drain_stagger),
        )

    def _request(self) -> JobSpec:
        options, worker = self.settings.job, self.settings.worker
        directives = header.users_directives(options, self.syntax.prefix) if self.syntax else []
        user_settings = header.settings_in(directives, self.syntax)
        if "array" in user_settings:
            raise ConfigError(
                "job_extra_directives cannot ask for an array. Use scale(jobs=), which submits one."
            )
        fewest_cores = (worker.processes or options.gpus or 1) * (worker.threads_per_worker or 1)
        return JobSpec(
            name=user_settings.get("name") or options.job_name,
            tag=f"{self.cluster_id}-1",
            cores=fewest_cores if options.cores == "auto" else options.cores,
            memory=options.memory,
            walltime=options.walltime,
            queue=options.queue,
            project=options.project,
            account=options.account,
            gpus=options.gpus,
            nodes=options.nodes,
            log_directory=options.log_directory or self.folder.logs,
            working_directory=Path.cwd() if self.folder.local is self.folder else self.folder.path,
            inputs=self.folder.inputs,
            shell=self.settings.script.shell,
            user_settings=user_settings,
            options=self.settings.own,
        )

    def variables(self, job: JobSpec) -> Variables:
        return self.plugins.call("job_variables", Variables | None, job=job) or Variables()

    def _true_walltime(self) -> timedelta | None:
        """The limit that the final directives ask for, which the user may have changed."""
        lines = self.header(self.job())
        if not self.syntax or "walltime" not in self.syntax.settings:
            return self._job.walltime
        try:
            written = header.settings_in(lines, self.syntax)["walltime"]
            return parse_walltime(written, self.syntax.bare_walltimes)
        except (KeyError, ValueError):
            return None

    def _drains(self, walltime: timedelta | None) -> bool:
        lifetime, worker = self.settings.lifetime, self.settings.worker
        own_lifetime = worker.has_flag("--lifetime") and not worker.has_flag("--lifetime-restart")
        if own_lifetime or not lifetime.drain:
            return False
        early = (lifetime.drain_margin or timedelta()) + (lifetime.drain_stagger or timedelta())
        if walltime and early >= walltime:
            raise ConfigError(
                f"drain_margin and drain_stagger leave nothing of the {walltime} walltime."
            )
        if not walltime and (self._job.walltime or "walltime" in self._job.user_settings):
            warnings.warn(
                "The jobs' time limit cannot be told from their directives, so they will not be "
                "drained before it. Set drain=False to silence this.",
                stacklevel=2,
            )
        return True


def schema_of(plugins: Plugins) -> Schema:
    syntax = plugins.call("directive_syntax", Syntax | None)
    declared = [declare() for declare in plugins.each("declare_options", type)]
    try:
        return Schema(declared, syntax.bare_walltimes if syntax else ())
    except (TypeError, NameError) as error:
        label = plugins.providers[-1].label
        raise PluginError(f"{label} must declare its options as a dataclass: {error}") from error


def _seconds(span: timedelta | None) -> float | None:
    return None if span is None else span.total_seconds()
