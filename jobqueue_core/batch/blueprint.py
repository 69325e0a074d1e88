"""From a scheduler's name and the user's options to each submission's JobSpec and script."""

from __future__ import annotations

import dataclasses
import functools
import secrets
import warnings
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from jobqueue_core.batch import header, transport
from jobqueue_core.batch.folder import Folder
from jobqueue_core.batch.plugins import Plugins
from jobqueue_core.batch.script import Contact, Script
from jobqueue_core.errors import ConfigError, PluginError
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.model import Command, JobSpec, Result, Syntax, Variables
from jobqueue_core.options.settings import Schema
from jobqueue_core.options.shape import Shape, shape_of
from jobqueue_core.options.sources import Layer, config_layer, layer
from jobqueue_core.options.units import parse_walltime

_INSPECTION_TIMEOUT = 10

Executor = Callable[[Command, float], Result]


class Blueprint:
    """All that is settled about a cluster's jobs before the first is submitted."""

    def __init__(
        self,
        plugins: Plugins,
        layers: Sequence[Layer],
        cluster_id: str,
        execute: Executor = transport.run,
    ) -> None:
        self.plugins, self.layers, self.cluster_id = plugins, layers, cluster_id
        self._execute = execute
        self.syntax: Syntax | None = plugins.call("directive_syntax", Syntax | None)
        self._bare_walltimes = self.syntax.bare_walltimes if self.syntax else ()
        declared = [declare() for declare in plugins.each("declare_options", type)]
        try:
            self.schema = Schema(declared, self._bare_walltimes)
        except (TypeError, NameError) as error:
            label = plugins.providers[-1].label
            raise PluginError(
                f"{label} must declare its options as a dataclass: {error}"
            ) from error
        self.settings = self.schema.resolve(*layers)
        self.folder = Folder.of(cluster_id, self.settings.commands.shared_temp_directory)

    @classmethod
    def draw_up(
        cls,
        scheduler: str,
        keywords: Mapping[str, Any],
        execute: Executor = transport.run,
        cluster_id: str | None = None,
    ) -> Blueprint:
        """Gather and check the options. Whatever is wrong with them comes out here."""
        keywords = dict(keywords)
        extra = keywords.pop("plugins", None) or ()
        plugins = Plugins(scheduler, extra if isinstance(extra, list | tuple) else [extra])
        configured = [config_layer(p.name) for p in plugins.providers if p.name]
        if section := keywords.pop("config_name", None):
            configured.append(config_layer(section, required=True))
        draft = cls(
            plugins, [*configured, layer(keywords, "")], cluster_id or secrets.token_hex(4), execute
        )
        draft.schema.refuse_unknown(keywords)
        for values in configured:
            draft.schema.warn_of_unknown(values)
        blueprint = cls(plugins, [*draft._inspect_site(), *draft.layers], draft.cluster_id, execute)
        _ = blueprint.policy, blueprint.submit_command(blueprint.job())
        return blueprint

    def run(self, command: Command, timeout: float | None = None) -> Result:
        limit = self.settings.commands.command_timeout.total_seconds()
        return self._execute(command, min(limit, timeout or limit))

    def job(self, tag: str | None = None, size: int = 1) -> JobSpec:
        tag = tag or f"{self.cluster_id}-1"
        return dataclasses.replace(self._job, tag=tag, array_size=size)

    def header(self, job: JobSpec) -> list[str]:
        return header.compose(self.plugins, job, self.settings.job, self.syntax)

    def script(self, job: JobSpec, contact: Contact) -> str:
        script = Script(self.settings, self.shape, self.folder, job, self._variables(job), contact)
        return script.render(self.header(job))

    def submit_command(self, job: JobSpec) -> Command:
        script, lines = self.folder.script(job.tag), self.header(job)
        command: Command = self.plugins.call(
            "submit_command", Command, job=job, script=script, header=lines
        )
        return command

    def log_path(self, key: str) -> Path:
        tag, _, index = key.rpartition("-")
        return Path(f"{self.job(tag).log_stem}-{index}.log")

    @functools.cached_property
    def shape(self) -> Shape:
        return shape_of(self.settings.job, self.settings.worker)

    @functools.cached_property
    def policy(self) -> Policy:
        commands, lifetime, worker = (
            self.settings.commands,
            self.settings.lifetime,
            self.settings.worker,
        )
        arrays = commands.arrays and self._variables(self.job()).array_index
        own_lifetime = worker.has_flag("--lifetime") and not worker.has_flag("--lifetime-restart")
        walltime = self._true_walltime()
        drain = lifetime.drain and not own_lifetime
        early = (lifetime.drain_margin or timedelta()) + (lifetime.drain_stagger or timedelta())
        if drain and walltime and early >= walltime:
            raise ConfigError(
                f"drain_margin and drain_stagger leave nothing of the {walltime} walltime."
            )
        if (
            drain
            and walltime is None
            and (self._job.walltime or "walltime" in self._job.user_settings)
        ):
            warnings.warn(
                "The jobs' time limit cannot be told from their directives, so they will not be "
                "drained before it. Set drain=False to silence this.",
                stacklevel=2,
            )
        return Policy(
            workers_per_job=self.shape.processes,
            max_array_size=commands.max_array_size if arrays else 1,
            max_queued_jobs=commands.max_queued_jobs,
            can_poll=self.plugins.has("query_status"),
            can_search=self.plugins.has("find_submission"),
            poll_interval=commands.poll_interval.total_seconds(),
            startup_timeout=lifetime.startup_timeout.total_seconds(),
            close_timeout=lifetime.close_timeout.total_seconds(),
            walltime=_seconds(walltime),
            drain=drain,
            drain_margin=_seconds(lifetime.drain_margin),
            drain_stagger=_seconds(lifetime.drain_stagger),
        )

    @functools.cached_property
    def _job(self) -> JobSpec:
        options = self.settings.job
        directives = header.users_directives(options, self.syntax.prefix) if self.syntax else []
        user_settings = header.settings_in(directives, self.syntax)
        if "array" in user_settings:
            raise ConfigError(
                "job_extra_directives cannot ask for an array. Use scale(jobs=), which submits one."
            )
        return JobSpec(
            name=user_settings.get("name") or options.job_name,
            cores=self._cores_to_ask_for(),
            memory=options.memory,
            walltime=options.walltime,
            queue=options.queue,
            project=options.project,
            account=options.account,
            gpus=options.gpus,
            log_directory=options.log_directory or self.folder.logs,
            shell=self.settings.script.shell,
            user_settings=user_settings,
            options=self.settings.own,
        )

    def _cores_to_ask_for(self) -> int:
        cores, worker = self.settings.job.cores, self.settings.worker
        return (
            (worker.processes or 1) * (worker.threads_per_worker or 1) if cores == "auto" else cores
        )

    def _variables(self, job: JobSpec) -> Variables:
        return self.plugins.call("job_variables", Variables | None, job=job) or Variables()

    def _inspect_site(self) -> list[Layer]:
        run = functools.partial(self.run, timeout=_INSPECTION_TIMEOUT)
        inspectors = self.plugins.each("inspect_site", Mapping | None, run)
        return [layer(inspect(job=self.job()) or {}, "the site") for inspect in inspectors]

    def _true_walltime(self) -> timedelta | None:
        """The limit that the final directives ask for, which the user may have changed."""
        lines = self.header(self.job())
        if not self.syntax or "walltime" not in self.syntax.settings:
            return self._job.walltime
        try:
            written = header.settings_in(lines, self.syntax)["walltime"]
            return parse_walltime(written, self._bare_walltimes)
        except (KeyError, ValueError):
            return None


def _seconds(span: timedelta | None) -> float | None:
    return None if span is None else span.total_seconds()
