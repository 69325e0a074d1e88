"""A job's and a scheduler's words cannot steer the terminal."""

import contextlib
import json
import logging
import os
import pty
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest

from jobqueue_core import JobFailedError, Result
from jobqueue_core.cli import output
from jobqueue_core.host.folder import Folder
from jobqueue_core.logs import ClusterLog, as_text

WORDS = "a\x1b[2J\x9b1m\u202e\x07\x7f é ě 中"
SHOWN = r"a\x1b[2J\x9b1m\u202e\x07\x7f é ě 中"
LOG = WORDS.encode() + b"\t\x9b\xff\r\n10%\r20%\n"
LOGS = [Path(sys.executable).with_name("jobqueue"), "logs", "7"]


def test_every_control_code_and_bidirectional_override_is_spelled_out():
    overrides = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}
    for character in map(chr, range(0x10000)):
        is_code = unicodedata.category(character) in ("Cc", "Cs") and character not in "\t\n"
        if is_code or unicodedata.bidirectional(character) in overrides:
            assert as_text(character).startswith("\\")
    assert as_text(f"{WORDS}\r\n\tb\rc") == as_text(f"{SHOWN}\n\tb\\rc") == f"{SHOWN}\n\tb\\rc"


@pytest.fixture(params=[None, "login1"])
def job_with_a_log(request, state_home, tmp_path, monkeypatch):
    (tmp_path / "job-1.log").write_bytes(LOG)
    (state_home / "logs").mkdir(parents=True)
    line = {"at": 0, "stem": str(tmp_path / "job"), "ids": ["7"], "host": request.param}
    (state_home / "logs/a.jsonl").write_text(json.dumps(line))
    ssh = '#!/bin/sh\nwhile [ "$1" != -- ]; do shift; done; shift 2; exec /bin/sh -c "$*"'
    (tmp_path / "ssh").write_text(ssh)
    (tmp_path / "ssh").chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONUTF8", "1")


def test_a_log_is_text_on_a_terminal_and_exact_in_a_pipe(job_with_a_log):
    assert subprocess.check_output(LOGS) == LOG
    screen, terminal = pty.openpty()
    subprocess.run(LOGS, stdout=terminal, check=True)
    os.close(terminal)
    seen = b""
    with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
        while more := file.read(999):
            seen += more
    assert seen.decode() == f"{SHOWN}\t\\x9b\\xff\r\n10%\r\n20%\r\n"


def test_tables_errors_warnings_and_the_ends_of_logs_hold_only_text(capsys, caplog, tmp_path):
    output.show(["reason"], [{"reason": f"{WORDS}\nmore"}])
    assert capsys.readouterr().out == f"REASON\n{SHOWN} more\n"
    assert Result(1, stderr=WORDS).message.endswith(SHOWN)
    assert str(JobFailedError(WORDS)) == SHOWN
    log = ClusterLog()
    log.warn(WORDS)
    logging.getLogger("jobqueue").warning("%s", WORDS)
    assert [*caplog.messages, log.lines[0][1]] == [SHOWN] * 3
    (tmp_path / "a.log").write_bytes(WORDS.encode())
    assert Folder(tmp_path).tail_of(tmp_path / "a.log")[1] == SHOWN
