"""A pool's private folder on the host behind ``submit_host``."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field
from pathlib import Path

from jobqueue_core.host.folder import LOG_TAIL_BYTES, LOGS_KEPT, RESTRICT, Folder, not_private
from jobqueue_core.host.ssh import Ssh

# `test -e` would also say no of a folder that cannot be read just now.
_REMOVE_IF_CLOSED = """
for folder; do
    names=$(ls "$folder") || continue
    case $names in *run*) ;; *) rm -rf "$folder" ;; esac
done
"""


def _word(path: Path) -> str:
    return shlex.quote(str(path))


@dataclass(frozen=True)
class RemoteFolder(Folder):
    """Its inputs are prepared in a folder here, which also serves this host's clients."""

    ssh: Ssh
    local_copy: Folder
    _taken: set[str] = field(default_factory=set, init=False, compare=False, repr=False)
    """The status files that were passed on, but may not have been removed."""

    least_pause = 1.0

    @property
    def local(self) -> Folder:
        return self.local_copy

    def create(self, log_directory: Path) -> None:
        self.local_copy.create(self.local_copy.logs)
        path = _word(self.path)
        # Where the two hosts share a home, the local copy is that very folder.
        self.ssh.must(
            f"mkdir -p {_word(self.path.parent)} && {{ [ -O {path} ] || mkdir -m 700 {path}; }}"
        )
        result = self.ssh.shell(f"cd {path} || exit\n{RESTRICT}")
        if result.cut_short:
            raise ConnectionError(result.message)
        if result.stdout != "private\n":
            self.ssh.shell(f"rmdir {path}")
            raise not_private(f"{self.ssh.host}:{self.path}", result)
        inner = " ".join(map(_word, (self.logs, self.run, self.status_files, self.inputs)))
        self.ssh.must(f"mkdir -p -m 700 {inner} && mkdir -p {_word(log_directory)}")

    def publish_inputs(self) -> None:
        for path in self.local_copy.inputs.iterdir():
            self.write(self.inputs / path.name, path.read_text())

    def write(self, path: Path, text: str, mode: int = 0o600) -> None:
        word = _word(path)
        self.ssh.must(f"umask 077; printf %s {shlex.quote(text)} > {word} && chmod {mode:o} {word}")

    def revoke(self, *tags: str) -> None:
        self.ssh.shell("rm -f " + " ".join(_word(self.script(tag)) for tag in tags))

    def revoke_all(self) -> bool:
        is_gone_here = self.local_copy.revoke_all()
        return not self.ssh.shell(f"rm -rf {_word(self.run)}").returncode and is_gone_here

    def remove_if_empty(self) -> None:
        self.local_copy.remove_if_empty()
        self.ssh.shell(f"rmdir {_word(self.logs)} {_word(self.path)}")

    def prune_neighbours(self) -> None:
        name = "jobqueue-" + "[0-9a-f]" * 8
        self.ssh.shell(
            f"find {_word(self.path.parent)} -maxdepth 1 -type d -name '{name}' -user \"$(id -u)\" "
            f"-mtime +{LOGS_KEPT.days} -exec /bin/sh -c {shlex.quote(_REMOVE_IF_CLOSED)} sh {{}} +"
        )

    def _take_status_names(self) -> list[str]:
        # Removed only once they have arrived, so that a dropped connection cannot lose them.
        names = self.ssh.must(f"ls {_word(self.status_files)}").split()
        new = [name for name in names if name not in self._taken]
        words = " ".join(_word(self.status_files / name) for name in names)
        self._taken.clear()
        if names and self.ssh.shell(f"rm -f {words}").returncode:
            self._taken.update(names)
        return new

    def _end_of(self, path: Path) -> bytes:
        return self.ssh.must(f"tail -c {LOG_TAIL_BYTES} {_word(path)}").encode()
