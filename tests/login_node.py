"""A login node behind ssh, within a test bed."""

import contextlib
import shutil
import socket
import subprocess
from pathlib import Path

import psutil

from jobqueue_core.testing import wait_until


class Login:
    """An sshd whose account has Slurm and a home of its own, and an ssh that knows it as login1."""

    def __init__(self, folder):
        self.folder, self.home = folder, folder / "remote"
        for key in ("host", "user"):
            subprocess.run(
                ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True
            )
        # The port names our shared connection, which may outlive a test.
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        host_key = (folder / "host.pub").read_text()
        (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {host_key}")
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile none\nStrictModes no\n"
            f"AuthorizedKeysFile {folder}/user.pub\n"
            f"SetEnv HOME={folder} XDG_STATE_HOME={self.home}\n"
        )
        (folder / ".profile").write_text("echo 'Welcome! 3 days left'\n")
        (folder / "config").write_text(
            f"Host stranger\n  UserKnownHostsFile /dev/null\n  HostName localhost\n"
            f"Host *\n  HostName 127.0.0.1\n  Port {port}\n  IdentityFile {folder}/user\n"
            f"  UserKnownHostsFile {folder}/known_hosts\n  StrictHostKeyChecking yes\n"
        )
        (folder / "bin").mkdir()
        (folder / "bin/ssh").write_text(
            f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/config "$@"\n'
        )
        (folder / "bin/ssh").chmod(0o700)
        Path("/run/sshd").mkdir(exist_ok=True)
        self.start()

    def configure(self, *lines):
        """Add to the user's ssh config."""
        with (self.folder / "config").open("a") as config:
            config.writelines(f"  {line}\n" for line in lines)

    def start(self):
        argv = [
            "/usr/sbin/sshd",
            "-D",
            "-f",
            self.folder / "sshd_config",
            "-E",
            self.folder / "log",
        ]
        self.server = psutil.Popen(argv, env={"PATH": "/usr/bin:/bin"})
        wait_until(lambda: self.server.net_connections())

    def cut(self):
        for process in [self.server, *self.server.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        self.server.wait()

    @property
    def logins(self):
        return (self.folder / "log").read_text().count("Accepted publickey")
