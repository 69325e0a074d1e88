"""``record``: saves what a real scheduler says, as samples for the kit or for a bug report."""

from __future__ import annotations

import contextlib
import getpass
import json
import re
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from jobqueue_core.batch.configure import configure
from jobqueue_core.cli.flags import ClusterCommand
from jobqueue_core.errors import ConfigError, SubmitError
from jobqueue_core.fleet import Accepted, Cancel, Forget, Rejected
from jobqueue_core.host import transport
from jobqueue_core.model import Command, Result, without_secrets
from jobqueue_core.plugins.samples import Samples
from jobqueue_core.recovery.guard import CleanupGuard
from jobqueue_core.recovery.recorded import RecordedClient

_PROBE = {"job_script_prologue": ["sleep 120", "exit 0"]}
_LOOKS_FOR_THE_END, _SECONDS_BETWEEN_LOOKS = 30, 2


@click.command(cls=ClusterCommand)
@click.option("--output", "-o", type=click.File("w", lazy=True), default="-", help="File to write.")
def record(scheduler: str, options: dict[str, Any], output: Any) -> None:
    """Submit and cancel a few probe jobs, and save what the scheduler says."""
    recorder = _Recorder(scheduler, options | _PROBE)
    samples = recorder.samples()
    secrets = [json.dumps(secret)[1:-1] for secret in recorder.secrets]
    output.write(anonymous(without_secrets(samples.to_json(), secrets)))
    missing = [name for name, sample in vars(samples).items() if not sample and name != "site"]
    click.echo(f"Not recorded: {', '.join(missing)}. Add those that apply by hand.", err=True)
    click.echo("Your names and this host's were replaced. Read it before you share it.", err=True)


def anonymous(text: str) -> str:
    host, full_name = socket.gethostname(), socket.getfqdn()
    names = {
        str(Path.cwd()): "/project",
        sys.executable: "python",
        str(Path.home()): "/home/user",
        full_name: "host",
        full_name.partition(".")[2]: "example.org",
        host: "host",
        host.partition(".")[0]: "host",
        getpass.getuser(): "user",
    }
    pattern = "|".join(
        map(re.escape, sorted((n for n in names if len(n) > 1), key=len, reverse=True))
    )
    # JSON writes a line's end as \n, whose letter is no part of the next word.
    return re.sub(
        rf"(?:(?<=\\[nt])|(?<![A-Za-z0-9]))(?:{pattern})(?![A-Za-z0-9])",
        lambda m: names[m[0]],
        text,
    )


class _Recorder:
    """Takes probe jobs through their lives, and keeps each command's result."""

    def __init__(self, scheduler: str, options: dict[str, Any]) -> None:
        self._scheduler, self._options = scheduler, options
        self._heard: list[Result] = []
        self._site: dict[str, Result] = {}
        self.secrets: set[str] = set()

    def samples(self) -> Samples:
        found: dict[str, Any] = {}
        with self._client() as client:
            self._site = {str(result.command): result for result in self._take()}
            pool_id, policy = client.template.pool_id, client.template.policy
            tag, array_tag = f"{pool_id}-1", f"{pool_id}-2"
            answer = client.submit(tag, 1)
            if isinstance(answer, Rejected):
                raise SubmitError(f"The probe job was not accepted. {answer.message}")
            before, (accepted, *_) = self._take_submit(tag)
            self._site |= {str(result.command): result for result in before}
            found |= {"job_id": answer.job_ids[0], "tag": tag, "accepted": accepted}
            client.search(tag, 1)
            found["found"] = self._take()
            found |= self._follow(client, answer)
            if policy.max_array_size > 1 and isinstance(client.submit(array_tag, 2), Accepted):
                _, answers = self._take_submit(array_tag)
                found |= {"array": answers if answers[1:] else answers[0], "array_tag": array_tag}
        with contextlib.suppress(ConfigError), self._client(queue="no-such-queue") as client:
            self._take()
            tag = f"{client.template.pool_id}-1"
            if isinstance(client.submit(tag, 1), Rejected):
                found["refused"] = self._take_submit(tag)[1][0]
                client.forget([Forget(tag, 1)])
        return Samples(**found, site=self._site)

    def _follow(self, client: RecordedClient, job: Accepted) -> dict[str, Any]:
        found: dict[str, Any] = {}
        can_poll = client.template.policy.can_poll
        if can_poll:
            client.poll(job.job_ids)
            found["alive"] = self._take()
        client.cancel(Cancel(job.job_ids))
        for _ in range(_LOOKS_FOR_THE_END if can_poll else 0):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            self._take()
            statuses = client.poll(job.job_ids)
            status = None if isinstance(statuses, Rejected) else statuses.get(job.job_ids[0])
            if status is None or status.state.ended:
                found["gone"] = self._take()
                client.cancel(Cancel(job.job_ids))
                found["cancel_gone"] = self._heard[0]
                break
        self._take()
        return found

    @contextlib.contextmanager
    def _client(self, **more: Any) -> Iterator[RecordedClient]:
        """With the same care for its jobs as a cluster has."""
        from distributed.security import Security

        from jobqueue_core.cluster import write_inputs

        template = configure(self._scheduler, self._options | more, self._execute)
        guard, address = CleanupGuard(template, lambda: False), "tcp://127.0.0.1:0"
        try:
            yield guard.begin(
                "recorder", address, lambda: write_inputs(template, address, Security())
            )
        finally:
            guard.cancel_and_end()

    def _execute(self, command: Command, timeout: float) -> Result:
        self.secrets.update(command.secrets)
        result = transport.run(command, timeout)
        if str(command) not in self._site:  # The kit answers those whenever they are asked.
            self._heard.append(result)
        return result

    def _take_submit(self, tag: str) -> tuple[list[Result], list[Result]]:
        """What came before the command that took the script, and all from there on."""
        heard = self._take()
        has_script = [
            position
            for position, result in enumerate(heard)
            if result.command and f"{tag}.sh" in f"{result.command} {result.command.stdin}"
        ]
        submit = max(has_script, default=len(heard) - 1)
        return heard[:submit], heard[submit:]

    def _take(self) -> list[Result]:
        heard, self._heard = self._heard, []
        return heard
