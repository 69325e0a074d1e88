"""All that is settled about a pool's jobs before the first is submitted."""

from __future__ import annotations

import dataclasses
import re
import textwrap
import warnings
import zlib
from dataclasses import dataclass
from datetime import timedelta

from dask.utils import format_bytes

from jobqueue_core.batch.request import JobRequest
from jobqueue_core.errors import ConfigError, JobqueueError
from jobqueue_core.fleet import Policy, Submit
from jobqueue_core.host.folder import Folder
from jobqueue_core.jobscript.header import settings_in, walltime_in
from jobqueue_core.jobscript.script import Contact, Script
from jobqueue_core.model import JobSpec, without_secrets
from jobqueue_core.options.old_names import RENAMED
from jobqueue_core.options.shape import Shape, shape_of
from jobqueue_core.options.units import is_unlimited


@dataclass(frozen=True, kw_only=True)
class JobTemplate(JobRequest):
    """A request as the plugins have adjusted it, with all that follows from it."""

    requested: JobSpec
    """The spec before ``adjust_job``."""
    launcher: str
    shape: Shape
    policy: Policy

    def script(self, job: JobSpec, contact: Contact, instead_of_workers: str = "") -> str:
        script = Script(
            settings=self.settings,
            shape=self.shape,
            folder=self.folder,
            launcher=self.launcher,
            job=job,
            variables=self.variables(job),
            contact=contact,
            by_hand=job.tag == self.job_by_hand().tag,
            instead_of_workers=instead_of_workers,
        )
        header_is_passed_on = self.syntax is not None and not self.syntax.prefix
        return script.render([] if header_is_passed_on else self.header(job))

    def shown(self, contact: Contact) -> str:
        """All the text that the batch scheduler gets for one job."""
        script = self.script(self.job(), contact)
        description = self._description(self.job(), script)
        return script if description is None else f"{description}\n\n{script}"

    def job_by_hand(self) -> JobSpec:
        """One that the user submits. Its tag is of no pool, so nothing takes it for one of ours."""
        return self.job(f"{zlib.crc32(self.pool_id.encode()):08x}-1")

    def shown_by_hand(self, contact: Contact) -> str:
        """What to submit. A description names the script's file, and shows it only as comments."""
        job = self.job_by_hand()
        script = self.script(job, contact)
        description = self._description(job, script)
        if description is None:
            return script
        return f"{description}\n\n{textwrap.indent(script, '# ')}"

    def in_folder(self, folder: Folder) -> JobTemplate:
        """The same jobs, with their private files in another place."""
        spec = dataclasses.replace(self.spec, inputs=folder.inputs)
        if spec.log_directory == self.folder.logs:
            spec = dataclasses.replace(spec, log_directory=folder.logs)
        return dataclasses.replace(self, folder=folder, spec=spec)

    def has_option(self, name: str) -> bool:
        return name in self.settings.origins or name in RENAMED

    def _description(self, job: JobSpec, script: str) -> str | None:
        """The text that the submit command reads, unless that is the script itself."""
        command = self.first_command(job, script)
        if not isinstance(command.stdin, str) or command.stdin == script:
            return None
        return without_secrets(command.stdin, command.secrets).rstrip()


def template_for(request: JobRequest) -> JobTemplate:
    """Let the plugins adjust the job. Every hook that builds it is tried, so errors come now."""
    spec = request.spec
    for adjuster in reversed(request.plugins.each("adjust_job")):
        spec = adjuster.call(job=spec) or spec
    final = dataclasses.replace(request, spec=spec)
    launcher = _launcher_of(final)
    shape = shape_of(spec, final.settings.worker, auto_cores=final.settings.job.auto_cores)
    written = settings_in(final.header(final.job()), final.syntax)
    policy = _policy_of(final, shape, written)
    final.first_command(final.job())
    _refuse_ignored_gpu_type(final)
    _warn_of_missed_skips(final)
    _warn_of_too_few_cores(spec, written)
    return JobTemplate(
        **vars(final), requested=request.spec, launcher=launcher, shape=shape, policy=policy
    )


def _launcher_of(request: JobRequest) -> str:
    job = request.job()
    launcher = request.settings.script.launcher or request.plugins.ask("build_launcher", job=job)
    if job.nodes > 1 and not launcher:
        raise ConfigError(
            f"nodes={job.nodes}, but {request.plugins.name} has no way to start a command on "
            "every node. If your site has one, give it as launcher=."
        )
    return launcher or ""


def _refuse_ignored_gpu_type(request: JobRequest) -> None:
    """A plugin that knows nothing of types would ask for any GPU, and nobody would be told."""

    def submission(job: JobSpec) -> object:
        # The plugin's own lines count too, since the user's may have replaced them.
        generated = request.plugins.require("build_header", job=job)
        return generated, request.header(job), request.first_command(job)

    job = request.job()
    if job.gpu_type and submission(job) == submission(dataclasses.replace(job, gpu_type=None)):
        raise ConfigError(
            f"{request.plugins.name} cannot ask for a type of GPU. Set gpus={job.gpus}, and ask "
            f"for {job.gpu_type} in your site's way, with queue= or job_extra_directives=."
        )


