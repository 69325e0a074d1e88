"""Runs a command on this host, within limits of time and output."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import os
import selectors
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO

from jobqueue_core.errors import may_pass
from jobqueue_core.model import Command, Result

logger = logging.getLogger("jobqueue.commands")

MAX_OUTPUT = 64 * 2**20
CANNOT_START = 127
_READ_BYTES = 2**16
# How often a silent command is checked for its exit, and how long a killed one may take to go.
_CHECK_INTERVAL, _WAIT_AFTER_KILL = 0.05, 1

_may_run = contextvars.ContextVar("may_run", default=True)


class WouldBlock(BaseException):
    """A command was needed under `no_commands`. It is no `Exception`, so that no hook takes it."""


@contextlib.contextmanager
def no_commands() -> Iterator[None]:
    """For trying some work on an event loop, in case it needs no command."""
    token = _may_run.set(False)
    try:
        yield
    finally:
        _may_run.reset(token)


def run(command: Command, timeout: float) -> Result:
    """Never raises for what the program does, or for its absence."""
    if not _may_run.get():
        raise WouldBlock
    logger.debug("Running %s", command)
    try:
        with _input_of(command) as stdin:
            process = subprocess.Popen(
                [str(word) for word in command.argv],
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=_environment_of(command),
                start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
            )
    except OSError as error:
        missing = _is_missing(command, error)
        cause = "command not found. Is it on this machine's PATH?" if missing else error
        # Out of processes, memory or descriptors, it is no answer from the batch scheduler.
        passes = not missing and may_pass(error)
        return Result(CANNOT_START, "", f"{command.argv[0]}: {cause}", command, cut_short=passes)
    assert process.stdout
    assert process.stderr
    output = {process.stdout.fileno(): bytearray(), process.stderr.fileno(): bytearray()}
    with process.stdout, process.stderr:
        try:
            overrun = _collect(process, output, timeout, command.stop_on.encode())
        finally:
            _stop(process)
    stdout, stderr = (data.decode(errors="replace") for data in output.values())
    if overrun:
        return Result(-signal.SIGKILL, stdout, f"{stderr}\n{overrun}", command, cut_short=True)
    return Result(process.returncode, stdout, stderr, command)


def _is_missing(command: Command, error: OSError) -> bool:
    program = str(command.argv[0])
    if error.filename != program:
        return False
    if isinstance(error, FileNotFoundError):
        return True
    # A failed search gives the error of any bad entry on the PATH, such as a locked folder.
    path = _environment_of(command).get("PATH", os.defpath)
    return os.sep not in program and not shutil.which(program, os.F_OK, path)


def _input_of(command: Command) -> IO[bytes]:
    if isinstance(command.stdin, Path):
        return command.stdin.open("rb")
    if command.stdin is None:
        return open(os.devnull, "rb")
    # In memory where that can be, since a cancel must work on a full disk. The caller closes it.
    in_memory = hasattr(os, "memfd_create")
    file = open(os.memfd_create("stdin"), "w+b") if in_memory else tempfile.TemporaryFile()  # noqa: SIM115
    file.write(command.stdin.encode())
    file.seek(0)
    return file


def _environment_of(command: Command) -> dict[str, str]:
    unset = [pattern for pattern, value in command.env.items() if value is None]
    kept = {
        name: value
        for name, value in os.environ.copy().items()
        if not any(fnmatchcase(name, pattern) for pattern in unset)
        or any(fnmatchcase(name, pattern) for pattern in command.keep_env)
    }
    return kept | {name: value for name, value in command.env.items() if value is not None}


def _collect(
    process: subprocess.Popen[bytes], output: dict[int, bytearray], timeout: float, stop_on: bytes
) -> str:
    """Read until the program exits. Returns the limit that it overran, if any."""
    deadline = time.monotonic() + timeout
    timed_out = f"(no answer within {timeout:g} s, the command_timeout)"
    _, stderr = output.values()
    with selectors.DefaultSelector() as selector:
        for descriptor in output:
            selector.register(descriptor, selectors.EVENT_READ)
        while selector.get_map():
            # Not until the pipes close: a daemon that it left behind may hold them open.
            exited = process.poll() is not None
            ready = selector.select(0 if exited else _CHECK_INTERVAL)
            if exited and not ready:
                return ""
            for key, _ in ready:
                chunk = os.read(key.fd, _READ_BYTES)
                output[key.fd] += chunk
                if not chunk:
                    selector.unregister(key.fd)
            if sum(map(len, output.values())) > MAX_OUTPUT:
                return f"(stopped after {MAX_OUTPUT // 2**20} MiB of output)"
            if stop_on and stop_on in stderr:
                return "(stopped rather than left to wait)"
            if time.monotonic() > deadline:
                return timed_out
    try:
        process.wait(max(_CHECK_INTERVAL, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        return timed_out
    return ""


def _stop(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        # A setuid program cannot be killed, and one stuck on a file system does not die.
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGKILL)
            process.wait(_WAIT_AFTER_KILL)
