"""The options that every scheduler has. Each stands here once, with its default and its help.

A field added to one of these groups becomes a keyword, a config key and a command-line flag. Each
group's docstring is its heading in the manual.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
import shlex
import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

from jobqueue_core.errors import ConfigError
from jobqueue_core.model import Bytes, Command
from jobqueue_core.options.fields import Count, Gpus, Limit, Ports, Script, Walltime
from jobqueue_core.options.units import SMALLEST_MEMORY

STOCK_WORKER = "distributed.cli.dask_worker"
# Modest, since a home has a quota.
_NO_GPUS = Gpus(0)
# The "submit" of "flux submit": a plain word right after the program.
_SUBCOMMAND = re.compile(r"[a-z]+([-_][a-z]+)*")

Threshold = Literal[False] | float | None


@dataclass(frozen=True)
class JobOptions:
    """What each job asks for"""

    cores: Annotated[
        Count | Literal["auto"],
        "Cores per job. `auto` asks for one, and uses as many as the job is given.",
    ] = 1
    memory: Annotated[
        Bytes | None, "Memory per job, such as `16GiB`. Unset, workers use what the job is given."
    ] = None
    walltime: Annotated[
        Walltime | None,
        "Time limit, such as `90m`, `1-12:00:00` or `unlimited`. A `null` in YAML asks for none.",
    ] = None
    queue: Annotated[str | None, "Queue or partition."] = None
    project: Annotated[str | None, "Project to bill."] = None
    account: Annotated[str | None, "Account to bill."] = None
    gpus: Annotated[
        Gpus, "GPUs per node, as `2` or `a100:2`. Each gets a worker, unless `processes` is set."
    ] = _NO_GPUS
    nodes: Annotated[Count, "Nodes per job. Cores, memory and processes are then per node."] = 1
    job_name: Annotated[str, "Name in the queue. A unique tag is appended."] = "dask-worker"
    log_directory: Annotated[
        Path | None, "Where job logs go. Unset, they go to the cluster's private folder."
    ] = None
    job_extra_directives: Annotated[
        tuple[str, ...],
        "Directives of your own. Each replaces a generated one that it clashes with.",
    ] = ()
    job_directives_skip: Annotated[
        tuple[str, ...], "Leave out each generated directive that contains one of these."
    ] = ()

    def __post_init__(self) -> None:
        if self.memory is not None and self.memory < SMALLEST_MEMORY:
            raise ConfigError(f"memory is only {self.memory} bytes. Write a size such as '16GiB'.")

    @property
    def auto_cores(self) -> bool:
        return self.cores == "auto"


@dataclass(frozen=True)
class ScriptOptions:
    """What each job runs"""

    shebang: Annotated[str, "First line of the script: sh, bash, zsh or ksh."] = (
        "#!/usr/bin/env bash"
    )
    job_script_prologue: Annotated[
        tuple[Script, ...], "Shell lines to run before the workers."
    ] = ()
    job_script_epilogue: Annotated[tuple[Script, ...], "Shell lines to run after the workers."] = ()
    launcher: Annotated[
        str | None, "Shell words that run a command once on every node. Unset, the scheduler's."
    ] = None
    python: Annotated[
        str | None, "Shell words that start Python on the node. Unset, this interpreter."
    ] = None

    def __post_init__(self) -> None:
        if not self.is_posix and (self.job_script_prologue or self.job_script_epilogue):
            raise ConfigError(
                f"shebang={self.shebang!r} must name sh, bash, zsh or ksh, as in '#!/bin/bash -l', "
                "and the prologue and epilogue must be written for that shell."
            )
        if not (self.python or sys.executable):
            raise ConfigError("This interpreter does not know its own path. Set python=.")

    @property
    def shell(self) -> str:
        """The path of the interpreter that the shebang names."""
        named = re.match(r"#!\s*(?:\S*/env\s+(?:-S\s*)?)?(\S+)", self.shebang)
        return str(Path("/bin", named[1])) if named else ""

    @property
    def is_posix(self) -> bool:
        return bool(re.fullmatch(r"(ba|da|z|k|mk|a)?sh", Path(self.shell).name))


@dataclass(frozen=True)
class WorkerOptions:
    """The Dask workers of each job"""

    processes: Annotated[
        Count | None, "Workers per job. Unset, up to 4 cores get one each, and 16 cores get 4."
    ] = None
    threads_per_worker: Annotated[
        Count | None, "Task threads per worker. Unset, the workers share out the cores."
    ] = None
    blas_threads: Annotated[
        Count | None, "Threads that OpenMP, MKL and OpenBLAS may start in a task. Unset, one."
    ] = None
    nanny: Annotated[bool, "Watch and restart each worker with a nanny process."] = True
    start_method: Annotated[
        Literal["spawn", "forkserver"] | None,
        "How nannies start workers. Unset, `forkserver` wherever that is faster.",
    ] = None
    local_directory: Annotated[
        str | None, "Where workers spill. `~` and `$VARIABLES` are expanded on the node."
    ] = None
    death_timeout: Annotated[
        timedelta, "How long a new worker tries to reach the Dask scheduler."
    ] = timedelta(seconds=60)
    interface: Annotated[
        str | None, "Network interface of the workers and, by default, of the Dask scheduler."
    ] = None
    worker_port: Annotated[Ports | None, "Port, or range such as `9000:9100`, of the workers."] = (
        None
    )
    nanny_port: Annotated[Ports | None, "Port or range of the nannies."] = None
    memory_target: Annotated[
        Threshold, "Share of a worker's memory at which stored results spill, or `False`."
    ] = None
    memory_spill: Annotated[
        Threshold, "Share in use by the whole process at which they spill, or `False`."
    ] = None
    memory_pause: Annotated[Threshold, "Share at which a worker starts no tasks, or `False`."] = (
        None
    )
    memory_terminate: Annotated[Threshold, "Share at which a worker restarts, or `False`."] = None
    resources: Annotated[
        dict[str, Any], "Dask resources of each worker. GPUs add `GPU` by themselves."
    ] = field(default_factory=dict)
    worker_command: Annotated[str, "Python module that runs the workers."] = STOCK_WORKER
    worker_extra_args: Annotated[tuple[str, ...], "Shell words added to the worker command."] = ()

    def __post_init__(self) -> None:
        for name, share in self.thresholds.items():
            if share is not False and not 0 < share <= 1:
                raise ConfigError(f"memory_{name}={share!r} must lie between 0 and 1, or be False.")
        for name, amount in self.resources.items():
            if not re.fullmatch(r"[^\s,=]+=[0-9]+(\.[0-9]*)?(e\+?[0-9]+)?", f"{name}={amount}"):
                raise ConfigError(
                    f"resources must map plain names to numbers, not {name!r} to {amount!r}."
                )
        if self.has_flag("--nworkers"):
            raise ConfigError("worker_extra_args cannot hold --nworkers. Set processes= instead.")

    @property
    def thresholds(self) -> dict[str, float]:
        shares = {
            n: getattr(self, f"memory_{n}") for n in ("target", "spill", "pause", "terminate")
        }
        return {name: share for name, share in shares.items() if share is not None}

    def has_flag(self, flag: str) -> bool:
        return bool(re.search(rf"(^|\s){flag}([\s=]|$)", " ".join(self.worker_extra_args)))


@dataclass(frozen=True)
class CommandOptions:
    """Talking to the batch scheduler"""

    arrays: Annotated[bool, "Submit many jobs as one array, where the scheduler can."] = True
    max_array_size: Annotated[Count, "Most jobs in one array."] = 1000
    max_queued_jobs: Annotated[Count | None, "Most jobs that wait in the queue at once."] = None
    poll_interval: Annotated[timedelta, "Least time between status polls."] = timedelta(seconds=10)
    command_timeout: Annotated[timedelta, "Time limit of one command."] = timedelta(seconds=60)
    submit_host: Annotated[str | None, "Run the scheduler's commands there, through `ssh`."] = None
    submit_command: Annotated[
        str | None,
        "Words that take the place of the submit program, such as a site's wrapper. "
        "The subcommand, as in `flux submit`, is kept unless you give one.",
    ] = None
    submit_command_extra: Annotated[tuple[str, ...], "More arguments for the submit program."] = ()
    cancel_command: Annotated[str | None, "Words that take the place of the cancel program."] = None
    cancel_command_extra: Annotated[tuple[str, ...], "More arguments for the cancel program."] = ()
    shared_temp_directory: Annotated[
        Path | None,
        "Folder for keys and scripts, which the nodes must see. Unset, `~/.local/state/jobqueue`.",
    ] = None

    def __post_init__(self) -> None:
        if not self.command_timeout:
            raise ConfigError("command_timeout must be longer than zero.")
        for name in ("submit_command", "cancel_command"):
            try:
                shlex.split(getattr(self, name) or "")
            except ValueError as problem:
                raise ConfigError(
                    f"Cannot use {name}={getattr(self, name)!r}: {problem}."
                ) from None

    def customised(
        self, command: Command, verb: Literal["submit", "cancel"], values: Collection[str | None]
    ) -> Command:
        """With the user's program and arguments. ``values``, such as ids, are no subcommands."""
        program, *words = map(str, command.argv)
        subcommand = list(
            itertools.takewhile(lambda w: _SUBCOMMAND.fullmatch(w) and w not in values, words)
        )
        arguments = command.argv[1 + len(subcommand) :]
        own = shlex.split(getattr(self, f"{verb}_command") or "") or [program]
        if _names_a_subcommand(own, program, subcommand):
            subcommand = []
        extra = getattr(self, f"{verb}_command_extra")
        return dataclasses.replace(command, argv=[*own, *subcommand, *extra, *arguments])