def _warn_of_too_few_cores(job: JobSpec, written: dict[str, str]) -> None:
    each, tasks = written.get("cores", ""), written.get("tasks", "1")
    if each.isdecimal() and tasks.isdecimal() and "exclusive" not in written:
        cores = int(each) * max(1, int(tasks) // job.nodes)
        if cores < job.cores:
            message = (
                f"The directives ask for {cores} cores, but the workers use cores={job.cores}."
            )
            warnings.warn(message, stacklevel=2)


def _warn_of_missed_skips(request: JobRequest) -> None:
    """A skip such as ``--mem=4G`` was written for dask-jobqueue, which spells values otherwise."""
    generated = request.plugins.require("build_header", job=request.job())
    for text in request.settings.job.job_directives_skip:
        flag = re.match(r"\D+(?=\d)", text)
        if flag and not any(text in line for line in generated):
            for line in set(generated) & set(request.header(request.job())):
                if flag[0] in line and settings_in([line], request.syntax):
                    warnings.warn(
                        f"job_directives_skip has {text!r}, which does not skip {line!r}. "
                        f"To skip that, write {flag[0]!r}.",
                        stacklevel=2,
                    )


def _true_walltime(request: JobRequest, written: dict[str, str]) -> timedelta | None:
    """The limit that the final directives ask for, which the user may have changed."""
    if not request.syntax or "walltime" not in request.syntax.settings:
        return request.spec.walltime
    return walltime_in(written, request.syntax)


def _policy_of(request: JobRequest, shape: Shape, written: dict[str, str]) -> Policy:
    walltime = _true_walltime(request, written)
    commands, lifetime = request.settings.commands, request.settings.lifetime
    arrays = commands.arrays and request.variables(request.job()).array_index
    return Policy(
        workers_per_job=shape.workers,
        cores_per_job=_cores_asked(request.spec, written),
        gpus_per_job=request.spec.gpus * request.spec.nodes,
        nodes_per_job=request.spec.effective.nodes,
        max_array_size=commands.max_array_size if arrays else 1,
        max_queued_jobs=commands.max_queued_jobs,
        can_poll=request.plugins.has("query_status"),
        can_search=request.plugins.has("find_submission"),
        can_ask_history=request.plugins.has("query_history"),
        can_exclude=_can_exclude(request),
        can_shorten=_can_shorten(request),
        poll_interval=commands.poll_interval.total_seconds(),
        startup_timeout=lifetime.startup_timeout.total_seconds(),
        close_timeout=lifetime.close_timeout.total_seconds(),
        walltime=_seconds(walltime),
        replace=lifetime.replace,
        drain=_drains(request, walltime),
        drain_margin=_seconds(lifetime.drain_margin),
        drain_stagger=_seconds(lifetime.drain_stagger),
        idle_limit=request.settings.cluster.idle_limit.total_seconds(),
        request=_in_words(request, walltime),
    )


def _can_exclude(request: JobRequest) -> bool:
    plain, avoiding = request.job(), request.job(excluded=("node",))
    if request.header(plain) != request.header(avoiding):
        return True
    return request.first_command(plain) != request.first_command(avoiding)


def _can_shorten(request: JobRequest) -> bool:
    """Not if the user's own directive sets the walltime, or the plugin takes none."""

    def submission(seconds: int) -> object:
        job = request.job_for(Submit(request.job().tag, 1, walltime=seconds))
        return request.header(job), request.first_command(job)

    try:
        return submission(60) != submission(120)
    except JobqueueError:
        return False


def _cores_asked(job: JobSpec, written: dict[str, str]) -> int:
    """The directives may ask for more or fewer than the workers use."""
    each, tasks = written.get("cores", ""), written.get("tasks", "1")
    in_directives = int(each) * int(tasks) if each.isdecimal() and tasks.isdecimal() else 0
    if in_directives and job.nodes == 1 and "exclusive" not in written:
        return in_directives
    return max(in_directives, job.cores * job.nodes)


def _in_words(request: JobRequest, walltime: timedelta | None) -> str:
    job = request.spec
    asked = {
        "walltime": walltime,
        "nodes": job.nodes if job.nodes > 1 else None,
        "cores": job.cores,
        "memory": job.memory and format_bytes(job.memory),
        "gpus": job.gpus,
        "queue": job.queue,
        "account": job.account,
    }
    asked |= {name: job.user_settings[name] for name in asked if name in job.user_settings}
    return ", ".join(f"{name}={value}" for name, value in asked.items() if value)


def _drains(request: JobRequest, walltime: timedelta | None) -> bool:
    lifetime = request.settings.lifetime
    if not lifetime.drain:
        return False
    early = (lifetime.drain_margin or timedelta()) + (lifetime.drain_stagger or timedelta())
    if walltime and early >= walltime:
        raise ConfigError(
            f"drain_margin and drain_stagger leave nothing of the {walltime} walltime."
        )
    asked = request.spec.user_settings.get("walltime", request.spec.walltime)
    if walltime or asked is None or is_unlimited(request.settings.origins["walltime"].value):
        return True
    if is_unlimited(asked):  # A site may set a limit all the same.
        cause, remedy = "A directive asks for no time limit", 'walltime="unlimited"'
    else:
        cause, remedy = "The jobs' time limit cannot be told from their directives", "drain=False"
    warnings.warn(
        f"{cause}, so jobs will not be drained unless the batch scheduler reports their end. "
        f"Set {remedy} to silence this.",
        stacklevel=2,
    )
    return True


def _seconds(span: timedelta | None) -> float | None:
    return None if span is None else span.total_seconds()
