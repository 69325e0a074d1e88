"""Runs commands on another host, through the user's own ssh."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import functools
import os
import re
import shlex
import stat
from dataclasses import dataclass
from pathlib import Path

from jobqueue_core.errors import ConfigError
from jobqueue_core.host import transport
from jobqueue_core.model import Command, Result

_FILE_TIMEOUT = 15
_SSH_FAILED = 255
# They set the command's output apart from a login's chatter, and its exit code from ssh's.
_BEGIN, _END = "--jobqueue-begin--", "--jobqueue-exit--"
# The user's own shell reads its own profile, and then hands over to sh. csh takes no -l beside -c,
# but ssh has already had it read ~/.cshrc.
_LOGIN = (
    'case ${SHELL:-csh} in *csh) exec /bin/sh -l -s ;; esac; exec "$SHELL" -l -c "exec /bin/sh -s"'
)
# A config that was written for logging in must not change what our commands do.
_OPTIONS = {
    "BatchMode": "yes",
    "ServerAliveInterval": "10",
    "ClearAllForwardings": "yes",
    "PermitLocalCommand": "no",
}
# An ssh refuses an option that it does not know: the first before OpenSSH 7.6, the rest before 8.7.
_NEWER_OPTIONS = {
    "RemoteCommand": "none",
    "SessionType": "default",
    "StdinNull": "no",
    "ForkAfterAuthentication": "no",
}
_SECONDS_SHARED = "120"


@dataclass(frozen=True)
class Ssh:
    """A host that the user can reach without being asked for anything."""

    host: str

    def run(self, command: Command, timeout: float) -> Result:
        """As `transport.run`. A login shell gives the PATH that the user knows."""
        line = shlex.join(map(str, command.argv))
        if isinstance(command.stdin, str):
            line = f"printf %s {shlex.quote(command.stdin)} | {line}"
        elif command.stdin:
            line += f" < {shlex.quote(str(command.stdin))}"
        code = _environment_of(command) + line
        result = self.shell(code, timeout, login=True, stop_on=command.stop_on)
        return dataclasses.replace(result, command=command)

    def shell(
        self, code: str, timeout: float = _FILE_TIMEOUT, *, login: bool = False, stop_on: str = ""
    ) -> Result:
        """The code goes on stdin, where nobody sees a key in it and no login shell parses it."""
        script = (
            f"echo {_BEGIN}; echo {_BEGIN} >&2\n"
            f"(\n{code}\n) </dev/null\n"
            f"printf '\\n{_END}%s' $? >&2\n"
        )
        shell = ["/bin/sh", "-c", shlex.quote(_LOGIN)] if login else ["/bin/sh", "-s"]
        argv = ["ssh", *self._options, "--", self.host, *shell]
        result = transport.run(Command(argv, stdin=script, stop_on=stop_on), timeout)
        stdout, stderr = (
            text.rpartition(f"{_BEGIN}\n")[2] for text in (result.stdout, result.stderr)
        )
        if ended := re.search(rf"\n{_END}(\d+)", stderr):
            return Result(int(ended[1]), stdout, stderr[: ended.start()], result.command)
        words = f"{stderr.strip()}\n(the connection to {self.host} failed)"
        return Result(result.returncode or _SSH_FAILED, "", words, result.command, cut_short=True)

    def must(self, code: str) -> str:
        """The output of shell code, or an `OSError` as the same work would raise here."""
        result = self.shell(code)
        if result.returncode:
            raise (ConnectionError if result.cut_short else OSError)(result.message)
        return result.stdout

    def read(self, path: Path) -> bytes:
        """A whole file, byte for byte."""
        return base64.b64decode(self.must(f"base64 < {shlex.quote(str(path))}"))

    def to_port(self, host_and_port: str) -> list[str]:
        """A command whose stdin and stdout are a connection to that place, made from this host."""
        return ["ssh", *self._options, "-W", host_and_port, "--", self.host]

    def state_home(self) -> Path:
        try:
            return Path(self.must('printf %s "${XDG_STATE_HOME:-$HOME/.local/state}"'), "jobqueue")
        except OSError as error:
            raise ConfigError(
                f"Cannot use submit_host={self.host!r}. {error}\n"
                f"`ssh {self.host} true` must work without asking anything."
            ) from None

    @functools.cached_property
    def _options(self) -> list[str]:
        listing = transport.run(Command(["ssh", "-G", "--", self.host]), _FILE_TIMEOUT).stdout
        config = dict(re.findall(r"(?m)^(\w+) (.*)", listing))
        known = {name: value for name, value in _NEWER_OPTIONS.items() if name.lower() in config}
        options = _OPTIONS | known | _sharing(config)
        return ["-T", *(word for item in options.items() for word in ("-o", "=".join(item)))]


def _sharing(config: dict[str, str]) -> dict[str, str]:
    """The options by which commands share a connection, given the user's own settings."""
    # The user's own shared connection, if any, is the one that has had their second factor.
    if config.get("controlpath", "none") != "none":
        if config.get("controlmaster") != "auto":  # They open it themselves, and we only join it.
            return {"ControlMaster": "no"}
        # Unless it persists, the command that opened it cannot end while another session uses it.
        return {"ControlPersist": _SECONDS_SHARED} if config.get("controlpersist") == "no" else {}
    sockets = Path(f"/tmp/jobqueue-ssh-{os.getuid()}")  # A socket's path must be short.
    with contextlib.suppress(OSError):
        sockets.mkdir(mode=0o700, exist_ok=True)
        facts = sockets.lstat()  # Somebody else may have made it first.
        if facts.st_uid == os.getuid() and facts.st_mode == stat.S_IFDIR | 0o700:
            return {
                "ControlMaster": "auto",
                "ControlPath": f"{sockets}/%C",
                "ControlPersist": _SECONDS_SHARED,
            }
    return {}


def _environment_of(command: Command) -> str:
    unset = "|".join(pattern for pattern, value in command.env.items() if value is None)
    lines = []
    if unset:
        kept = "|".join(command.keep_env) or "''"
        names = "$(env | sed -n 's/^\\([A-Za-z_][A-Za-z0-9_]*\\)=.*/\\1/p')"
        lines.append(f"for n in {names}; do case $n in {kept}) ;; {unset}) unset $n ;; esac; done")
    lines += [f"export {n}={shlex.quote(v)}" for n, v in command.env.items() if v is not None]
    return "".join(f"{line}\n" for line in lines)