def _names_a_subcommand(own: list[str], program: str, subcommand: list[str]) -> bool:
    """For ``flux submit``, "wrapper submit" does and so does "flux run", but not "sudo flux"."""
    if subcommand and subcommand[-1] in own[1:]:
        return True
    return any(
        Path(word).name == Path(program).name and _SUBCOMMAND.fullmatch(following)
        for word, following in itertools.pairwise(own)
    )


@dataclass(frozen=True)
class LifetimeOptions:
    """The start and the end of each job"""

    startup_timeout: Annotated[
        timedelta, "How long a running job may lack workers before it is given up."
    ] = timedelta(minutes=10)
    close_timeout: Annotated[
        timedelta, "How long a job may take to exit once it is told to, epilogue included."
    ] = timedelta(seconds=30)
    replace: Annotated[bool, "Submit a new job for each that ends."] = True
    drain: Annotated[bool, "Replace each job, and move its results, before its walltime."] = True
    drain_margin: Annotated[
        timedelta | None, "How long before its walltime a job stops taking tasks."
    ] = None
    drain_stagger: Annotated[
        timedelta | None, "Jobs drain up to this much earlier, so as not to leave together."
    ] = None
    overlap: Annotated[bool, "Under `scale`, let a replacement start before the old job ends."] = (
        True
    )


