"""Writes the job script: a small POSIX shell supervisor around the stock ``dask worker``."""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import dask.config

from jobqueue_core.host.folder import PRELOAD, WORKER_CONFIG, WORKER_LAUNCHER, Folder
from jobqueue_core.model import JobSpec, Variables
from jobqueue_core.options.schema import STOCK_WORKER
from jobqueue_core.options.settings import Settings
from jobqueue_core.options.shape import Shape

# A batch scheduler that adds up resident sizes counts shared pages once for each process.
_ROOM_FOR_A_FORK_SERVER = 2**30
_START_METHOD = "DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD"
# By these a scheduler warns of a job's end. One that the user's prologue traps is left to it.
_WARNINGS = ("USR1", "USR2", "XCPU")
# A worker's own address, as it is written for a cluster without TLS.
_PLAIN_ADDRESS = r"""(--(?:listen|contact)-address[\s=]+["']?)tcp://"""
_LIFETIME = r"""(?<!\S)--lifetime(?:-stagger)?[\s=]+(?:"[^"]*"|'[^']*'|\$\([^)]*\)+|\S+)"""
# Read at once, since an upgrade may replace the files while a cluster runs.
_PARTS = {path.stem: path.read_text().strip() for path in Path(__file__).parent.glob("shell/*.sh")}


@dataclass(frozen=True)
class Contact:
    """What a worker needs to join one Dask scheduler. None of it is secret."""

    address: str = "tls://scheduler-not-started:0"
    arguments: Sequence[str] = ()
    """Shell words, in which ``$jq_inputs`` is the folder of input files."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Each value is a shell word too."""


