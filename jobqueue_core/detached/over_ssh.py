"""Starts, awaits and stops a detached cluster on the host behind ``submit_host``.

Each call runs `answer_over_ssh` over there, with a request on its stdin. It answers in one line.
"""

from __future__ import annotations

import json
import shlex
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from jobqueue_core.batch.user_options import UserOptions
from jobqueue_core.detached import order
from jobqueue_core.detached.files import ClusterFiles, Record, error_named
from jobqueue_core.detached.on_this_host import LONGEST_LOOK, STOP_TIMEOUT, OnThisHost
from jobqueue_core.errors import ConfigError, JobqueueError
from jobqueue_core.host import background
from jobqueue_core.host.ssh import Ssh
from jobqueue_core.options.sources import Config
from jobqueue_core.version import __version__

_ANSWER = "jobqueue answer: "
_TIMEOUT = STOP_TIMEOUT + 3 * LONGEST_LOOK


class OverSsh:
    """As `OnThisHost`, which does the work over there."""

    def __init__(self, name: str, host: str, python: str | None) -> None:
        self.name, self.ssh, self._python = name, Ssh(host), python

    @classmethod
    def remembered(cls, name: str) -> OverSsh | None:
        """Where this host last started or found a cluster of that name, if not here."""
        where = ClusterFiles.of(name).read(Record.ELSEWHERE)
        return cls(name, where["host"], where["python"]) if where else None

    def start(self, options: UserOptions) -> dict[str, Any]:
        started: dict[str, Any] = self._ask("start", order.pack(options, for_another_host=True))
        files = ClusterFiles.of(self.name)
        try:
            files.create()
            files.write(Record.ELSEWHERE, {"host": self.ssh.host, "python": self._python})
        except OSError as error:
            message = f"connect() and `jobqueue stop` will not find this cluster here: {error}."
            warnings.warn(message, stacklevel=2)
        return started

    def look(self, known: str = "") -> dict[str, Any]:
        return dict(self._ask("look", known))

    def stop(self) -> bool:
        was_running = bool(self._ask("stop"))
        ClusterFiles.of(self.name).remove(Record.ELSEWHERE)
        return was_running

    def is_running(self) -> bool:
        return bool(self._ask("is_running"))

    def resume(self) -> dict[str, Any] | None:
        if (started := self._ask("resume")) is None:
            ClusterFiles.of(self.name).remove(Record.ELSEWHERE)
        return started and dict(started)

    def revive(self) -> None:
        self._ask("revive")

    def set_budget(self, core_hours: float) -> bool:
        return bool(self._ask("set_budget", core_hours))

    def status(self) -> dict[str, Any] | None:
        status = self._ask("status")
        return status and dict(status)

    def why_not_running(self) -> str:
        return str(self._ask("why_not_running"))

    def _ask(self, method: str, *arguments: Any) -> Any:
        host = self.ssh.host
        request = {"name": self.name, "host": host, "method": method, "arguments": arguments}
        python = self._python or f'"$(command -v {shlex.quote(sys.executable)} || echo python3)"'
        # printf is part of the shell, so the request shows in no command line.
        text = shlex.quote(json.dumps(request))
        code = f"printf %s {text} | {python} -m {background.ENTRY_POINT} answer"
        result = self.ssh.shell(code, _TIMEOUT, login=True)
        if result.cut_short:
            raise JobqueueError(
                f"Cannot reach submit_host={host!r}. {result.message}\n"
                f"`ssh {host} true` must work without asking anything."
            )
        if _ANSWER not in result.stdout:
            raise ConfigError(
                f"Cannot run jobqueue on {host}: {result.stderr.strip()[-1000:]}\nSet python= to "
                f"the path of an interpreter there that has jobqueue-core "
                f"{__version__} and the plugin."
            )
        answer = json.loads(result.stdout.rpartition(_ANSWER)[2].splitlines()[0])
        if "error" in answer:
            raise error_named(answer["error"], f"On {host}: {answer['message']}")
        return answer["value"]


def _answer(request: Mapping[str, Any]) -> Any:
    place = OnThisHost(request["name"])
    if request["method"] != "start":
        return getattr(place, request["method"])(*request["arguments"])
    scheduler, keywords = order.unpack(*request["arguments"])
    keywords |= {"name": request["name"], "submit_host": ""}
    own = UserOptions(scheduler, keywords, Config()).scheduler_job_layer()
    if own is not None:
        values = {name: given.value for name, given in own.items()}
        keywords["scheduler_job"] = {"submit_host": request["host"]} | values
    return place.start(UserOptions(scheduler, keywords, Config()))


def answer_over_ssh() -> None:
    try:
        outcome = {"value": _answer(json.load(sys.stdin))}
    except JobqueueError as problem:
        outcome = {"error": type(problem).__name__, "message": str(problem)}
    print(f"\n{_ANSWER}{json.dumps(outcome)}")