@dataclass(frozen=True)
class ClusterOptions:
    """The Dask scheduler"""

    name: Annotated[str | None, "Name of the cluster."] = None
    n_workers: Annotated[int, "Workers to ask for at once."] = 0
    pools: Annotated[dict[str, Any], "Kinds of job by name, each with options of its own."] = field(
        default_factory=dict
    )
    detach: Annotated[
        bool | None, "Run the cluster in a process that outlives this one, or attach to it."
    ] = None
    scheduler_job: Annotated[
        dict[str, Any] | None, "Run it in a batch job with these options. It implies `detach`."
    ] = None
    in_allocation: Annotated[bool, "Use the nodes of the job that this process is in."] = False
    park_directory: Annotated[
        Path | None,
        "Folder where results are kept. Unset, `$SCRATCH`, or else `~/.local/state/jobqueue`.",
    ] = None
    park_limit: Annotated[
        Literal[0] | Bytes | None,
        "Most bytes to keep there. Unset, half of the free space. `0` turns parking off.",
    ] = None
    idle_limit: Annotated[
        timedelta, "How long an idle cluster keeps its jobs. An unused detached one rests then."
    ] = timedelta(hours=12)
    max_core_hours: Annotated[
        Limit | None, "Most core-hours that all the jobs of all pools may use."
    ] = None
    security: Annotated[
        bool | Any,
        "Unset, TLS with keys made for this cluster. `False` turns it off. Or a `Security`.",
    ] = None
    protocol: Annotated[str | None, "Dask's protocol. Unset, `tls`, or `tcp` without security."] = (
        None
    )
    scheduler_host: Annotated[str | None, "Address on which the Dask scheduler listens."] = None
    scheduler_interface: Annotated[str | None, "Network interface of the Dask scheduler."] = None
    scheduler_port: Annotated[
        Ports | None, "Port of the Dask scheduler, or a range such as `8786:8800`."
    ] = None
    contact_address: Annotated[
        str | None, "`host` or `host:port` that workers call instead, as behind NAT or a tunnel."
    ] = None
    dashboard_address: Annotated[str, "Where the dashboard listens."] = "127.0.0.1:8787"
    scheduler_options: Annotated[dict[str, Any], "Keywords for `distributed.Scheduler`."] = field(
        default_factory=dict
    )
    scheduler_cls: Annotated[Any, "A subclass of `distributed.Scheduler` to use."] = None
    silence_logs: Annotated[
        Literal["debug", "info", "warn", "warning", "error", "critical", False] | int,
        "Hide Dask's log messages below this level.",
    ] = "warning"

    def __post_init__(self) -> None:
        if not self.idle_limit:
            raise ConfigError("idle_limit must be longer than zero.")


GROUPS = (JobOptions, ScriptOptions, WorkerOptions, CommandOptions, LifetimeOptions, ClusterOptions)