@dataclass(frozen=True, kw_only=True)
class Script:
    """The script of one submission. The parts that never vary are files in ``shell/``."""

    settings: Settings
    shape: Shape
    folder: Folder
    launcher: str
    job: JobSpec
    variables: Variables
    contact: Contact
    by_hand: bool = False
    """The user submits it, any number of times, and no fleet follows it."""
    instead_of_workers: str = ""
    """Shell words for Python, which then runs that and no workers."""

    def render(self, header: Sequence[str]) -> str:
        options = self.settings.script
        if self.instead_of_workers:
            environment, preparation, command = [], [], f"{self._python} {self.instead_of_workers}"
        else:
            environment, command = self._environment(), self._worker_command()
            preparation = [
                self._launch_on_every_node(),
                self._budget(),
                self._choose_start_method(),
            ]
        parts = [
            [options.shebang, *header],
            self._identity(),
            self._warning_signals(),
            self._grant(),
            [_PARTS["begin"]],
            environment,
            options.job_script_prologue,
            *preparation,
            [_PARTS["deaf"], f"{command} &", _PARTS["wait"]],
            options.job_script_epilogue,
            ['exit "$jq_status"'],
        ]
        return "\n\n".join("\n".join(lines) for lines in parts if lines) + "\n"

    def _identity(self) -> list[str]:
        job, copied = self.job, self.variables.inputs
        index = self.variables.array_index if job.array_size > 1 else "1"
        key, status_files = f"{job.tag}-$jq_index", self._in_folder(self.folder.status_files)
        if self.by_hand:
            key, status_files = f"by-hand-$(uname -n)-{self.variables.job_id}-$$", "/dev/null"
        lines = [
            f'jq_index="{index}" jq_node=',
            _PARTS["node"] if job.nodes > 1 else "",
            f"jq_scheduler={shlex.quote(self.contact.address)}",
            f'jq_host="{self.variables.node}"',
            f'jq_key="{key}"',
            f"jq_folder={shlex.quote(str(self.folder.path))}",
            f"jq_script={self._in_folder(self.folder.script(job.tag))}",
            f"jq_status_files={status_files}",
            f"jq_inputs={self._in_folder(self.folder.inputs)}",
            f'[ -d "$jq_inputs" ] || jq_inputs="{copied}"' if copied else "",
            f'jq_log={shlex.quote(job.log_stem)}"-$jq_index.log"',
            f"jq_copy_log={shlex.quote(self._users_streams())}",
        ]
        return [line for line in lines if line]

    def _grant(self) -> list[str]:
        variables = self.variables
        return [
            f'jq_cores="{variables.cores}" jq_gpus="{variables.gpu_ids}"',
            f'jq_nodes="{variables.nodes}" jq_nodes_asked={self.job.nodes}',
            _PARTS["grant"],
        ]

    def _warning_signals(self) -> list[str]:
        """Two functions: a list in a variable would not be split into words by zsh."""
        prologue = "\n".join(self.settings.script.job_script_prologue)
        ours = [name for name in _WARNINGS if not re.search(rf"\btrap\b.*{name}", prologue, re.S)]
        hear = "".join(f"trap 'jq_warn {name}' {name}; " for name in ours)
        ignore = "".join(f"trap '' {name}; " for name in ours)
        if self.job.nodes > 1:  # on_nodes/grace_time.py says why a launcher sets this.
            if_asked = '[ -z "${JOBQUEUE_OUTLAST_SIGTERM:-}" ] ||'
            # The signal is for every process, and must not end the command that asks about it.
            on_term = 'trap "" TERM; jq_warned=yes; '
            on_term += 'sh -c "$JOBQUEUE_OUTLAST_SIGTERM" || jq_stop TERM; jq_hear_warnings'
            hear += f"{if_asked} trap '{on_term}' TERM; "
            ignore += f"{if_asked} trap '' TERM; "
        return [f"jq_hear_warnings() {{ {hear}:; }}", f"jq_ignore_warnings() {{ {ignore}:; }}"]

    def _users_streams(self) -> str:
        """Where ``begin.sh`` keeps those of stdout and stderr that the user sent to a file."""
        own = self.job.user_settings
        streams = ["9"] if "output" in own else []
        if "error" in own and own["error"] != own.get("output"):
            streams.append("8")
        return " ".join(streams)

    def _environment(self) -> list[str]:
        worker = self.settings.worker
        variables = {}
        if self.job.gpus:  # For the nanny preload.
            variables["JOBQUEUE_GPUS_AND_WORKERS"] = f"{self.job.gpus} {self.shape.processes}"
        for name, share in worker.thresholds.items():
            variables[f"DASK_DISTRIBUTED__WORKER__MEMORY__{name.upper()}"] = str(share)
        words = {**self.contact.environment, **{n: shlex.quote(v) for n, v in variables.items()}}
        exports = [f"export {name}={word}" for name, word in words.items()]
        return [*exports, f'export DASK_CONFIG="$jq_inputs/{WORKER_CONFIG}"']

    def _launch_on_every_node(self) -> list[str]:
        """The first run only starts this same script on each node, and waits."""
        if self.job.nodes == 1:
            return []
        launch = f'{self.launcher} "$jq_script" node "$jq_index" &'
        steps = [_PARTS["deaf"], launch, _PARTS["wait"], 'exit "$jq_status"']
        return ['if [ -z "$jq_node" ]; then', *steps, "fi"]

    @property
    def _measures_memory(self) -> bool:
        return self.job.memory is None or "memory" in self.job.user_settings

    def _budget(self) -> list[str]:
        lines = []
        if self.shape.threads is None or self._measures_memory:
            auto = self.settings.job.auto_cores
            lines += [
                f'jq_id="{self.variables.job_id}"',
                f'jq_cores="{self.variables.cores if auto else self.job.cores}"',
                f'jq_memory="{self.variables.memory}"',
                f"jq_memory_asked={self.job.memory or 0} jq_processes={self.shape.processes}",
                _PARTS["budget"],
            ]
        return lines

    @property
    def _start_method(self) -> str:
        # Never fork, even if the Dask config says so. A nanny has threads, and a worker that is
        # forked while one of them holds a lock waits for that lock for ever.
        configured = dask.config.get("distributed.worker.multiprocessing-method", "spawn")
        has_room = (self.job.memory or _ROOM_FOR_A_FORK_SERVER) >= _ROOM_FOR_A_FORK_SERVER
        gains = self.shape.processes > 1 or (self._can_use_launcher and has_room)
        default = "forkserver" if gains or configured != "spawn" else "spawn"
        return self.settings.worker.start_method or default

    @property
    def _can_use_launcher(self) -> bool:
        worker = self.settings.worker
        # The user's own python may be a container that cannot see our launcher, or a wrapper
        # that expects -m.
        is_stock = worker.worker_command == STOCK_WORKER and not self.settings.script.python
        return is_stock and worker.nanny

    @property
    def _shares_imports(self) -> bool:
        return self._can_use_launcher and self._start_method == "forkserver"

    @property
    def _pins_gpus(self) -> bool:
        return bool(self.job.gpus) and self.shape.processes > 1

    def _choose_start_method(self) -> list[str]:
        lines = [f"export {_START_METHOD}={self._start_method}"]
        if self._shares_imports:
            lines += [f"jq_launcher=$jq_inputs/{WORKER_LAUNCHER}"]
            lines += ['[ -r "$jq_launcher" ] || jq_launcher=']
        if self._pins_gpus:
            lines += [f"jq_preload=$jq_inputs/{PRELOAD}", _PARTS["preload"]]
        return lines

    def _in_folder(self, path: Path) -> str:
        return f'"$jq_folder/{path.relative_to(self.folder.path)}"'

    @property
    def _python(self) -> str:
        return self.settings.script.python or shlex.quote(sys.executable)

    def _worker_command(self) -> str:
        worker, processes = self.settings.worker, self.shape.processes
        stock = worker.worker_command == STOCK_WORKER
        threads = self.shape.threads or f"$((jq_cores > {processes} ? jq_cores / {processes} : 1))"
        memory = f"$((jq_memory / {processes}))"
        if self.job.memory is not None and not self._measures_memory:
            memory = str(self.job.memory // processes)
        resources = ",".join(
            f"{name}={amount:.17g}" for name, amount in self.shape.resources.items()
        )
        flags = {
            "--name": '"$jq_key$jq_node"',
            "--nworkers": processes if stock and processes > 1 else None,
            "--nthreads": threads,
            "--memory-limit": memory,
            "--death-timeout": f"{worker.death_timeout.total_seconds():g}",
            "--local-directory": worker.local_directory and _expanding(worker.local_directory),
            "--interface": worker.interface and shlex.quote(worker.interface),
            "--worker-port": _ports(worker.worker_port),
            "--nanny-port": _ports(worker.nanny_port),
            "--resources": resources and shlex.quote(resources),
            "--dashboard-address": "127.0.0.1:0",
        }
        words = [
            self._python,
            '${jq_launcher:+"$jq_launcher"} -m' if self._shares_imports else "-m",
            worker.worker_command,
            '"$jq_scheduler"',
            *(
                f"{flag} {value}"
                for flag, value in flags.items()
                if value and not worker.has_flag(flag)
            ),
            *self.contact.arguments,
        ]
        if stock:
            words.append("--nanny" if worker.nanny else "--no-nanny")
            if not worker.has_flag("--dashboard-address"):
                words.append("--no-dashboard")
            if self._pins_gpus:
                words.append('${jq_preload:+"--preload-nanny=$jq_preload"}')
        extra = " ".join(worker.worker_extra_args)
        restarts = worker.has_flag("--lifetime-restart")
        if self.job.effective.walltime and not restarts:  # Our own drain knows better when to go.
            extra = re.sub(_LIFETIME, "", extra)
        if self.contact.address.startswith("tls://"):
            extra = re.sub(_PLAIN_ADDRESS, r"\1tls://", extra)
        return " ".join([*words, extra]).rstrip()


def _ports(ports: range | None) -> str:
    if not ports:
        return ""
    return str(ports[0]) if len(ports) == 1 else f"{ports[0]}:{ports[-1]}"


def _expanding(path: str) -> str:
    """One shell word in which ``~``, ``$NAME``, ``${NAME}`` and ``${NAME:-x}`` alone are live."""
    if shlex.quote(path) == path:
        return path
    path = re.sub(r"^~(?=/|$)", "${HOME}", path)
    pieces = re.split(r"(\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*(?::?-[\w/.$-]*)?\})", path, flags=re.A)
    pieces[::2] = [re.sub(r'([\\"$`])', r"\\\1", text) for text in pieces[::2]]
    return '"' + "".join(pieces) + '"'
